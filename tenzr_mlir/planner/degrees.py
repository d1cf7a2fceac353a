"""Listing the strategies that a step allows, and saying why it allows no other."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

from tenzr_mlir.graph.graph import executions_in
from tenzr_mlir.passes.pipeline.cost import staged_step
from tenzr_mlir.passes.pipeline.schedule import Schedule
from tenzr_mlir.passes.read_structure import StepGraph
from tenzr_mlir.planner.strategy import JOBS, SWITCHES, PinnedDegrees, Strategy, describe_pins
from tenzr_mlir.structure.boundaries import Crossing
from tenzr_mlir.structure.kinds import Kind
from tenzr_mlir.structure.roles import Role
from tenzr_mlir.support.errors import TenzrError, plural

# With fewer tokens of a sequence on a device, context parallelism adds little to a pipeline, and
# it multiplies the strategies to price.
_TOKENS_FOR_CONTEXT = 4096


class StepSizes(NamedTuple):
    """The sizes that degrees must divide. One that the step lacks is 1."""

    batch: int
    sequence: int
    width: int
    features: int
    """The size of those that take the most flops, which is usually an MLP's hidden units."""
    heads: int
    kv_heads: int
    experts: int
    attends: bool
    """Whether there is attention over a sequence, which context parallelism must reshard for."""
    has_attention_kernel: bool
    """Whether that is a kernel, which needs all of the queries on one device."""
    trains: bool
    has_optimizer: bool
    has_cache: bool
    layers: int
    why_no_stages: str
    """Why the layers cannot run in a pipeline, or "" if they can."""

    @classmethod
    def of(cls, step: StepGraph) -> "StepSizes":
        structure, kinds, sizes = step.structure, step.kinds, step.structure.sizes
        flops: dict[Kind | None, Counter[int]] = {kind: Counter() for kind in (None, *Kind)}
        for op in kinds.layers:
            for parts in kinds.of_factors(op):
                for kind, size in parts:
                    flops[kind][size] += op.flops * executions_in(op.loop) + 1
        # Tensor parallelism is for models that have features in most of their matmuls.
        if 2 * flops[Kind.FEATURE].total() < sum(
            op.flops * executions_in(op.loop) for op in kinds.layers
        ):
            flops[Kind.FEATURE].clear()
        if sizes.vocabulary and len(flops[Kind.FEATURE]) > 1:  # it is split unevenly if need be
            del flops[Kind.FEATURE][sizes.vocabulary.size]
        batch, width, features, experts = (
            max(flops[kind], key=flops[kind].__getitem__, default=1)
            for kind in (Kind.BATCH, None, Kind.FEATURE, Kind.EXPERT)
        )
        sequence = 1
        # A loop that steps through the sequence, as an RNN's does, would gather it first.
        if sizes.sequence and sizes.sequence.dimensions.isdisjoint(structure.scanned):
            sequence = sizes.sequence.size if flops[Kind.SEQUENCE] else 1
        heads = sizes.heads.size if sizes.heads else 1
        return cls(
            batch,
            sequence,
            width,
            features,
            heads,
            sizes.kv_heads or heads,
            experts,
            attends=any(boundary.crossing is Crossing.ATTEND for boundary in step.boundaries),
            has_attention_kernel=any(use.op.kernel for use in structure.attention),
            trains=bool(structure.backward),
            has_optimizer=Role.OPTIMIZER_STATE in structure.roles.of_arguments.values(),
            has_cache=bool(structure.caches),
            layers=staged_step(step).layers,
            why_no_stages=staged_step(step).obstacle,
        )


def strategies_for(sizes: StepSizes, devices: int, pins: PinnedDegrees) -> list[Strategy]:
    """Returns those that have the pinned degrees, or refuses with what is in the way."""
    # Alone, the pinned degrees show an obstacle that no other degree can remove.
    if obstacle := _obstacle(_with(Strategy(), **pins), sizes):
        raise TenzrError(obstacle)
    if sizes.why_no_stages and pins.get("interleave", 1) > 1:
        raise TenzrError(sizes.why_no_stages)
    lacking = {"experts": sizes.experts == 1, "stages": bool(sizes.why_no_stages)}
    settled = {**{job: 1 for job in lacking if lacking[job]}, **pins}
    found = [
        strategy
        for plain in _factorizations(Strategy(), devices, JOBS, settled)
        if _is_worth_listing(plain, sizes, pins)
        for strategy in _with_switches(plain, pins)
        if not _obstacle(strategy, sizes)
    ]
    # A user who pins a degree means the other devices to work too.
    wanted = [strategy for strategy in found if not pins or strategy.spare == pins.get("spare", 1)]
    if wanted:
        return wanted
    for switch, job in SWITCHES.items():
        pinned = math.prod(pins.get(other, 1) for other in JOBS)
        if pins.get(switch) and pins.get(job, devices // pinned) == 1:
            raise TenzrError(f"{switch}=1 needs a {job} degree of more than 1.")
    spare = min((strategy.spare for strategy in found), default=None)
    raise TenzrError(
        f"With {describe_pins(pins)}, no other degrees can make up {devices} devices. The step has "
        f"a batch of {sizes.batch}, a sequence of {sizes.sequence} and "
        f"{plural(sizes.heads, 'head')}."
        + (f" To let some devices repeat work, add spare={spare}." if spare else "")
    )


def _is_worth_listing(plain: Strategy, sizes: StepSizes, pins: PinnedDegrees) -> bool:
    if plain.stages == 1:
        return pins.get("interleave", 1) == 1
    # Decoding drains the pipeline at every token.
    is_decoding = sizes.has_cache and sizes.sequence == 1
    if (plain.spare > 1 and not pins) or (is_decoding and "stages" not in pins):
        return False
    is_short = sizes.sequence < plain.context * _TOKENS_FOR_CONTEXT
    if plain.context > 1 and is_short and pins.keys().isdisjoint(("context", "stages")):
        return False
    # In a pipeline, FSDP sends no more than data parallelism does, and takes less memory.
    all_fsdp = plain._replace(data=1, fsdp=plain.data * plain.fsdp)
    is_free = pins.keys().isdisjoint(("data", "fsdp", "zero")) and sizes.trains
    return plain.data == 1 or not is_free or bool(_obstacle(all_fsdp, sizes))


def _with(strategy: Strategy, **changes: Any) -> Strategy:
    return strategy._replace(**changes)


def _factorizations(
    so_far: Strategy, devices: int, jobs: Sequence[str], pins: PinnedDegrees
) -> Iterator[Strategy]:
    """Yields each way to deal the devices out among the jobs that are left."""
    if not jobs:
        if devices == 1:
            yield so_far
        return
    job, *rest = jobs
    for degree in _divisors(devices):
        if pins.get(job, degree) == degree:
            yield from _factorizations(
                _with(so_far, **{job: degree}), devices // degree, rest, pins
            )


def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def _with_switches(plain: Strategy, pins: PinnedDegrees) -> Iterator[Strategy]:
    # Pinned by itself, `data` means what it does elsewhere: that all the state is replicated.
    may_split_state = plain.data > 1 and ("data" not in pins or "zero" in pins)
    for sequence_parallel, zero in product({False, plain.tensor > 1}, {False, may_split_state}):
        strategy = plain._replace(sequence_parallel=sequence_parallel, zero=zero)
        if all(getattr(strategy, name) == pins[name] for name in pins.keys() & SWITCHES):
            yield strategy._replace(interleave=pins.get("interleave", 0) if plain.stages > 1 else 0)


def _obstacle(strategy: Strategy, sizes: StepSizes) -> str:
    """Returns why the step cannot be split so, or "" if it can."""
    tensor, context, experts = strategy.tensor, strategy.context, strategy.experts
    if experts > 1 and sizes.experts == 1:
        return (
            f"experts={experts} needs a mixture of experts that run in one matmul. None is found."
        )
    if sizes.experts % experts:
        return f"experts={experts} does not divide the {sizes.experts} experts."
    if sizes.batch % strategy.batch_shards:
        jobs = {job: getattr(strategy, job) for job in ("data", "fsdp", "experts")}
        pins = describe_pins({job: degree for job, degree in jobs.items() if degree > 1})
        return (
            f"{pins} would split the batch {strategy.batch_shards} ways, which does not divide "
            f"its size of {sizes.batch}."
        )
    if strategy.stages > 1 and (obstacle := _obstacle_to_stages(strategy, sizes)):
        return obstacle
    if context > 1 and sizes.sequence == 1:
        return (
            f"context={context} splits the tokens that a step computes side by side. This one has "
            "one at a time, or attends to them in a loop."
        )
    if sizes.sequence % context:
        return f"context={context} does not divide the sequence of {sizes.sequence}."
    if sizes.heads > 1 and sizes.heads % tensor:
        return f"tensor={tensor} does not divide the {sizes.heads} heads."
    if strategy.sequence_parallel and (sizes.sequence == 1 or sizes.sequence % (context * tensor)):
        return (
            f"sequence_parallel=1 would split the sequence {context * tensor} ways, which its "
            f"size of {sizes.sequence} does not allow."
        )
    if strategy.zero and not sizes.has_optimizer:
        return "zero=1 splits the optimizer's state, and the step has none."
    if tensor > 1 and sizes.features == 1:
        return f"tensor={tensor} needs heads or hidden units, and the layers have only the width."
    if sizes.features % tensor:
        return f"tensor={tensor} does not divide the {sizes.features} hidden units of the layers."
    weight_sizes = sizes.width, sizes.features // tensor, sizes.experts // experts
    if all(size % strategy.fsdp for size in weight_sizes):
        return (
            f"fsdp={strategy.fsdp} divides no dimension of the layers' weights, which are "
            f"{sizes.width} by {sizes.features}."
        )
    return ""


def _obstacle_to_stages(strategy: Strategy, sizes: StepSizes) -> str:
    if sizes.why_no_stages:
        return sizes.why_no_stages
    if sizes.batch < 2 * strategy.batch_shards:
        return (
            f"stages={strategy.stages} needs two microbatches at least, and the batch of "
            f"{sizes.batch} leaves one example for each replica."
        )
    return Schedule(strategy.stages, 2, strategy.interleave or 1, sizes.layers).shortage
