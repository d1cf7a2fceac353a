"""The table of the plans that `autoshard` weighed: its width, its names and its reasons."""

from types import SimpleNamespace

import pytest
from tiny_training import SLOW, training_step

import tenzr_mlir as tz
from tenzr_mlir.analysis.plan_records import Comparison, Method, Verdict, WeighedPlan
from tenzr_mlir.api.model_to_plan import ModelToPlan, Target
from tenzr_mlir.api.plan_comparison import compare
from tenzr_mlir.api.plan_names import distinct_names
from tenzr_mlir.plan.plan import revised
from tenzr_mlir.planner.scoreboard import Candidate
from tenzr_mlir.planner.strategy import Strategy
from tenzr_mlir.report.plans import comparison_text

MESH = tz.Mesh([8], ["x"])


class FakeOption(SimpleNamespace):
    __hash__ = object.__hash__


def candidate(strategy, save=None):
    placement = SimpleNamespace(strategy=strategy, mesh=MESH)
    plan = revised(tz.Plan(MESH), **({"remat": tz.Remat([{"scope": save}])} if save else {}))
    return Candidate(FakeOption(name=strategy.name, placement=placement), plan, None)


def test_no_two_rows_read_alike():
    fsdp, hsdp, other = Strategy(fsdp=8), Strategy(data=2, fsdp=4), Strategy(data=4, fsdp=2)
    rows = [(fsdp, "mlp"), (fsdp, "attention"), (hsdp,), (other,), (other,), (hsdp, "mlp")]
    names, footnotes = distinct_names([candidate(*row) for row in rows])
    assert names == [
        "FSDP, selective remat [a]",
        "FSDP, selective remat [b]",
        "HSDP (data=2,fsdp=4)",
        "HSDP (data=4,fsdp=2)",
        "HSDP (data=4,fsdp=2), layout 2",
        "HSDP, selective remat",
    ]
    assert footnotes["b"] == '[remat]\nsave = [{ scope = "attention" }]'


def test_a_wide_table_wraps_and_loses_no_text():
    mesh = tz.Mesh([2] * 5, ["stage", "data", "fsdp", "context", "tensor"])
    name = "HSDP + pipeline + context + tensor and sequence parallel, selective remat [a], O1"
    verdict = Verdict("too near the memory limit", "")
    row = WeighedPlan(name, mesh, Method.COMPILED, 0.123, 2**37, verdict)
    text = comparison_text(Comparison("m", SLOW, None, (row,), {"a": "[remat]\nx = 1"}, None, None))
    heading, *lines, _, footnote = text.splitlines()
    start, end = heading.index("Mesh"), heading.index("Step time")
    assert max(map(len, text.splitlines())) <= 100 and footnote == "[a] [remat] x = 1"
    assert " ".join(line[:start].strip() for line in lines).strip() == name
    written = "".join(line[start:end].strip() for line in lines)
    assert written == "stage=2,data=2,fsdp=2,context=2,tensor=2"


def test_every_recipe_is_estimated_and_has_a_reason():
    weights = sum(argument.nbytes for argument in training_step().arguments)
    problem = ModelToPlan(training_step(), remat=False, offload=False).problem(
        4, Target.of(SLOW, weights * 3, "none"), None, print
    )
    outcome = problem.solve(print)
    comparison = compare("m", outcome, None, estimates_recipes=True)
    recipes = {plan.name: plan for plan in comparison.plans if plan.is_recipe}
    assert recipes.keys() >= {"data parallel", "FSDP", "tensor parallel"}
    for plan in recipes.values():
        report = tz.explain(tz.shard(training_step(), plan.plan), hardware=SLOW)
        assert plan.memory == report.memory and plan.seconds == pytest.approx(report.step_seconds)
        exposed = plan.seconds_by_kind["exposed communication"]
        assert exposed == pytest.approx(report.wire_seconds)
    for plan in comparison.plans:
        is_too_large = plan.peak + plan.margin > weights * 3
        assert ("memory limit" in plan.verdict.brief) == is_too_large
        if not is_too_large and plan.seconds > comparison.chosen.seconds * 1.01:
            assert "slower than the winner, and spends" in plan.verdict.reason
    briefs = " ".join(plan.verdict.brief for plan in comparison.plans)
    assert "memory limit" in briefs and "slower" in briefs and briefs.count("chosen") == 1
