"""What `autoshard` says of its answer: the table of the plans that it scored, and the comment."""

from collections.abc import Iterator

from tenzr_mlir.api.plan_scorer import PlanScorer
from tenzr_mlir.model.types import describe_bytes
from tenzr_mlir.planner.scoreboard import Selected
from tenzr_mlir.planner.shortlist import REVIEWABLE_LINES, Candidate, Score
from tenzr_mlir.report.text_width import aligned
from tenzr_mlir.report.words import describe_hardware, describe_seconds
from tenzr_mlir.sharding.mesh import describe_mesh
from tenzr_mlir.support.errors import quote
from tenzr_mlir.xla.backend import CompiledModule


def comparison(found: Selected, limit: int | None) -> str:
    """Returns the plans side by side, with their figures by the estimate."""

    def verdict(each: Candidate) -> str:
        if limit is not None and each.plan in found.over_limit:
            is_near = each.peak <= limit and each.plan not in found.counted_over
            return "too near the memory limit" if is_near else "over the memory limit"
        if each.plan == found.chosen.plan:
            return "chosen"
        is_long = each.lines > REVIEWABLE_LINES and not each.is_simple
        return "too long for its gain" if is_long and each.seconds < found.chosen.seconds else ""

    rows = [
        (
            *(_name(each), describe_mesh(each.plan.mesh), describe_seconds(each.seconds)),
            *(describe_bytes(each.peak), str(each.lines), verdict(each)),
        )
        for each in found.shortlist
    ]
    headings = ("Plan", "Mesh", "Step time", "Estimated peak", "Lines", "")
    return "\n".join(aligned([headings, *rows], right=(2, 3, 4), width=None))


def _name(candidate: Candidate) -> str:
    count, name = candidate.microbatches, candidate.name
    if candidate.is_simple and candidate.planner.pinned.args:
        name += " where not pinned"
    return f"{name}, {count} microbatches" if count > 1 else name


def comment_lines(
    found: Selected, alone: Score | None, scorer: PlanScorer, limit: int | None
) -> Iterator[str]:
    """`alone` is the score of the plan without its value rules and microbatches, if it has any."""
    chosen, hardware = found.chosen, scorer.hardware
    if chosen.plan.comment:  # the pinned plan's
        yield chosen.plan.comment
    recipe = f" It is {chosen.name}." if chosen.is_simple and not chosen.planner.pinned.args else ""
    yield f"Planned for {describe_hardware(hardware)}.{recipe}"
    yield f"A step takes {describe_seconds(chosen.seconds)} by the model of time."
    if footprint := found.footprint:
        peak = describe_bytes(footprint.memory.peak)
        yield f"The peak is {peak} of {describe_bytes(limit)} a device, by {scorer.method}."
        if footprint.margin.nbytes:
            yield f"That leaves {footprint.margin.describe()}."
        if isinstance(footprint, CompiledModule) and footprint.rematerialized:
            yield "XLA had to rematerialize to reach that, which the step time leaves out."
    if alone is not None:
        ratio = f", {alone.seconds / chosen.seconds:.2f} times as long" if chosen.seconds else ""
        yield (
            f"With its arguments alone, a step would take {describe_seconds(alone.seconds)}"
            f"{ratio}, and about {describe_bytes(alone.footprint.memory.peak)} a device."
        )
    if idle := describe_idle_axes(chosen):
        yield idle


def describe_idle_axes(chosen: Candidate) -> str:
    """Returns "" if every axis splits something."""
    axes = ", ".join(map(quote, chosen.planner.idle_axes(chosen.sketch)))
    return axes and f"Nothing is split along {axes}: no even split was faster on this hardware."
