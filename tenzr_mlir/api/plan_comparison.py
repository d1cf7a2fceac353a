"""Puts the plans of a search side by side, each with a name of its own and why it won or lost."""

from collections.abc import Iterator

from tenzr_mlir.analysis.plan_records import Comparison, Method, WeighedPlan
from tenzr_mlir.analysis.throughput import step_size
from tenzr_mlir.api.measured_choice import Runs
from tenzr_mlir.api.plan_names import Entry, distinct_names, mesh_of
from tenzr_mlir.api.plan_verdicts import Judge, seconds_by_kind
from tenzr_mlir.api.planning import Outcome
from tenzr_mlir.planner.options import Option
from tenzr_mlir.planner.scoreboard import Candidate
from tenzr_mlir.support.errors import TenzrError, quote, warn
from tenzr_mlir.support.grouping import grouped
from tenzr_mlir.xla.backend import CompiledModule


def compare(name: str, outcome: Outcome, runs: Runs | None, estimates_recipes: bool) -> Comparison:
    """The usual recipes come first. With `estimates_recipes`, none is left at its quick cost."""
    _, planning, search, chosen = outcome
    entries = list(_entries(outcome, estimates_recipes))
    names, footnotes = distinct_names(entries)
    judge, scorer = Judge(outcome, runs), planning.scorer
    recipes = {option.write for option in search.recipes}

    def weighed(entry: Entry, title: str) -> WeighedPlan:
        if isinstance(entry, Option):
            cost, verdict = entry.cost, judge.of_quick_cost(entry)
            figures = Method.QUICK, cost.seconds, round(cost.peak)
            return WeighedPlan(title, mesh_of(entry), *figures, verdict, is_recipe=True)
        footprint = (entry.verdict or entry.estimated).footprint
        return WeighedPlan(
            title,
            entry.plan.mesh,
            Method.COMPILED if isinstance(footprint, CompiledModule) else Method.ESTIMATE,
            entry.seconds,
            footprint.memory.peak,
            judge.of_candidate(entry),
            is_chosen=entry is chosen,
            is_recipe=entry.option.write in recipes and not entry.option.rewrites,
            seconds_by_kind=seconds_by_kind(entry, scorer.hardware),
            memory=footprint.memory,
            margin=search.board.peak(entry) - footprint.memory.peak if planning.limit else 0,
            plan=scorer.completed(entry.plan),
            run=runs.of_plans.get(entry) if runs else None,
        )

    return Comparison(
        name,
        scorer.hardware,
        planning.limit,
        tuple(map(weighed, entries, names)),
        footnotes,
        *step_size(planning.step.structure, chosen.plan),
        measured_on=runs.devices if runs else "",
    )


def _entries(outcome: Outcome, estimates_recipes: bool) -> Iterator[Entry]:
    """All the forms of an option write the same rules, and stand together."""
    search, board = outcome.search, outcome.search.board
    forms = grouped(board.candidates.values(), lambda candidate: candidate.option.write)
    for recipe in search.recipes:
        scored = forms.pop(recipe.write, [])
        is_missing = all(candidate.option.rewrites for candidate in scored)
        if is_missing and not estimates_recipes:
            yield recipe
        elif is_missing and recipe.plan not in board.candidates:
            try:  # it stays off the board, so that asking for a page does not change the choice
                yield Candidate(recipe, recipe.plan, board.estimate(recipe.plan))
            except TenzrError as refusal:
                warn(f"The page leaves out the recipe {quote(recipe.name)}: {refusal}")
        yield from scored
    for scored in forms.values():
        yield from scored
