"""Running the steps of the rewrite in order. The package's docstring lists them."""

import math
from collections.abc import Iterator

from tenzr_mlir.graph.editing import EditableStep, step_function
from tenzr_mlir.ir.bindings import SsaValue, ir
from tenzr_mlir.ir.builders import manual_axes_attribute
from tenzr_mlir.ir.op_kinds import MANUAL, WHILE
from tenzr_mlir.ir.ops import attribute, nested_ops
from tenzr_mlir.ir.values import shape_of
from tenzr_mlir.model.microbatch_records import LOOP_COUNT
from tenzr_mlir.model.shardings import manual_axes, shardings_of
from tenzr_mlir.passes.microbatching.manual import drop_axes
from tenzr_mlir.passes.microbatching.refusals import describe
from tenzr_mlir.passes.pipeline.axes import PipelineAxes
from tenzr_mlir.passes.pipeline.builder import build_pipeline
from tenzr_mlir.passes.pipeline.pieces import Pieces
from tenzr_mlir.passes.pipeline.record import PipelineRecord
from tenzr_mlir.passes.pipeline.scans import FAILURE, LayerScans, find_layers
from tenzr_mlir.passes.pipeline.schedule import Schedule
from tenzr_mlir.passes.remat.dead_code import erase_dead_code
from tenzr_mlir.sharding import PartitionSpec
from tenzr_mlir.sharding.spec import axes_of
from tenzr_mlir.support.errors import TenzrError, quote

SCOPE = "pipeline"
"""That of the ops which the rewrite adds."""


def run_in_stages(module: ir.Operation, axis: str, interleave: int) -> list[str]:
    """Replaces the module's loop over microbatches by a pipeline, and returns warnings.

    Raises:
        TenzrError: The step has no scanned layers, or too few. The module may be half rewritten.
    """
    axes, step = PipelineAxes.of(module, axis), EditableStep(module)
    statement = next(s for s in step.statements if LOOP_COUNT in s.node.op.attributes)
    loop = statement.node.op
    home = next(op.loop for op in statement.ops if op.kind == WHILE and op.node is statement.node)
    layers = find_layers(statement.ops, home)
    microbatches = attribute(loop, LOOP_COUNT).value // axes.size(*axes.data)
    schedule = Schedule(axes.size(axis), microbatches, interleave, layers.layers)
    if shortage := schedule.shortage:
        raise TenzrError(f"{FAILURE}: {shortage}")
    for op in statement.ops:
        if op.kind == MANUAL and axis in manual_axes(op.node.op):
            _leave_axis_to_pipeline(op.node.op, axis, describe(op))
    warnings = list(_left_outside(layers))

    with module.context, ir.Location.name(SCOPE):
        pieces = Pieces(step, loop, layers, axes)
        warnings += _extra_work(pieces, schedule)
        with ir.InsertionPoint(loop):
            manual, results = build_pipeline(pieces, schedule, axes)
        stacks = len(set(pieces.stacks.values()))
        PipelineRecord(schedule, axis, pieces.backward is not None, stacks).write(manual)
    for inner in nested_ops(manual)[1:]:
        drop_axes(inner, axes.manual, axes.mesh)
    for output, result in results.items():
        output.total.replace_all_uses_with(result)
    loop.erase()
    erase_dead_code(step_function(module), step.functions)
    return warnings


def _leave_axis_to_pipeline(manual: ir.Operation, axis: str, description: str) -> None:
    """By default a shard_map takes all of the mesh's axes, also those that it does not use."""
    if any(axis in axes_of(PartitionSpec.from_attribute(s)) for s in shardings_of(manual)):
        raise TenzrError(f"{FAILURE}: {description} splits its values along {quote(axis)} itself.")
    others = [name for name in manual_axes(manual) if name != axis]
    manual.attributes["manual_axes"] = manual_axes_attribute(others, manual.context)


def _left_outside(layers: LayerScans) -> Iterator[str]:
    for scan in layers.others:
        yield (
            "Only the scan with the most flops is cut into stages. The "
            f"{describe(scan.statement.ops[0])} runs with one microbatch on each stage, so each "
            "holds all of its weights."
        )


def _extra_work(pieces: Pieces, schedule: Schedule) -> Iterator[str]:
    if pieces.selects:
        yield (
            "A conditional in the layers now runs all its branches. Otherwise the collectives in "
            "one would hang when two stages differ."
        )

    def size(value: SsaValue) -> int:
        return math.prod(shape_of(value))

    travelling = [carry.result for carry in pieces.forward.carries]
    largest = max(travelling, key=size, default=None)
    if largest and shape_of(largest)[:1] == (schedule.layers,):
        others = (size(value) for value in travelling if value != largest)
        if size(largest) >= schedule.layers * max(others, default=size(largest)):
            yield (
                f"A value of {list(shape_of(largest))} has a row for each layer, and is sent from "
                "stage to stage in full, since the scan carries it or the head reads it."
            )
