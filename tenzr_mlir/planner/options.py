"""The ways to run a step that the search chooses from, before any is written as a plan."""

import math
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

from tenzr_mlir.cost.breakdown import Breakdown, Prices, Stages
from tenzr_mlir.plan.plan import Plan, revised
from tenzr_mlir.plan.rewrites import REWRITES, AnalysedStep, Baseline, Rewrite, rewrite_class
from tenzr_mlir.planner.placement import Placement
from tenzr_mlir.support.errors import TenzrError, located
from tenzr_mlir.support.grouping import grouped

TIE = 1.01
"""Step times within this factor are a tie, which the simpler plan wins."""
_PIPELINE = "pipeline"  # the last rewrite, without which a strategy's stages would be idle
_LEAST_SAVING = 1.02  # of the temporaries, for a slower form to be worth keeping


@dataclass(frozen=True, eq=False)
class Option:
    """A way to shard the step, perhaps with rewrites, and its quick cost."""

    name: str
    cost: Breakdown
    prices: Prices
    batch_shards: int
    write: Callable[[], Plan]
    """Returns its plan, without the `rewrites`."""
    placement: Placement | None = None
    """None for the solver's answers."""
    family: Hashable = None
    """Options of one family differ in little, so the quick cost errs alike on them."""
    rewrites: Mapping[str, Rewrite] = field(default_factory=dict)
    """Those that the planner added."""
    stages: Stages | None = None
    """With these, its cost is that of a single stage until a rewrite has used them."""

    @cached_property
    def plan(self) -> Plan:
        return revised(self.write(), **self.rewrites)

    @property
    def least_seconds(self) -> float:
        """The time on the batch, if no stage were ever idle."""
        return self.cost.on_batch / (self.stages.size if self.stages else 1)

    def baseline(self, step: AnalysedStep, cost: Breakdown) -> Baseline:
        return Baseline(step, cost, self.prices, self.batch_shards, self.stages)

    @property
    def ideas(self) -> int:
        return self.placement.strategy.ideas if self.placement else 0

    def is_related(self, other: "Option") -> bool:
        """Whether they are of one family, or one strategy in other degrees."""
        return self.family == other.family or bool(self.placement and self.name == other.name)

    @property
    def complexity(self) -> "Complexity":
        if (placement := self.placement) is None:
            return Complexity(self.plan.mesh.size, len(self.rewrites), is_searched=True)
        return Complexity(
            working_devices=placement.mesh.size // placement.strategy.spare,
            rewrites=len(self.rewrites),
            ideas=self.ideas,
            shared_axes=len(placement.shared_axes),
            misnamed_axes=len(placement.misnamed_axes),
            passes=self.cost.passes,
        )


class Complexity(NamedTuple):
    """Orders options that are equally fast, by one field after another."""

    working_devices: int
    rewrites: int
    is_searched: bool = False
    ideas: int = 0
    shared_axes: int = 0
    misnamed_axes: int = 0
    passes: int = 1


class Deferred(NamedTuple):
    """Options that are not listed until the search gets to plans that are so slow."""

    least_seconds: float
    expand: Callable[[], Iterable["Option | Deferred"]]
    other_seconds: float = 0
    """What they take besides, which no rewrite can shorten."""


class _Form(NamedTuple):
    cost: Breakdown
    tables: Mapping[str, Rewrite]


class RewriteOptions:
    """The tables that the planner may add to a plan.

    Args:
        free: The rewrites to choose from, each with the keys that the user has given.
        fixed: The tables that every plan starts with. One that is also free may be replaced.
    """

    def __init__(
        self,
        step: AnalysedStep,
        free: Mapping[str, Mapping[str, Any]],
        fixed: Mapping[str, Rewrite],
    ) -> None:
        self._step, self.free, self._fixed = step, free, fixed
        self.obstacles: dict[str, str] = {}  # why each rewrite turned out not to apply to the step
        self._tables = cache(self._find_tables)

    @property
    def _usable(self) -> set[str]:
        return self.free.keys() - self.obstacles.keys()

    def with_fixed(self, option: Option) -> Option | None:
        """Returns it at its cost under the fixed tables, or None if one does not suit it."""
        if option.stages:  # it has no cost until it has microbatches
            return option
        forms = self._forms(option, free=())
        return replace(option, cost=forms[0].cost) if forms else None

    def ladder(self, option: Option) -> list[Option]:
        """Returns the option's rewritten forms, each slower and leaner than the one before."""
        forms = self._forms(option, self._usable)
        return [replace(option, cost=cost, rewrites=tables) for cost, tables in forms]

    def rule_out(self, option: Option, refusal: TenzrError) -> None:
        """Drops the one of the option's rewrites that has refused the step."""
        named = (name for name in option.rewrites if f"[{name}]: " in str(refusal))
        self.obstacles[next(named, list(option.rewrites)[-1])] = str(refusal)

    def refusal(self, unsuited: Option) -> TenzrError:
        if unsuited.stages:
            obstacle = self.obstacles.get("microbatches") or self.obstacles.get(_PIPELINE)
            return TenzrError(
                obstacle
                or f"{unsuited.name} needs two microbatches or more, and each device needs a whole "
                "number of examples in each."
            )
        baseline = unsuited.baseline(self._step, unsuited.cost)
        tables = [table for table in self._fixed.values() if table.estimate(baseline) is None]
        return TenzrError(
            f"{' and '.join(table.title() for table in tables)} cannot go with {unsuited.name}, "
            f"which splits the batch {unsuited.batch_shards} ways. Each device needs a whole "
            "number of examples."
        )

    def _forms(self, option: Option, free: Collection[str]) -> list[_Form]:
        forms = [_Form(option.cost, {})]
        for name in REWRITES:
            longer = []
            for form in forms:
                baseline = option.baseline(self._step, form.cost)
                if name in self._fixed:
                    fixed = self._fixed[name].estimate(baseline)
                    if fixed or not option.placement:  # the solver has planned around the table
                        longer.append(_Form(fixed or form.cost, form.tables))
                elif not (option.stages and name == _PIPELINE):
                    longer.append(form)
                for table, cost in self._priced(name, baseline) if name in free else ():
                    longer.append(_Form(cost, {**form.tables, name: table}))
            if option.stages and name != _PIPELINE:
                forms = list(_fronts_by_count(longer, option.stages.size))
            else:
                forms = _pareto_front(longer)
        return forms

    def _priced(self, name: str, baseline: Baseline) -> Iterator[tuple[Rewrite, Breakdown]]:
        for table in self._tables(name):
            if cost := table.estimate(baseline):
                yield table, cost
        if name not in self.obstacles:
            yield from rewrite_class(name).tailored(baseline)

    def _find_tables(self, name: str) -> Sequence[Rewrite]:
        try:
            with located(f"[{name}]"):
                tables = rewrite_class(name).options(self._step, **self.free[name])
        except TenzrError as refusal:
            self.obstacles[name] = str(refusal)
            return ()
        return [table for table in tables if not table.is_identity]


def _fronts_by_count(forms: list[_Form], stages: int) -> Iterator[_Form]:
    """More microbatches are slower on one stage, but leave a smaller bubble. Too few never pay."""
    by_count = grouped(forms, lambda form: form.cost.passes)
    for count, alike in by_count.items():
        if count >= min(stages, max(by_count)):
            yield from _pareto_front(alike)


def _pareto_front(forms: list[_Form]) -> list[_Form]:
    """Keeps each form that is leaner than all faster ones. A table must be worth a tie."""
    front, least = [], math.inf
    for form in sorted(forms, key=lambda form: form.cost.seconds * TIE ** len(form.tables)):
        if (temporaries := form.cost.temporaries) * _LEAST_SAVING < least:
            front.append(form)
            least = temporaries
    return front
