"""Deciding which options to estimate in full, best first.

Each option has a `Ladder` of rewritten forms, and competes with its fastest one that is expected
to fit. Each estimate and each compile shows how far off the quick cost is, which corrects what is
expected of the rest. The search ends when nothing else can win, or when its budget is spent.
"""

import heapq
import math
from collections.abc import Iterable, Iterator
from itertools import count, islice

from tenzr_mlir.planner.corrections import Corrections
from tenzr_mlir.planner.ladder import Ladder
from tenzr_mlir.planner.options import TIE, Deferred, Option, RewriteOptions
from tenzr_mlir.planner.scoreboard import PER_RELATIVE, Candidate, Scoreboard
from tenzr_mlir.support.errors import TenzrError
from tenzr_mlir.support.gc_pause import collector_paused

# The quick cost may rank an option this much too low, so such an option is still estimated.
_RANKING_ERROR = 1.12
# Estimates and compiles are slow, so no more of them than this may go to plans that do not fit.
_MAX_MISSES = 10
_MAX_COMPILE_ERRORS = 2  # after a second, it is the step that the compiler refuses, and no plan
# If nothing fits, options up to this multiple of the limit are estimated after all.
_NEAR_MISS = 1.5


class Search:
    """One search, on one set of devices.

    Attributes:
        recipes: The named strategies that were listed from the start, for comparison.
    """

    def __init__(
        self,
        options: Iterable[Option | Deferred],
        rewrites: RewriteOptions,
        board: Scoreboard,
        budget: int,
    ) -> None:
        """`budget` is the most plans to estimate that may fit."""
        self.board, self._rewrites, self._budget = board, rewrites, budget
        self._corrections = Corrections(board.usual_margin)
        self._ladders: list[Ladder] = []
        self._deferred: list[tuple[float, int, Deferred]] = []
        self._order = count()  # of deferred options that tie
        self._least_share = 1.0  # of the time on the batch that any rewrite has left
        self._unsuited: Option | None = None  # the last one that a fixed rewrite ruled out
        self.recipes = [ladder.base for ladder in self._list(options) if ladder.base.placement]

    def best(self, stops_at_first_fit: bool = False) -> Candidate | None:
        """Returns None if no plan fits."""
        board = self.board
        self._run(stops_at_first_fit)
        if self._unsuited and not self._ladders:
            raise self._rewrites.refusal(self._unsuited)
        if not board.fitting():  # the quick cost may have ruled out one that just fits
            self._estimate_smallest(_NEAR_MISS)
            self._run(stops_at_first_fit)
        if not board.fitting() and not stops_at_first_fit:
            self._estimate_mildest()
            self._run(stops_at_first_fit)
        if not board.fitting() and board.compile_errors:
            raise board.compile_errors[0]
        return board.choose(board.fitting()) if board.fitting() else None

    def best_few(self, wanted: int) -> list[Candidate]:
        """After `best`, returns so many plans that fit, however slow the last must be."""
        board = self.board
        while True:  # each round gives a verdict, and a plan gets only one
            while self._may_estimate(wanted) and (choice := self._next_option(reach=math.inf)):
                self._estimate(*choice)
            hopeful = filter(board.may_fit, board.candidates.values())
            best = list(islice(board.ranked(hopeful), wanted))
            if (unjudged := next((c for c in best if not c.verdict), None)) is None:
                return best
            board.judge(unjudged)
            self._learn_memory(unjudged)

    def most_promising(self) -> Option | None:
        """Returns the best of the options that the quick cost expects to fit."""
        return (self._next_option() or (None, None))[1]

    def smallest(self) -> Candidate:
        """After `best` found none, returns the plan of least memory, with its verdict."""
        board = self.board
        self._estimate_smallest(math.inf)
        board.judge(min(board.candidates.values(), key=board.peak))
        judged = [candidate for candidate in board.candidates.values() if candidate.verdict]
        if not judged:
            raise board.compile_errors[0]
        return min(judged, key=board.peak)

    def expected_peak(self, option: Option) -> float:
        return self._corrections.peak(option.family, option.cost)

    def _run(self, stops_at_first_fit: bool) -> None:
        """Each round gives a verdict, and the budgets bound the plans that want one."""
        board, budget = self.board, 1 if stops_at_first_fit else self._budget
        while len(board.compile_errors) < _MAX_COMPILE_ERRORS:
            while self._may_estimate(budget) and (choice := self._next_option()):
                self._estimate(*choice)
            if stops_at_first_fit and board.fitting():
                return
            if not stops_at_first_fit:
                self._adjust_best()
            if not (finalist := board.next_finalist()):
                return
            board.judge(finalist)
            self._learn_memory(finalist)
            if not board.may_fit(finalist):  # a leaner form of it is still the likeliest to win
                self._step_along(finalist)

    def _adjust_best(self) -> None:
        """Tries the rung next to the best plan's, if what is known of that plan calls for it."""
        while hopeful := self._hopeful():
            if not self._step_along(self.board.choose(self.board.fitting() or hopeful)):
                return

    def _step_along(self, candidate: Candidate) -> bool:
        """Estimates the next rung of a plan's ladder, beyond the budget. False if there is none."""
        ladder = next(ladder for ladder in self._ladders if candidate.option in ladder.tried)
        rung = ladder.next_rung(self.board, self._corrections)
        if rung is None or self._corrections.misses >= _MAX_MISSES:
            return False
        self._estimate(ladder, rung)
        return True

    def _estimate_smallest(self, reach: float) -> None:
        """Estimates the few options of least memory, if they are within `reach` times the limit."""
        board, budget = self.board, max(self._budget // 2, 1)
        while budget:
            leanest = (
                (ladder, ladder.rungs[-1])
                for ladder in self._ladders
                if ladder.rungs and ladder.rungs[-1] in ladder.untried()
            )
            choice = min(leanest, key=lambda pair: self.expected_peak(pair[1]), default=None)
            if choice is None:
                return
            peak = self.expected_peak(choice[1])
            least = min(map(board.peak, board.candidates.values()), default=math.inf)
            if peak >= least * _RANKING_ERROR or board.is_over(peak / reach):
                return
            budget -= self._estimate(*choice)

    def _estimate_mildest(self) -> None:
        """Rewrites can cost more than they free. So before it gives up, it tries with fewer.

        What the lean forms have taught of the quick cost is then misleading, and is not used.
        """
        board = self.board
        forms = [
            (ladder, rung)
            for ladder in self._ladders
            for rung in ladder.untried()
            if len(rung.rewrites) <= 1 and not board.is_over(rung.cost.peak)
        ]
        forms.sort(key=lambda pair: pair[1].cost.seconds)
        fastest = {rung.family: (ladder, rung) for ladder, rung in reversed(forms)}
        for choice in sorted(fastest.values(), key=lambda pair: pair[1].cost.peak)[: self._budget]:
            if self._hopeful():
                return
            self._estimate(*choice)

    def _may_estimate(self, budget: int) -> bool:
        return len(self._hopeful()) < budget and self._corrections.misses < _MAX_MISSES

    def _hopeful(self) -> list[Candidate]:
        """Returns the plans that may fit, but not their variants under other compiler options."""
        candidates = self.board.candidates.values()
        return [c for c in candidates if not c.variant and self.board.may_fit(c)]

    def _list(self, entries: Iterable[Option | Deferred]) -> Iterator[Ladder]:
        for entry in entries:
            if isinstance(entry, Deferred):
                seconds = entry.least_seconds + entry.other_seconds / self._least_share
                heapq.heappush(self._deferred, (seconds, next(self._order), entry))
            elif (base := self._rewrites.with_fixed(entry)) and (
                rungs := self._rewrites.ladder(entry)
            ):
                self._ladders.append(ladder := Ladder(entry, base, rungs))
                share = rungs[0].cost.on_batch / (entry.least_seconds or 1)
                self._least_share = min(self._least_share, share or 1)
                yield ladder
            else:
                self._unsuited = entry

    @collector_paused()
    def _next_option(self, reach: float = _RANKING_ERROR) -> tuple[Ladder, Option] | None:
        """Returns the best that is expected to fit, if it may beat the plans so far."""
        board, corrections, hopeful = self.board, self._corrections, self._hopeful()
        least_estimate = min((c.estimated.seconds for c in hopeful), default=math.inf)
        best, best_rank = None, least_estimate / corrections.least_time_ratio * reach
        ladders: Iterable[Ladder] = self._ladders
        while True:
            for ladder in ladders:
                if rung := ladder.next_rung(board, corrections):
                    # The quick time is raised by all that speaks against the option.
                    seconds = corrections.seconds(rung.family, rung.cost.seconds)
                    relatives = sum(rung.is_related(c.option) for c in hopeful)
                    setback = PER_RELATIVE**relatives * TIE ** (rung.ideas / 2)
                    rank = seconds / corrections.least_time_ratio * setback
                    if rank < best_rank or (rank == best_rank and best is None):
                        best, best_rank = (ladder, rung), rank
            if not self._deferred or self._deferred[0][0] * self._least_share > best_rank:
                return best
            ladders = self._list(heapq.heappop(self._deferred)[-1].expand())

    def _estimate(self, ladder: Ladder, option: Option) -> bool:
        """Returns False if the step refuses one of the option's rewrites, which is then dropped."""
        try:
            candidate = self.board.add(option)
        except TenzrError as refusal:
            if not option.rewrites:
                raise
            self._rewrites.rule_out(option, refusal)
            for other in self._ladders:
                other.rungs = self._rewrites.ladder(other.source)
                self._unsuited = self._unsuited if other.rungs else other.source
            self._ladders = [other for other in self._ladders if other.rungs or other.tried]
            return False
        ladder.tried[option] = candidate
        if candidate.option is option:
            self._corrections.learn_time(option.family, option.cost, candidate.seconds)
            self._learn_memory(candidate)
        return True

    def _learn_memory(self, candidate: Candidate) -> None:
        option, board = candidate.option, self.board
        is_miss = not board.may_fit(candidate)
        self._corrections.learn_peak(option.family, option.cost, board.peak(candidate), is_miss)
