"""Renders the plans that `auto` weighed as a page: the winner, and why each of the others lost."""

from tenzr_mlir.analysis.plan_records import Comparison, Measurement, WeighedPlan
from tenzr_mlir.analysis.throughput import per_second
from tenzr_mlir.plan.plan import Plan
from tenzr_mlir.report import plans as wording
from tenzr_mlir.report.html.frame import render
from tenzr_mlir.report.words import describe_throughput

# Data parallelism may need twenty times the winner's memory, and tensor parallelism its time. Bars
# end at these multiples of the limit and of the winner's time, to tell close rivals apart.
_MEMORY_SCALE, _TIME_SCALE = 1.5, 2


def plans_page(comparison: Comparison, answer: Plan) -> str:
    """`answer` is the chosen plan with its comment."""
    chosen, limit = comparison.chosen, comparison.memory_limit

    def rank(plan: WeighedPlan) -> tuple[bool, bool, float]:
        return (
            not plan.is_chosen,
            limit is not None and plan.peak + plan.margin > limit,
            plan.seconds,
        )

    plans = sorted(comparison.plans, key=rank)
    most_bytes = max(plan.peak + plan.margin for plan in plans)
    seconds = chosen.run.seconds if isinstance(chosen.run, Measurement) else chosen.seconds
    rates = (per_second(count, seconds) for count in (comparison.tokens, comparison.examples))
    return render(
        "plans.html",
        ["plans.css"],
        comparison=comparison,
        wording=wording,
        answer=answer,
        plans=plans,
        throughput=describe_throughput(*rates),
        full_seconds=min(max(plan.seconds for plan in plans), chosen.seconds * _TIME_SCALE),
        full_bytes=min(max(most_bytes, limit), limit * _MEMORY_SCALE) if limit else most_bytes,
    )
