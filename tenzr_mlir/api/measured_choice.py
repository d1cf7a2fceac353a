"""Choosing among the best plans by running them, for `autoshard(measure=N)`."""

from collections.abc import Callable
from typing import NamedTuple

from tenzr_mlir.analysis.plan_records import FailedRun, Measurement
from tenzr_mlir.api.planning import Outcome, Problem
from tenzr_mlir.api.program import Program
from tenzr_mlir.api.shard import shard_artifact
from tenzr_mlir.cost.hardware import platform_of, preset_of
from tenzr_mlir.model.types import describe_bytes
from tenzr_mlir.planner.scoreboard import Candidate
from tenzr_mlir.report.plans import describe_run
from tenzr_mlir.support.errors import TenzrError, located, plural, warn


class Runs(NamedTuple):
    """The plans that were run, the best predicted first, and the devices that they ran on."""

    devices: str
    of_plans: dict[Candidate, Measurement | FailedRun]


class MeasuredChoice:
    """It looks for the devices at once, so that no search is done in vain."""

    def __init__(self, problem: Problem, count: int, say: Callable[[str], None]) -> None:
        from tenzr_mlir.api.measure import Bench  # it imports JAX

        planning, self._count, self._say = problem.stages[0], count, say
        with located("--measure"):
            self._bench = Bench(planning.artifact, planning.start.mesh)
        hardware, devices = planning.scorer.hardware, self._bench.devices
        self._is_on_target = devices.platform == platform_of(hardware)
        if not self._is_on_target:
            planned_for = preset_of(hardware) or "XLA's CPU compiler"
            warn(
                f"The plans are for {planned_for}, but are measured on "
                f"{devices.description}, where another plan may be the fastest."
            )

    def choose(self, outcome: Outcome) -> tuple[Outcome, Runs]:
        """Runs the best plans, and returns the outcome with the fastest as its choice."""
        candidates = outcome.search.best_few(self._count)
        devices = self._bench.devices.description
        if len(candidates) < self._count:
            self._say(f"The search has only {plural(len(candidates), 'plan')} to measure.")
        runs = Runs(devices, {})
        for number, candidate in enumerate(candidates, 1):
            self._say(
                f"Measuring {number} of {len(candidates)} on {devices}: {candidate.description}."
            )
            runs.of_plans[candidate] = run = self._run(outcome, candidate)
            self._say(f"  It {describe_run(run)}.")
        times = {c: run.seconds for c, run in runs.of_plans.items() if isinstance(run, Measurement)}
        if not times:
            raise _nothing_ran(runs)
        return outcome._replace(chosen=min(times, key=times.__getitem__)), runs

    def _run(self, outcome: Outcome, candidate: Candidate) -> Measurement | FailedRun:
        scorer, board = outcome.planning.scorer, outcome.search.board
        program = Program(shard_artifact(scorer.artifact, scorer.completed(candidate.plan)))
        with located("--measure"):
            run = self._bench.measure(program, scorer.specialization.dims or {})
        # The user's limit may be less than the device has. It says nothing of other devices.
        if isinstance(run, FailedRun) or not (run.is_peak_observed and self._is_on_target):
            return run
        if board.is_over(run.peak):
            return FailedRun(True, f"Its peak of {describe_bytes(run.peak)} is over the limit.")
        return run


def _nothing_ran(runs: Runs) -> TenzrError:
    lines = (f"{c.description}: it {describe_run(run)}." for c, run in runs.of_plans.items())
    return TenzrError(
        "\n  ".join([f"No plan that was measured can run on {runs.devices}.", *lines])
        + "\n  Give a lower --memory-limit, measure more plans, or leave out --measure."
    )
