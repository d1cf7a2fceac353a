"""Running the stages of the rewrite in order. The package's docstring lists them."""

import math
from collections.abc import Sequence
from contextlib import suppress

from tenzr_mlir.graph.editing import EditableStep
from tenzr_mlir.graph.graph import Op, Value
from tenzr_mlir.ir.bindings import ir
from tenzr_mlir.ir.op_kinds import RESHAPE
from tenzr_mlir.ir.ops import dictionary_attribute
from tenzr_mlir.model.microbatch_records import PIPELINE
from tenzr_mlir.model.tensors import Slot
from tenzr_mlir.passes.microbatching.backward import split_on_demand
from tenzr_mlir.passes.microbatching.constant_pool import pool_constants
from tenzr_mlir.passes.microbatching.data_axes import axes_with_other_jobs, find_replicas
from tenzr_mlir.passes.microbatching.forward import ForwardAnalysis
from tenzr_mlir.passes.microbatching.full_batch import FullBatch
from tenzr_mlir.passes.microbatching.kind import MICROBATCHES
from tenzr_mlir.passes.microbatching.labels import Labeling, Sliced
from tenzr_mlir.passes.microbatching.loop_builder import build_loop
from tenzr_mlir.passes.microbatching.placement import place_statements
from tenzr_mlir.passes.microbatching.replicas import assign_to_replicas, run_on_replicas
from tenzr_mlir.support.errors import TenzrError


def split_step(module: ir.Operation, batch: Sequence[Slot], count: int) -> None:
    """Makes a module run in `count` microbatches, along the first dimension of these arguments.

    Raises:
        TenzrError: Examples interact, or an op that reads them cannot be split. The module may
            then be half rewritten.
    """
    step = EditableStep(module)
    stage_axis = getattr(dictionary_attribute(module, PIPELINE).get("axis"), "value", None)
    replicas = find_replicas(module, step, batch, count, stage_axis)
    arguments, labeling = step.arguments(batch), None
    while replicas and not labeling:
        labeling = _label_for_replicas(step, arguments, count * replicas.size)
        if labeling is None or not (stage_axis or _has_gradients(labeling)):
            labeling = replicas = None
        elif taken := axes_with_other_jobs(step, labeling).intersection(replicas.axes):
            labeling, replicas = None, replicas.without(taken)
    labeling = labeling or _label_in_groups(step, arguments, count)
    split_on_demand(step.graph.ops, labeling)
    placement = place_statements(step, labeling, has_stages=bool(stage_axis))
    loop = build_loop(step, labeling, placement)
    pool_constants(module)
    if replicas:
        with module.context, ir.Location.name(MICROBATCHES.scope):
            assign_to_replicas(module, loop, replicas)
            if not stage_axis:
                run_on_replicas(loop, count, replicas)
                pool_constants(module)


def _label_for_replicas(step: EditableStep, batch: list[Value], count: int) -> Labeling | None:
    """If neighbours can stay together, a replica already has the examples of its microbatches."""
    with suppress(TenzrError):
        return _label(step, {value: Sliced(0, value.shape[0] // count) for value in batch}, count)
    with suppress(TenzrError):
        return _label_in_groups(step, batch, count)
    return None


def _has_gradients(labeling: Labeling) -> bool:
    return any(value.shape and labeling.is_partial(value) for value in labeling.labels)


def _label_in_groups(step: EditableStep, batch: list[Value], count: int) -> Labeling:
    """Labels the step for single examples, or else for groups of neighbours that stay together.

    A preference loss reshapes its scores to pairs, and compares within each pair. That can be
    split only if both examples of a pair are in the same microbatch.
    """
    try:
        return _label(step, dict.fromkeys(batch, Sliced(0)), count)
    except TenzrError:
        for groups in _numbers_of_groups(step, batch):
            slices = {value: Sliced(0, value.shape[0] // groups) for value in batch}
            if groups % count == 0 and set(slices.values()) != {Sliced(0)}:
                with suppress(TenzrError):
                    return _label(step, slices, count)
        raise


def _numbers_of_groups(step: EditableStep, batch: list[Value]) -> list[int]:
    """Returns the leading sizes, of arguments and of reshapes, that divide all the arguments'."""
    common = math.gcd(*(value.shape[0] for value in batch))
    reshaped = [op.results[0] for op in step.graph.ops if op.kind == RESHAPE]
    sizes = {value.shape[0] for value in (*batch, *reshaped) if math.prod(value.shape) > 1}
    return sorted((size for size in sizes if common % size == 0), reverse=True)


def _label(step: EditableStep, batch: dict[Value, Sliced], count: int) -> Labeling:
    """Repeats the forward analysis until it has no conflict.

    Each round moves more ops to the full batch or bypasses a barrier, so the rounds end. There are
    two for most steps that need any total, since one round resolves all the conflicts it can.
    """

    def analyse(full_batch: set[Op]) -> ForwardAnalysis:
        analysis = ForwardAnalysis(
            Labeling(count, MICROBATCHES, labels=dict(batch), full_batch=set(full_batch))
        )
        analysis.run(step.statements)
        return analysis

    found = analyse(set())
    while found.conflicts:
        if not FullBatch(step, batch, found.labeling).resolve(found.conflicts):
            raise next(iter(found.conflicts.values())).refusal
        found = analyse(found.labeling.full_batch)
    if found.labeling.full_batch and FullBatch(step, batch, found.labeling).copy_shared_values():
        found = analyse(found.labeling.full_batch)
        assert not found.conflicts  # a copy has the label of its original
    # These values keep their full size. They had labels only so that their users would be split.
    labeling = found.labeling
    for value in (*batch, *(result for op in labeling.full_batch for result in op.results)):
        labeling.labels.pop(value, None)
    return labeling
