"""The plans that have been scored, which of them fit the memory limit, and which one wins.

Every plan here has an estimate. A compile is slower and more exact, so only the finalists get one.
With a limit of 10 GB, that might go:

| Plan | Estimated | Compiled | What happens |
|---|---|---|---|
| Data parallel | 1.0 s, 30 GB | | It is too far over to compile. |
| FSDP | 1.1 s, 10.5 GB | 10.4 GB | It is near enough to compile, and misses. |
| FSDP, 2 microbatches | 1.2 s, 7 GB | 1.25 s, 7.1 GB | It fits. |
| The same at O1 | | 1.15 s, 8.5 GB | It fits, and wins. |

Without a compiler the estimate has the last word, and its peak must leave a large margin.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from types import MappingProxyType
from typing import NamedTuple, Protocol

from tenzr_mlir.cost.hardware import Hardware, counts_memory_time
from tenzr_mlir.cost.margin import ERROR_IN_TEMPORARIES
from tenzr_mlir.cost.memory import MemoryEstimate, with_margin
from tenzr_mlir.cost.time import Activity
from tenzr_mlir.model.types import describe_bytes
from tenzr_mlir.plan.plan import Plan, revised, rewrites_of
from tenzr_mlir.planner.options import TIE, Option
from tenzr_mlir.xla.backend import CompiledModule, CompileError
from tenzr_mlir.xla.planned_options import option_variants

REVIEWABLE_LINES = 60
"""The length of a plan that can still be read on one screen."""
# The estimate can be too high, so a plan at up to this multiple of the limit is still compiled.
_PEAK_SLACK = 1.1
# Nor can it rank plans that are closer than this, so any of those may be compiled.
_ESTIMATES_ERROR = 1.1
# The fastest estimates tend to be those of intricate strategies, where there is the most to get
# wrong. So after the first finalist, each idea in a strategy counts against it by this factor.
_PER_IDEA = 1.02
PER_RELATIVE = 1.03
"""An option has dozens of near relatives. Each that has been scored sets it back by this factor, so
that estimates and compiles go to options that differ."""

Footprint = CompiledModule | MemoryEstimate
"""A plan's memory, as a compiler or the estimate reports it."""


class Score(NamedTuple):
    seconds: float
    footprint: MemoryEstimate
    overlaps_in_loops: bool = False
    """Whether a loop has collectives, which some compiler options move across iterations."""
    host_seconds: float = 0
    by_activity: Mapping[Activity, float] = MappingProxyType({})
    """With `host_seconds`, these add up to `seconds`."""
    flops: int = 0


class Verdict(NamedTuple):
    """The last word on a plan."""

    seconds: float
    footprint: Footprint
    by_activity: Mapping[Activity, float] = MappingProxyType({})


class Scorer(Protocol):
    @property
    def hardware(self) -> Hardware: ...

    @property
    def compiles(self) -> bool:
        """Whether there is a compiler to ask."""

    @property
    def replays(self) -> bool:
        """Whether that compiler's schedule gives a time, and not only a peak."""

    def estimate(self, plan: Plan) -> Score: ...

    def compile(self, plan: Plan, estimated: Score) -> Verdict: ...


@dataclass(eq=False)
class Candidate:
    option: Option
    plan: Plan
    estimated: Score
    verdict: Verdict | None = None
    variant: str = ""
    """The name of its compiler options, unless they are the usual ones."""

    @property
    def seconds(self) -> float:
        return (self.verdict or self.estimated).seconds

    @property
    def extras(self) -> list[str]:
        """Its rewrites and compiler options in a few words, such as "4 microbatches" and "O1"."""
        tables = [table for table in rewrites_of(self.plan).values() if not table.is_identity]
        return [table.title() for table in tables] + [self.variant] * bool(self.variant)

    @property
    def description(self) -> str:
        """Such as "FSDP (fsdp=64), 4 microbatches, O1"."""
        placement = self.option.placement
        pins = f" ({placement.strategy.as_pins()})" if placement else ""
        return ", ".join([self.option.name + pins, *self.extras])

    @property
    def name(self) -> str:
        return ", ".join([self.option.name, *self.extras])


def lines_of(plan: Plan) -> int:
    """Counts the lines of the plan's file that are neither blank nor a comment."""
    lines = revised(plan, comment=None).dumps().splitlines()
    return sum(bool(line) and not line.startswith("comment") for line in lines)


def memory_needed(footprint: Footprint) -> int:
    """Returns what must be within the limit: the peak, and a margin for what it may miss."""
    return with_margin(footprint.memory, footprint.margin).peak


class Scoreboard:
    def __init__(
        self, scorer: Scorer, limit: int | None, finalists: int, progress: Callable[[str], None]
    ) -> None:
        """`finalists` is the most plans to compile that turn out to fit."""
        self.scorer, self.limit, self._finalists, self._say = scorer, limit, finalists, progress
        self.estimate = cache(scorer.estimate)
        self._verdict = cache(self._find_verdict)
        self.candidates: dict[Plan, Candidate] = {}
        self.compile_errors: list[CompileError] = []
        # A peak matters only under a limit, but a schedule always does.
        self._compiles = scorer.replays or (scorer.compiles and limit is not None)

    @property
    def usual_margin(self) -> float:
        """The factor by which `peak` is above the estimate's temporaries, before any verdict."""
        return 1 if self._compiles else 1 + ERROR_IN_TEMPORARIES

    def add(self, option: Option) -> Candidate:
        """Estimates the option. If its plan is there already, that keeps its first name."""
        plan = option.plan
        return self.candidates.setdefault(plan, Candidate(option, plan, self.estimate(plan)))

    def verify(self, plan: Plan) -> Footprint:
        """Returns the memory that decides whether the plan fits."""
        return self._verdict(plan).footprint

    def peak(self, candidate: Candidate) -> int:
        """Returns the best figure so far for the memory that the plan needs."""
        if candidate.verdict:
            return memory_needed(candidate.verdict.footprint)
        estimated = candidate.estimated.footprint
        if self._compiles:  # that will settle whether the plan fits, so it needs no margin of error
            return estimated.memory.peak + estimated.margin.constants
        return memory_needed(estimated)

    def is_over(self, peak: float) -> bool:
        return self.limit is not None and peak > self.limit

    def fitting(self) -> list[Candidate]:
        """Returns the plans that are known to fit."""
        return [c for c in self.candidates.values() if c.verdict and self.may_fit(c)]

    def may_fit(self, candidate: Candidate) -> bool:
        is_open = candidate.verdict is None and self._compiles
        doubt = candidate.estimated.footprint.memory.peak * (1 - 1 / _PEAK_SLACK) if is_open else 0
        return not self.is_over(self.peak(candidate) - doubt)

    def next_finalist(self) -> Candidate | None:
        """Returns the best plan that has no verdict yet, if it may still win."""
        hopeful = list(filter(self.may_fit, self.candidates.values()))
        fitting = [candidate for candidate in self.fitting() if not candidate.variant]
        if not self.scorer.replays:  # a verdict changes no time, so only the winner needs one
            best = self.choose(hopeful) if hopeful else None
            return None if best is None or best.verdict else best
        if len(fitting) >= self._finalists:
            return None
        hopes = {c: self._least_estimate(c) for c in hopeful if not c.variant}
        time_to_beat = min((hopes[candidate] for candidate in fitting), default=math.inf)
        # If the estimate flattered those, a plan that it ranks lower may still be faster.
        compiled = min((candidate.seconds for candidate in self.fitting()), default=math.inf)
        time_to_beat = max(time_to_beat * _ESTIMATES_ERROR, compiled)
        rivals = {c: hope for c, hope in hopes.items() if not c.verdict and hope <= time_to_beat}
        if fitting:
            for rival in rivals:
                # Another form of the same option is there for what a compile has shown of it.
                others = (c.option for c in fitting if c.option.write is not rival.option.write)
                relatives = sum(map(rival.option.is_related, others))
                rivals[rival] *= _PER_IDEA**rival.option.ideas * PER_RELATIVE**relatives
        return self._simplest_of_fastest(rivals) if rivals else None

    def judge(self, candidate: Candidate) -> None:
        """Gives a finalist its verdict, and then adds it under other compiler options."""
        if self._try_verdict(candidate) and self.may_fit(candidate):
            for variant in self._variants(candidate):
                self.candidates[variant.plan] = variant
                self._try_verdict(variant)

    def choose(self, candidates: Iterable[Candidate]) -> Candidate:
        """Returns the simplest of those that tie with the fastest."""
        return self._simplest_of_fastest({candidate: candidate.seconds for candidate in candidates})

    def ranked(self, candidates: Iterable[Candidate]) -> Iterator[Candidate]:
        """Yields the one that `choose` takes, then the one that it takes of the rest, and so on."""
        left = list(candidates)
        while left:
            left.remove(best := self.choose(left))
            yield best

    def _simplest_of_fastest(self, seconds: dict[Candidate, float]) -> Candidate:
        seconds = {c: seconds[c] * self._handicap(c) for c in seconds}
        tied = (c for c in seconds if seconds[c] <= min(seconds.values()) * TIE)
        return min(tied, key=lambda c: (c.option.complexity, c.variant, _length(c), seconds[c]))

    def _variants(self, candidate: Candidate) -> Iterator[Candidate]:
        """Yields the plan under other options. Only a compile can tell whether they gain."""
        if not (self.scorer.replays and candidate.estimated.overlaps_in_loops):
            return
        variants = option_variants(candidate.plan.compiler_options, self.scorer.hardware)
        for name, options in variants.items():
            plan = revised(candidate.plan, compiler_options=options)
            yield Candidate(candidate.option, plan, self.estimate(plan), variant=name)

    def _least_estimate(self, candidate: Candidate) -> float:
        return min(form.estimated.seconds for form in (candidate, *self._variants(candidate)))

    def _handicap(self, candidate: Candidate) -> float:
        """Returns the speedup that a long plan of the solver's needs in order to win.

        Where memory traffic takes time, the solver exploits errors in the model of fusion as well
        as real gains, so there a small lead means little.
        """
        if _length(candidate) <= REVIEWABLE_LINES:
            return 1
        return 1.1 if counts_memory_time(self.scorer.hardware) else 1.03

    def _try_verdict(self, candidate: Candidate) -> bool:
        """A plan that the compiler refuses is out, but another may still compile."""
        try:
            candidate.verdict = self._verdict(candidate.plan)
        except CompileError as error:
            self._say(f"Passing over {candidate.name}: {error}")
            self.compile_errors.append(error)
            del self.candidates[candidate.plan]
        return candidate.verdict is not None

    def _find_verdict(self, plan: Plan) -> Verdict:
        estimated = self.estimate(plan)
        verdict = Verdict(estimated.seconds, estimated.footprint, estimated.by_activity)
        if self._compiles:
            verdict = self.scorer.compile(plan, estimated)
        if self._compiles or self.limit is not None:
            self._say(self._describe(verdict.footprint))
        return verdict

    def _describe(self, footprint: Footprint) -> str:
        stage = "Compile" if self._compiles else "Estimate"
        text = f"{stage} {self._verdict.cache_info().misses}: a peak of "
        text += describe_bytes(footprint.memory.peak)
        if self.limit is None:
            return f"{text}."
        if footprint.margin.nbytes:
            text += f" and a margin of {describe_bytes(footprint.margin.nbytes)}"
        return (
            f"{text}, {'over' if self.is_over(memory_needed(footprint)) else 'within'} the limit."
        )


def _length(candidate: Candidate) -> int:
    """The plans of named strategies are all about as long, so only the solver's count."""
    return 0 if candidate.option.placement else lines_of(candidate.plan)
