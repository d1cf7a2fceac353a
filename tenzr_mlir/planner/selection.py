"""Deciding which plans to write and score, and settling on one that fits.

A score takes as long as `explain`, so not every plan gets one:

1. The simple plans that split the batch over all devices always do.
2. Those with a model axis do if the solver itself leaves an axis off the batch. Their mesh, what
   that axis splits, and what the data axes split are settled one after another.
3. The solver's choices do in their short form, and with all their constraints, which take ten
   trials to find. The larger the model, the more the solver must promise for either.
4. A plan that is over the memory limit, but faster than those within, does in as few microbatches
   as it needs. A simple plan does even if a searched one has been made to fit that way.

The plan that `choose` takes is then counted against the memory limit. If it misses, or if the limit
holds the solver back, `memory_limit` searches on.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, reduce
from itertools import product
from typing import NamedTuple, Protocol

from tenzr_mlir.model.types import describe_bytes
from tenzr_mlir.plan.plan import Plan, revised
from tenzr_mlir.planner.emit.sketch import Sketch
from tenzr_mlir.planner.memory_limit import meet_memory_limit
from tenzr_mlir.planner.mesh_planner import MeshPlanner
from tenzr_mlir.planner.microbatch_counts import MicrobatchCounts
from tenzr_mlir.planner.problem.problem import Choices
from tenzr_mlir.planner.shortlist import AS_GOOD, Candidate, Footprint, Score, choose, worth_length
from tenzr_mlir.planner.simple_plans import SimplePlan, Split, State, sketch_of
from tenzr_mlir.support.errors import TenzrError

SEARCHED, SEARCHED_SHORT = "searched", "searched, short"
_CLOSE = 1.2  # a mesh gets simple plans if the solver's time there is within this of its best
_SMALL_OPS, _LARGE_OPS = 500, 5_000
# A plan is still worth a compile if the estimate puts it at so many times the limit.
_ESTIMATE_SLACK = 1.1
# The share of the limit that microbatches aim at. Near the limit, XLA gives up overlap to fit.
_MICROBATCH_ROOM = 0.85
_MAX_MISSES = 3  # how many plans of the shortlist may turn out to be over the limit
_PRUNING_LOSS = 1.001  # in time and in memory, for leaving constraints out
# With constraints, it matters little along which dimension FSDP splits.
_STATES = [state for state in State if state is not State.FSDP_BY_WIDTH]


class Scorer(Protocol):
    @property
    def compiles(self) -> bool:
        """Whether `count` asks a compiler."""

    def estimate(self, plan: Plan) -> Score: ...

    def count(self, plan: Plan) -> Footprint: ...


class Selected(NamedTuple):
    chosen: Candidate
    footprint: Footprint | None
    """Its memory, if there is a limit. It is over that only if no plan was found within."""
    shortlist: list[Candidate]
    over_limit: set[Plan]


class _Solved(NamedTuple):
    planner: MeshPlanner
    choices: Choices
    seconds: float
    """What the solver promises."""


class Selection:
    def __init__(
        self,
        planners: Sequence[MeshPlanner],
        scorer: Scorer,
        limit: int | None,
        counts: MicrobatchCounts | None,
        progress: Callable[[str], None],
    ) -> None:
        """`planners` has one for each mesh to try, the simplest first.

        Without `counts`, no plan gets microbatches that it does not have from the start.
        """
        self._counts, self._machine = counts, planners[0].problem.machine
        self._planners, self._scorer, self._limit = planners, scorer, limit
        self._progress, self.estimate = progress, cache(scorer.estimate)
        self._shortlist: dict[Plan, Candidate] = {}
        self._counted: dict[Plan, Footprint] = {}

    def with_constraints(self) -> Selected:
        planner, choices, _ = (solved := self._solve())[0]
        self._progress("Scoring the simple plans.")
        self._add_batch_splits()
        self._add_hybrids(solved)
        solution, limit = planner.solution(choices), self._limit
        ops, gain = len(planner.problem.graph.ops), self._promised_gain(solution.intended_seconds)
        if ops < _LARGE_OPS or gain > AS_GOOD:
            self._add(self._scored(SEARCHED_SHORT, planner, solution.short))
        searched = cache(lambda each: self._searched(planner, each))
        is_in_reach = bool(self._may_fit()) or not self._is_over(
            planner.peak_model.estimated_peak(choices) / _ESTIMATE_SLACK
        )
        least_gain = AS_GOOD if ops < _LARGE_OPS else worth_length(self._machine)
        if is_in_reach and (ops < _SMALL_OPS or gain > least_gain):
            self._progress("Finding the constraints that propagation needs.")
            self._add(searched(choices))
        if limit is None:
            return self._settle()
        self._add_microbatched()
        is_held_back = is_in_reach and choices != planner.search.fastest
        if not is_held_back and self._best_fits():
            return self._settle()
        found = meet_memory_limit(planner, limit, searched, self._count)
        self._add(found.candidate)
        self._add(self._scored(SEARCHED_SHORT, planner, planner.solution(found.choices).short))
        return self._settle()

    def without_constraints(self) -> Selected:
        """Propagation then decides all else, and no cost of the solver's foresees how it will."""
        planner, choices, _ = self._solve()[0]
        self._progress("Scoring the simple plans.")
        for own, plan in self._all_simple_plans():
            if sketch := sketch_of(plan, own.problem, own.dimensions):
                self._add(self._scored(plan.name, own, sketch.arguments_only(), is_simple=True))
        self._add(self._scored(SEARCHED, planner, planner.solution(choices).short.arguments_only()))
        return self._settle()

    def _solve(self) -> list[_Solved]:
        """Returns the solver's answer on each mesh, with the best one first."""
        solved = []
        for planner in self._planners:
            search, limit = planner.search, self._limit
            self._progress(planner.describe())
            choices = search.fastest if limit is None else search.within(limit)
            solved.append(_Solved(planner, choices, search.cost(choices)))
        best = reduce(self._better, solved)
        return [best, *(each for each in solved if each is not best)]

    def _better(self, first: _Solved, later: _Solved) -> _Solved:
        """A later mesh has more axes, so it must be more than as good."""
        costs = [each.planner.search.cost(each.choices, self._limit) for each in (first, later)]
        return later if costs[1] * AS_GOOD < costs[0] else first

    def _add_batch_splits(self) -> None:
        planner = self._planners[0]
        for state in _STATES:
            self._add_simple(planner, SimplePlan(tuple(planner.mesh.axis_names), state))

    def _add_hybrids(self, solved: list[_Solved]) -> None:
        """Settles the mesh, then what its model axes split, and then what its data axes split."""
        seconds: dict[tuple[MeshPlanner, SimplePlan], float] = {}

        def score(planner: MeshPlanner, plan: SimplePlan) -> None:
            sketch = sketch_of(plan, planner.problem, planner.dimensions)
            if sketch and not self._is_over(_argument_bytes(planner, sketch)):
                candidate = self._add(self._scored(plan.name, planner, sketch, is_simple=True))
                seconds[planner, plan] = candidate.seconds

        def settled() -> Iterator[tuple[MeshPlanner, SimplePlan]]:
            yield from sorted(seconds, key=seconds.__getitem__)[:1]

        fastest = min((each.seconds for each in self._may_fit()), default=math.inf)
        for planner, choices, promised in solved:
            model_axes = planner.axes_off_the_batch(choices)
            data_axes = tuple(name for name in planner.mesh.axis_names if name not in model_axes)
            # The solver's best mesh need not be the best for a simple plan.
            is_close = promised < min(solved[0].seconds * _CLOSE, fastest)
            if model_axes and (planner is solved[0].planner or is_close):
                score(planner, SimplePlan(data_axes, State.FSDP, model_axes, Split.TENSOR))
                score(planner, SimplePlan(data_axes, State.FSDP, model_axes, Split.SEQUENCE))
        for planner, plan in settled():
            score(planner, plan._replace(split=Split.TENSOR_AND_SEQUENCE))
        for (planner, plan), state in product(settled(), _STATES):
            score(planner, plan._replace(state=state))

    def _all_simple_plans(self) -> Iterable[tuple[MeshPlanner, SimplePlan]]:
        """Of several meshes, the first has a single axis, and the others a model axis last."""
        for planner in self._planners:
            names = tuple(planner.mesh.axis_names)
            is_first = planner is self._planners[0]
            choices = [(), *((name,) for name in names), names] if is_first else [names[-1:]]
            for model_axes, state in product(dict.fromkeys(choices), State):
                data_axes = tuple(name for name in names if name not in model_axes)
                for split in (Split.TENSOR, Split.SEQUENCE) if model_axes else (None,):
                    yield planner, SimplePlan(data_axes, state, model_axes, split)

    def _add_microbatched(self) -> None:
        for candidate in sorted(self._shortlist.values(), key=lambda each: each.seconds):
            rivals = self._may_fit()
            if candidate.is_simple:  # it wins a tie with a searched plan that needs them too
                rivals = [each for each in rivals if each.is_simple or each.microbatches == 1]
            fastest = min((each.seconds for each in rivals), default=math.inf)
            if candidate.seconds * AS_GOOD < fastest and self._is_over(candidate.peak):
                self._add_with_more_microbatches(candidate)
        # A microbatch may have fewer rows than there are devices only with a model axis.
        if self._counts and not self._may_fit() and not self._counts.obstacle:
            for planner, plan in self._all_simple_plans():
                is_lean = plan.state is State.FSDP and plan.model_axes
                if is_lean and (hybrid := self._add_simple(planner, plan)):
                    self._add_with_more_microbatches(hybrid)

    def _add_with_more_microbatches(self, candidate: Candidate) -> None:
        if self._counts is None or self._limit is None:
            return
        room = self._limit * (_MICROBATCH_ROOM if self._scorer.compiles else 1)
        footprint = self._counted.get(candidate.plan) or self.estimate(candidate.plan).footprint
        tables = list(self._counts.tables_for(candidate, footprint.memory, self._limit))
        for table in tables:
            try:
                seconds, footprint = self.estimate(
                    plan := revised(candidate.plan, microbatches=table)
                )
            except TenzrError as refusal:
                self._counts.obstacle = str(refusal)
                continue
            if footprint.memory.peak <= room or table is tables[-1]:
                self._add(
                    candidate._replace(plan=plan, seconds=seconds, peak=footprint.memory.peak)
                )
                return

    def _add_simple(self, planner: MeshPlanner, plan: SimplePlan) -> Candidate | None:
        if (sketch := sketch_of(plan, planner.problem, planner.dimensions)) is None:
            return None
        return self._add(self._scored(plan.name, planner, sketch, is_simple=True))

    def _searched(self, planner: MeshPlanner, choices: Choices) -> Candidate:
        return self._scored(SEARCHED, planner, planner.solution(choices).full)

    def _scored(
        self, name: str, planner: MeshPlanner, sketch: Sketch, is_simple: bool = False
    ) -> Candidate:
        seconds, footprint = self.estimate(plan := planner.writer.write(sketch))
        return Candidate(name, is_simple, plan, seconds, footprint.memory.peak, planner, sketch)

    def _add(self, candidate: Candidate) -> Candidate:
        return self._shortlist.setdefault(candidate.plan, candidate)

    def _promised_gain(self, intended_seconds: float) -> float:
        """Returns how many times as long as the solver's choices the best plan so far takes.

        The solver adds up costs and replays nothing, so that plan is counted in the same way.
        """
        if not (fitting := self._may_fit()) or not intended_seconds:
            return math.inf
        best = min(fitting, key=lambda each: each.seconds)
        trial = best.planner.writer.run_trial(best.sketch.signature, best.sketch.constraints)
        return trial.seconds / intended_seconds

    def _settle(self) -> Selected:
        while self._may_fit() and not self._best_fits():
            pass
        if fitting := self._may_fit():
            chosen = choose(fitting, self._machine)
        else:
            self._count(min(self._shortlist.values(), key=self._peak))
            counted = (each for each in self._shortlist.values() if each.plan in self._counted)
            chosen = min(counted, key=self._peak)
        over = {plan for plan, each in self._shortlist.items() if self._is_over(self._peak(each))}
        return Selected(chosen, self._counted.get(chosen.plan), [*self._shortlist.values()], over)

    def _best_fits(self) -> bool:
        """Takes from the best plan the constraints that it does not need, and counts it."""
        if not (fitting := self._may_fit()):
            return False
        best = choose(fitting, self._machine)
        if best.plan not in self._counted and (pruned := self._pruned(best)) is not best:
            rows = (pruned if each is best else each for each in self._shortlist.values())
            self._shortlist = {each.plan: each for each in rows}
            return self._best_fits()
        if self._limit is None or not self._is_over(self._count(best).memory.peak):
            return True
        self._add_with_more_microbatches(best)
        return False

    def _pruned(self, candidate: Candidate) -> Candidate:
        for sketch in (candidate.sketch.arguments_only(), candidate.sketch.forward_only()):
            plan = revised(candidate.plan, values=candidate.planner.writer.write(sketch).values)
            if len(plan.values) < len(candidate.plan.values):
                seconds, footprint = self.estimate(plan)
                is_as_fast, peak = (
                    seconds <= candidate.seconds * _PRUNING_LOSS,
                    footprint.memory.peak,
                )
                if is_as_fast and peak <= candidate.peak * _PRUNING_LOSS:
                    return candidate._replace(plan=plan, seconds=seconds, peak=peak, sketch=sketch)
        return candidate

    def _may_fit(self) -> list[Candidate]:
        """Returns the plans that are known to fit, and those that are still worth a count."""
        counted = [each for each in self._shortlist.values() if each.plan in self._counted]
        misses = sum(self._is_over(self._peak(each)) for each in counted)
        slack = _ESTIMATE_SLACK if self._scorer.compiles else 1
        return [
            each
            for each in (counted if misses >= _MAX_MISSES else self._shortlist.values())
            if not self._is_over(self._peak(each) / (1 if each.plan in self._counted else slack))
        ]

    def _count(self, candidate: Candidate) -> Footprint:
        if (plan := candidate.plan) not in self._counted:
            compiles = self._scorer.compiles
            footprint = self._scorer.count(plan) if compiles else self.estimate(plan).footprint
            self._counted[plan], peak = footprint, footprint.memory.peak
            self._progress(
                f"{'Compile' if compiles else 'Estimate'} {len(self._counted)}: a peak of "
                f"{describe_bytes(peak)}, {'over' if self._is_over(peak) else 'within'} the limit."
            )
        return self._counted[plan]

    def _peak(self, candidate: Candidate) -> int:
        footprint = self._counted.get(candidate.plan)
        return candidate.peak if footprint is None else footprint.memory.peak

    def _is_over(self, peak: float) -> bool:
        return self._limit is not None and peak > self._limit


def _argument_bytes(planner: MeshPlanner, sketch: Sketch) -> int:
    arguments = planner.problem.graph.arguments
    return sum(each.local_bytes(sketch.signature.get(each)) for each in arguments)
