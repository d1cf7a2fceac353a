"""The plans that `auto` weighed as text: its tables, and the measurements in a plan's comment."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain

from tenzr_mlir.analysis.plan_records import Comparison, FailedRun, Measurement, Method, WeighedPlan
from tenzr_mlir.model.types import describe_bytes
from tenzr_mlir.report.terminal import Terminal
from tenzr_mlir.report.text_width import aligned_by_wrapping, wrapped
from tenzr_mlir.report.words import describe_seconds, on_one_line
from tenzr_mlir.sharding.mesh import describe_mesh

_MARKS = {Method.QUICK: "~", Method.ESTIMATE: "", Method.COMPILED: "*"}


def comparison_text(comparison: Comparison) -> str:
    width = Terminal(stderr=True).width
    rows: list[Sequence[str]] = [("Plan", "Mesh", "Step time", "Peak", "")]
    for plan in comparison.plans:
        figures = describe_seconds(plan.seconds), describe_bytes(plan.peak)
        marked = (_MARKS[plan.method] + figure for figure in figures)
        rows.append((plan.name, describe_mesh(plan.mesh), *marked, plan.verdict.brief))
    lines = _table(rows, (2, 3), width)
    used = {plan.method for plan in comparison.plans}
    if marks := [f"{mark} is by {m.value}." for m, mark in _MARKS.items() if mark and m in used]:
        lines += wrapped("", " ".join([*marks, "Any other figure is by the estimate."]), width)
    for letter, table in comparison.footnotes.items():
        lines += wrapped(f"[{letter}] ", on_one_line(table), width)
    if comparison.measured_on:
        lines += ["", *wrapped("", describe_measuring(comparison), width)]
        headings = "Plan", "Mesh", "Predicted", "Measured", "Predicted peak", "Measured peak"
        rows = [headings, *map(_measured_row, measured_plans(comparison))]
        lines += _table(rows, (2, 3, 4, 5), width)
    return "\n".join(lines)


def measured_lines(comparison: Comparison) -> Iterator[str]:
    """Yields the lines on the measurements for the chosen plan's comment, if there are any."""
    if comparison.measured_on:
        yield describe_measuring(comparison)
    for plan in measured_plans(comparison):
        assert plan.run is not None
        name = f"{plan.name} on {describe_mesh(plan.mesh)}" + " (this plan)" * plan.is_chosen
        predicted = f"{describe_seconds(plan.seconds)} and {describe_bytes(plan.peak)}"
        yield f"- {name} {describe_run(plan.run)}. Predicted: {predicted}."


def measured_plans(comparison: Comparison) -> list[WeighedPlan]:
    """Returns the plans that were run, the fastest first and the failures last."""
    ran = [plan for plan in comparison.plans if plan.run]
    return sorted(ran, key=lambda p: p.run.seconds if isinstance(p.run, Measurement) else math.inf)


def describe_measuring(comparison: Comparison) -> str:
    runs = [plan.run for plan in comparison.plans if isinstance(plan.run, Measurement)]
    text = f"Measured on {comparison.measured_on}, with seeded inputs. Each time is the median of "
    text += f"at least {min(run.runs for run in runs)} runs."
    if all(run.is_peak_observed for run in runs):
        return text
    return f"{text}\nA peak marked * is XLA's count of what ran, as the allocator gave none."


def describe_run(run: Measurement | FailedRun) -> str:
    """Returns what follows "It", such as "ran in 31 ms, with a peak of 2.0 GiB"."""
    if isinstance(run, Measurement):
        return f"ran in {describe_seconds(run.seconds)}, with a peak of {describe_peak(run)}"
    what = "ran out of memory" if run.is_out_of_memory else "failed to run"
    return f"{what}. {run.cause.rstrip('.')}"


def describe_peak(run: Measurement) -> str:
    return "*" * (not run.is_peak_observed) + describe_bytes(run.peak)


def _measured_row(plan: WeighedPlan) -> tuple[str, ...]:
    seconds, peak = "failed", ""
    if isinstance(run := plan.run, Measurement):
        seconds, peak = describe_seconds(run.seconds), describe_peak(run)
    elif run and run.is_out_of_memory:
        peak = "out of memory"
    predicted = describe_seconds(plan.seconds), describe_bytes(plan.peak)
    return plan.name, describe_mesh(plan.mesh), predicted[0], seconds, predicted[1], peak


def _table(rows: Sequence[Sequence[str]], right: Sequence[int], width: int) -> list[str]:
    return list(chain.from_iterable(aligned_by_wrapping(rows, right, width, wrapping=(0, 1))))
