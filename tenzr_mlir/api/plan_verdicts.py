"""Says why each plan of a search won or lost."""

from dataclasses import replace

from tenzr_mlir.analysis.plan_records import FailedRun, Measurement, Verdict
from tenzr_mlir.api.measured_choice import Runs
from tenzr_mlir.api.planning import Outcome
from tenzr_mlir.cost.hardware import Hardware, counts_memory_time
from tenzr_mlir.cost.time import Activity
from tenzr_mlir.model.types import describe_bytes
from tenzr_mlir.planner.options import TIE, Option
from tenzr_mlir.planner.scoreboard import REVIEWABLE_LINES, Candidate, lines_of
from tenzr_mlir.report.plans import describe_run
from tenzr_mlir.report.words import describe_seconds, describe_share

_KINDS = {
    Activity.MATMUL: "matmuls",
    Activity.MEMORY_BOUND: "memory-bound ops",
    Activity.EXPOSED: "exposed communication",
}
_TIMES_FROM = 2  # from this ratio on, "3.1x slower" reads better than "210% slower"


def seconds_by_kind(candidate: Candidate, hardware: Hardware) -> dict[str, float]:
    """Returns the parts of a plan's time, by the names that a report gives them."""
    spent = (candidate.verdict or candidate.estimated).by_activity
    parts = {_KINDS[activity]: seconds for activity, seconds in spent.items()}
    if not counts_memory_time(hardware):  # it is not known, so it is not shown as zero
        del parts[_KINDS[Activity.MEMORY_BOUND]]
    copying = candidate.estimated.host_seconds
    return parts | ({"host": copying} if copying else {})


class Judge:
    """Gives the first reason that applies: a run, then memory, then time, then simplicity."""

    def __init__(self, outcome: Outcome, runs: Runs | None) -> None:
        self._search, self._board = outcome.search, outcome.search.board
        self._chosen, self._runs = outcome.chosen, runs.of_plans if runs else {}

    def of_quick_cost(self, option: Option) -> Verdict:
        too_large = self._too_large(round(option.cost.peak), self._search.expected_peak(option))
        return too_large or Verdict("", "Other plans ranked higher, so it was never estimated.")

    def of_candidate(self, candidate: Candidate) -> Verdict:
        if candidate is self._chosen:
            rivals = "that were measured" if self._runs else "that fit, or the simplest of a tie"
            return Verdict("chosen", f"It is the fastest of the plans {rivals}.")
        if run := self._runs.get(candidate):
            return self._of_run(run)
        peak = (candidate.verdict or candidate.estimated).footprint.memory.peak
        if too_large := self._too_large(peak, self._board.peak(candidate)):
            return too_large._replace(reason=too_large.reason + self._more_memory(candidate))
        return self._of_time(candidate)

    def _of_run(self, run: Measurement | FailedRun) -> Verdict:
        if isinstance(run, FailedRun):
            brief = "ran out of memory" if run.is_out_of_memory else "failed to run"
            return Verdict(brief, f"It {describe_run(run)}.")
        best = self._runs[self._chosen]
        assert isinstance(best, Measurement)
        slower = _describe_lag(run.seconds, best.seconds)
        return Verdict(f"ran {slower}", f"It ran {slower} than the winner.")

    def _too_large(self, peak: int, with_margin: float) -> Verdict | None:
        limit = self._board.limit
        if limit is None or max(peak, with_margin) <= limit:
            return None
        if peak > limit:
            excess = describe_bytes(peak - limit)
            return Verdict("over the memory limit", f"Its peak is {excess} over the memory limit.")
        left, margin = describe_bytes(limit - peak), describe_bytes(round(with_margin - peak))
        return Verdict(
            "too near the memory limit",
            f"Its peak leaves {left} free, but its count may miss up to {margin}.",
        )

    def _more_memory(self, candidate: Candidate) -> str:
        """Names the part of the peak in which the plan exceeds the winner the most."""
        own, best = ((c.verdict or c.estimated).footprint.memory for c in (candidate, self._chosen))
        part = max(("arguments", "temporaries"), key=lambda p: getattr(own, p) - getattr(best, p))
        sizes = (describe_bytes(getattr(memory, part)) for memory in (own, best))
        return " Its {} take {}, and the winner's {}.".format(part, *sizes)

    def _of_time(self, candidate: Candidate) -> Verdict:
        chosen, board = self._chosen, self._board
        # An estimate and a compile differ even for one plan, so like is compared with like.
        rival = chosen if candidate.verdict else replace(chosen, verdict=None)
        if candidate.seconds > rival.seconds * TIE:
            slower = _describe_lag(candidate.seconds, rival.seconds)
            own, best = (seconds_by_kind(c, board.scorer.hardware) for c in (candidate, rival))
            kind = max(own, key=lambda kind: own[kind] - best.get(kind, 0))
            extra = describe_seconds(own[kind] - best.get(kind, 0))
            how = "" if rival.seconds == chosen.seconds else " by their estimates"
            reason = f"It is {slower} than the winner{how}, and spends {extra} more on {kind}."
            return Verdict(slower, reason)
        if self._runs:
            return Verdict("not measured", "It ranked below the plans that were measured.")
        lines = lines_of(candidate.plan)
        if candidate.option.placement is None and lines > REVIEWABLE_LINES:
            reason = f"It gains too little for a plan of {lines} lines."
            return Verdict("too long for its gain", reason)
        is_tie = candidate.seconds * TIE >= rival.seconds
        if not is_tie and candidate.plan not in board.candidates:
            reason = "Its quick cost ranked too low for the search to reach it. Try --strategy."
            return Verdict("not reached", reason)
        if not is_tie and not candidate.verdict and board.scorer.replays:
            reason = "Its estimate is good, but only a few finalists are compiled, and can win."
            return Verdict("not compiled", reason)
        return Verdict("a tie", "It ties with the winner, which is no less simple.")


def _describe_lag(seconds: float, best: float) -> str:
    if not best:
        return "slower"
    ratio = seconds / best
    return (
        f"{ratio:,.1f}x slower" if ratio >= _TIMES_FROM else f"{describe_share(ratio - 1)} slower"
    )
