"""What `autoshard` says of its answer: the comment of the plan, and its warnings."""

from collections.abc import Iterable, Iterator

from tenzr_mlir.api.plan_pins import Pins
from tenzr_mlir.api.planning import Outcome
from tenzr_mlir.factors.sharding_rule import RULE_ATTRIBUTE
from tenzr_mlir.graph.graph import ASSUMED_TRIP_COUNT, Op
from tenzr_mlir.ir.op_kinds import CUSTOM_CALL, EXPERT_DOT, RAGGED_DOT
from tenzr_mlir.kernels.kernel import Handling
from tenzr_mlir.model.types import describe_bytes
from tenzr_mlir.passes.read_structure import StepGraph
from tenzr_mlir.plan.labels import STRATEGY
from tenzr_mlir.plan.plan import Plan, revised, without_rewrites
from tenzr_mlir.planner.scoreboard import Candidate
from tenzr_mlir.report.words import ROUTING, describe_hardware, describe_seconds
from tenzr_mlir.sharding.spec import named_axes
from tenzr_mlir.sharding.sub_axes import axis_name
from tenzr_mlir.support.errors import plural, quote, some
from tenzr_mlir.xla.backend import CompiledModule

_NOTABLE_GAIN = 1.1  # the quick cost cannot tell a smaller one from none


def finished_plan(outcome: Outcome, pins: Pins, notes: Iterable[str]) -> Plan:
    """Returns the chosen plan with its comment, which ends in the `notes`."""
    plan = outcome.chosen.plan
    lines = *_comment_lines(outcome), *pins.describe_rewrites(plan), *_describe_offloading(outcome)
    plan = revised(outcome.planning.scorer.completed(plan), comment="\n".join([*lines, *notes]))
    # Through text, it is just what its file would give, and errors no longer name the pinned file.
    return Plan.loads(plan.dumps())


def _comment_lines(outcome: Outcome) -> Iterator[str]:
    _, planning, search, chosen = outcome
    start, board = planning.start, search.board
    if start.comment and not start.comment.startswith(STRATEGY):  # an earlier one would be stale
        yield start.comment
    yield _describe_strategy(chosen, start)
    yield f"Planned for {describe_hardware(planning.scorer.hardware)}."
    assert chosen.verdict is not None
    footprint = chosen.verdict.footprint
    is_replayed = isinstance(footprint, CompiledModule) and footprint.schedule
    method = "a replay of XLA's schedule" if is_replayed else "the model of time"
    yield f"A step takes {describe_seconds(chosen.seconds)} by {method}."
    if any(op.target in (EXPERT_DOT, RAGGED_DOT) for op in planning.step.graph.ops):
        yield f"For the experts, {ROUTING}."
    if board.limit is not None:
        peak, limit = describe_bytes(footprint.memory.peak), describe_bytes(board.limit)
        yield f"The peak is {peak} of {limit} a device, by {planning.scorer.method}."
        if footprint.margin.nbytes:
            yield f"That leaves {footprint.margin.describe()}."
    if isinstance(footprint, CompiledModule) and footprint.rematerialized and not is_replayed:
        yield "XLA had to rematerialize to reach that, which the step time leaves out."
    bare_plan = without_rewrites(revised(chosen.plan, values=(), activations=None))
    if bare_plan != chosen.plan and planning.is_small:
        bare, seconds = board.estimate(bare_plan), chosen.estimated.seconds
        ratio = f", {bare.seconds / seconds:.2f} times as long" if seconds else ""
        yield (
            f"With its arguments alone, a step would take {describe_seconds(bare.seconds)}"
            f"{ratio}, and about {describe_bytes(bare.footprint.memory.peak)} a device."
        )
    if idle := describe_idle_axes(chosen):
        yield idle
    if gain := describe_gain_of_scanning(outcome):
        yield gain


def describe_gain_of_scanning(outcome: Outcome) -> str:
    """Returns a sentence on the pipeline that unrolled layers rule out, if it gains enough."""
    problem, planning, _, chosen = outcome
    if problem.degrees or not chosen.option.placement:
        return ""
    best = planning.best_if_scanned(problem.devices)
    if best is None or best.placement is None:
        return ""
    if (gain := chosen.option.cost.seconds / best.cost.seconds) < _NOTABLE_GAIN:
        return ""
    return (
        f"If its layers were scanned, a pipeline ({best.placement.strategy.as_pins()}) would be "
        f"about {gain:.1f} times as fast. --strategy stages={best.placement.strategy.stages} says "
        "how to scan them."
    )


def _describe_offloading(outcome: Outcome) -> Iterator[str]:
    problem, planning, _, chosen = outcome
    if not planning.on_host:
        return
    is_last_resort = planning is not problem.stages[0]
    lead = "No plan fits without offloading, so it" if is_last_resort else "It"
    nbytes = describe_bytes(chosen.estimated.footprint.host.peak)
    yield f"{lead} keeps {planning.host_state} in host memory: {nbytes} for each device."
    if rate := planning.scorer.hardware.host_bandwidth:
        seconds = chosen.estimated.host_seconds
        yield (
            f"The transfers cost {describe_seconds(seconds)} at {rate / 1e9:g} GB/s, which is "
            f"{seconds / (chosen.seconds or 1):.0%} of the step."
        )
    else:
        yield "The step time leaves out the transfers, since the hardware has no host_bandwidth."


def _describe_strategy(chosen: Candidate, start: Plan) -> str:
    placement = chosen.option.placement
    if start.activations and not (placement and placement.table == start.activations):
        return f"{STRATEGY}{', '.join(['as pinned in [activations]', *chosen.extras])}."
    where = ", where nothing is pinned" if start.args or start.values else ""
    text = f"{STRATEGY}{chosen.description}{where}."
    if placement and placement.attention_repeats > 1 and chosen.plan.activations:
        text += f"\nFor want of heads, {placement.attention_repeats} devices repeat each attention."
    return text


def describe_idle_axes(chosen: Candidate) -> str:
    """Returns a sentence on the axes that split nothing, or "" if there is none."""
    plan, placement = chosen.plan, chosen.option.placement
    specs = [rule.spec for rule in (*plan.args.values(), *plan.results.values()) if rule.spec]
    specs += [spec for rule in plan.values for spec in rule.specs]
    axes = [axis for spec in specs for axis in named_axes(spec)]
    axes += [axis for rule in plan.args.values() for axis in rule.largest or ()]
    axes += [axis for named in plan.axes.values() for axis in named]
    used = set(map(axis_name, axes))
    if placement is not None:
        used |= {a.name for job, of_job in placement.axes.items() if job != "spare" for a in of_job}
    idle = [name for name in plan.mesh.axis_names if plan.mesh.axis_size(name) > 1]
    names = ", ".join(quote(name) for name in idle if name not in used)
    reason = "no even split is possible, or faster on this hardware"
    advice = ""
    if placement is not None:
        power_of_two = 1 << (plan.mesh.size.bit_length() - 1)
        if plan.mesh.size > power_of_two > plan.mesh.size // placement.strategy.spare:
            advice = f" Sizes are more often multiples of {power_of_two}, so try that many devices."
    return names and f"Nothing is split along {names}: {reason}.{advice}"


def caveats_of(step: StepGraph) -> Iterator[str]:
    """Yields a sentence for each thing that the planner had to leave alone or to guess."""
    ops = step.graph.ops
    if names := dict.fromkeys(op.name for op in ops if _has_no_rule(op)):
        yield f"Shardy has no rule to split {some(names)}, so every device runs all of it."
    kernels = [op.kernel for op in ops if op.kernel]
    if names := dict.fromkeys(kernel.name for kernel in kernels if kernel.flops is None):
        yield f"The flops of {some(names)} are not known, so the step time leaves them out."
    if count := len({op.loop for op in ops if op.loop and op.loop.trip_count is None}):
        loops = plural(count, "loop")
        yield f"The trip count of {loops} is not known, and is taken as {ASSUMED_TRIP_COUNT}."


def _has_no_rule(op: Op) -> bool:
    if op.kernel and op.kernel.handling is Handling.REPLICATED:  # `shard` warns of it
        return False
    is_unknown = RULE_ATTRIBUTE not in op.node.op.attributes or op.kind == CUSTOM_CALL
    return is_unknown and op.cannot_be_split and not op.manual_axes
