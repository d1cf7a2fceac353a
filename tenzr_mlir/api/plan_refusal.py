"""What `autoshard` says when no plan fits."""

from collections.abc import Iterator, Sequence
from functools import cache

from tenzr_mlir.analysis.memory_advice import (
    MORE_DEVICES,
    memory_contents,
    time_for_memory,
    ways_to_fit,
)
from tenzr_mlir.analysis.schema import Explanation
from tenzr_mlir.analysis.temporaries import temporaries_by_role
from tenzr_mlir.api.planning import Outcome, Planning
from tenzr_mlir.api.shard import apply_to_copy
from tenzr_mlir.model.tensors import DEVICE
from tenzr_mlir.model.types import describe_bytes
from tenzr_mlir.plan.plan import without_rewrites
from tenzr_mlir.planner.scoreboard import memory_needed
from tenzr_mlir.sharding import Mesh
from tenzr_mlir.structure.structure import Structure
from tenzr_mlir.support.errors import TenzrError, plural

_MOST_DOUBLINGS = 14  # up to 16,384 devices
_MOST_TRIES = 10  # powers of two, from the fewest devices that hold the arguments
_BAKED_IN = "More devices alone do not help: each holds all the weights that are baked in."


def refusal(outcome: Outcome) -> TenzrError:
    """Returns the error for a limit that even the smallest plan found exceeds."""
    (stages, devices, degrees), planning, _, smallest = outcome
    is_restricted = bool(degrees) or isinstance(devices, Mesh)
    limit, scorer = planning.limit, planning.scorer
    assert limit is not None and smallest.verdict is not None
    footprint = smallest.verdict.footprint
    peak, margin = memory_needed(footprint), footprint.margin
    report, estimated = scorer.explain(smallest.plan, footprint, limit)
    ways = ways_to_fit(report, estimated.graph, limit, margin)
    structure = Structure(estimated.graph, estimated.prepared.signature)
    at_peak = estimated.footprint.by_value
    # Only what the user has ruled out is left to advise. The rest was tried, or does not apply.
    tried = {*planning.rewrites.free, *(["offload"] if stages[1:] else [])}
    trades = time_for_memory(report, structure, at_peak, limit)
    advice = [
        *(way for name, way in trades.items() if name not in tried),
        _BAKED_IN if margin.constants >= limit else _more_devices(stages, is_restricted),
        *_fewer_pins(planning, report, peak - limit),
        *(way for way in ways if not way.startswith(MORE_DEVICES)),  # that is only a lower bound
    ]
    lines = [
        f"No plan was found within the memory limit of {describe_bytes(limit)} ({limit:,} "
        f"bytes). The least that one needs is {describe_bytes(peak)} "
        f"({peak:,} bytes), as counted by {scorer.method}.",
        f"With that plan ({planning.describe(smallest.name)}), each device holds:",
        *(f"  {line}" for line in memory_contents(report, temporaries_by_role(structure, at_peak))),
        *([f"  and {margin.describe()}"] if margin.nbytes else []),
        "What would help:",
        *(f"  {line}" for line in advice),
    ]
    if obstacles := planning.rewrites.obstacles.values():
        lines += ["What cannot be used:", *(f"  {obstacle}" for obstacle in obstacles)]
    return TenzrError("\n  ".join(lines))


def _more_devices(stages: Sequence[Planning], is_restricted: bool) -> str:
    """Plans for more and more devices, until a plan fits.

    `is_restricted` says that the user gave degrees or axes, so others may need no more devices.
    """
    first, last = stages[0], stages[-1]
    if not first.is_mesh_free:
        return f"{MORE_DEVICES}."
    assert first.limit is not None
    count = first.start.mesh.size
    least = max(count + (not is_restricted), last.least_devices)
    usual = (base * 2**power for base in (1, 3, count) for power in range(_MOST_DOUBLINGS + 1))
    counts = sorted({n for n in usual if least <= n <= 2**_MOST_DOUBLINGS})

    @cache
    def plan_for(devices: int) -> str | None:
        for planning in [first] if first is last else [first, last]:
            if devices < planning.least_devices:
                continue
            if found := planning.search(devices, {}, lambda _: None).best(stops_at_first_fit=True):
                return planning.describe(found.description)
        return None

    # A search takes seconds. Powers of two suit the most models, so those narrow it down first.
    powers = [n for n in counts if n.bit_count() == 1][:_MOST_TRIES]
    enough = next(filter(plan_for, powers), None)
    if enough is None:
        most = plural(powers[-1] if powers else 2**_MOST_DOUBLINGS, "device")
        return f"More devices alone do not help: no plan fits on up to {most}."
    fewest = next(n for n in counts if n > enough // 2 and plan_for(n))
    how = f"with --mesh {fewest} and no degrees pinned, one plan that fits is {plan_for(fewest)}"
    if fewest == count:
        return f"Let the planner choose the degrees and the axes: {how}."
    return f"{MORE_DEVICES}. The fewest that would do are {fewest:,}: {how}."


def _fewer_pins(planning: Planning, report: Explanation, excess: int) -> Iterator[str]:
    start = planning.start
    if not start.args:
        return
    slots = apply_to_copy(planning.artifact, without_rewrites(start))[1].arguments
    wasted = sum(
        argument.bytes_per_device - argument.nbytes // start.mesh.size
        for argument, slot in zip(report.arguments, slots, strict=True)
        if argument.used and argument.memory_kind == DEVICE and slot.rule is not None
    )
    if wasted >= excess / 10:  # a smaller share of the excess is not worth the advice
        yield (
            f"Pin fewer arguments. The pinned ones take {describe_bytes(wasted)} more than if "
            "they were split over all devices."
        )
