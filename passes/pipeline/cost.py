"""The cost of a pipeline by formula, from that of the same microbatches on a single stage."""

from collections.abc import Iterator
from typing import NamedTuple

from tenzr_mlir.cost.breakdown import Breakdown, Moment
from tenzr_mlir.graph.graph import Op, Value, before_copies
from tenzr_mlir.passes.pipeline.scans import find_layers
from tenzr_mlir.passes.pipeline.schedule import Schedule
from tenzr_mlir.plan.rewrites import AnalysedStep, Baseline
from tenzr_mlir.structure.dimensions import Dimension
from tenzr_mlir.support.errors import TenzrError
from tenzr_mlir.support.weak_cache import weakly_cached

_MOST_CHUNKS = 16  # each takes collective permutes of its own to reach its stage
_ROUNDS_IN_RINGS = 8  # two each for the inputs and the results of both scans
# XLA gathers and scatters only along a first dimension. So with several examples in a microbatch,
# sequence parallelism transposes a value at each of its collectives.
_TRANSPOSES_IN_A_LAYER = 10
# With one layer in a chunk there is no inner loop, so a send overlaps the other direction's tick.
_EXPOSED_BESIDE_ONE_LAYER = 0.6


class StagedStep(NamedTuple):
    """What a pipeline would make of a step."""

    layers: int
    obstacle: str
    """Why it cannot have one, or "". Unrolled layers are described as if they were scanned."""
    dimensions: frozenset[Dimension] = frozenset()
    """Those along which the layers' weights and caches are stacked."""
    weights: frozenset[Value] = frozenset()
    """The arguments that the layers apply."""
    carries: frozenset[Value] = frozenset()
    dealt_out: frozenset[Op] = frozenset()
    """The ops around the layers that run on one stage for each microbatch, as the head does."""
    repeated: frozenset[Op] = frozenset()
    """Those that run on every stage, as an embedding does."""


@weakly_cached
def staged_step(step: AnalysedStep) -> StagedStep:
    structure = step.structure
    heads = {op for head in structure.heads for op in head.ops}
    lookups = frozenset(op for op, read in structure.weight_reads.items() if read.is_lookup)
    try:
        scans = find_layers(structure.ops, None)
    except TenzrError as refusal:
        stack = max(structure.stacks, key=lambda stack: stack.layers, default=None)
        if stack is None or stack.loop:
            return StagedStep(1, str(refusal))
        weights = frozenset(read.argument for layer in stack.reads for read in layer)
        carries = frozenset([stack.reads[0][0].data])
        return StagedStep(
            stack.layers, str(refusal), frozenset(), weights, carries, frozenset(heads), lookups
        )
    inside, forward = set(scans.ops), scans.forward
    stacks = [before_copies(read.operands[0]) for read in scans.reads]
    around = frozenset(op for op in structure.ops if op not in inside and op not in lookups)
    return StagedStep(
        scans.layers,
        "",
        dimensions=frozenset(structure.dimensions.of(stack)[0] for stack in stacks),
        weights=frozenset(r.argument for op, r in structure.weight_reads.items() if op in inside),
        carries=frozenset(carry for carry in forward.carries if carry not in forward.stacks),
        dealt_out=around,
        repeated=lookups.difference(inside),
    )


def useful_interleaves(layers: int, stages: int) -> Iterator[int]:
    """Yields those that leave the fewest places empty, or one more."""
    least = -(-layers // stages)
    for interleave in range(1, min(least, _MOST_CHUNKS) + 1):
        places = interleave * Schedule(stages, stages, interleave, layers).chunk_size
        if places <= least + (least >= 16):
            yield interleave


def cost_in_stages(baseline: Baseline, interleave: int) -> Breakdown:
    """The layers' work is shared out, the bubble stretches it, and residuals fill a ring."""
    cost, prices, stages = baseline.cost, baseline.prices, baseline.stages
    step = staged_step(baseline.step)
    assert stages is not None
    schedule = Schedule(stages.size, cost.passes, interleave, step.layers)
    around, repeated = prices.seconds(step.dealt_out), prices.seconds(step.repeated)
    on_batch, share = cost.on_batch / stages.size, 1 / (stages.size * (1 - schedule.bubble))
    in_layers = max(cost.seconds - cost.update - around - repeated, 0)
    batch = baseline.step.structure.batch
    if stages.gathered_ways > 1 and batch and batch.size > baseline.batch_shards * cost.passes:
        gathered = prices.nbytes(step.carries) * stages.gathered_ways
        in_layers += prices.memory_seconds(2 * gathered * _TRANSPOSES_IN_A_LAYER * step.layers)
    in_ends = around * schedule.rounds / cost.passes + repeated

    carried = prices.nbytes(step.carries) / cost.passes
    exposed = _EXPOSED_BESIDE_ONE_LAYER if schedule.chunk_size == 1 else 1
    sends = exposed * schedule.ticks + schedule.rounds * (stages.size - 1)
    sending = sends * (2 if baseline.step.structure.backward else 1) * stages.send_seconds(carried)

    saved = max((moment.saved for moment in cost.moments), default=0)
    ring = saved * schedule.live_chunks * schedule.chunk_size / step.layers
    waiting = _ROUNDS_IN_RINGS * stages.size * carried

    def with_rings(moment: Moment) -> Moment:
        return moment._replace(saved=ring, activations=moment.activations + waiting)

    return Breakdown(
        on_batch,
        cost.resident,
        tuple(map(with_rings, cost.moments)),
        per_pass=max(in_layers * share + in_ends + sending - on_batch, 0),
        update=cost.update + stages.exchange_seconds * (interleave > 1),
        passes=cost.passes,
    )
