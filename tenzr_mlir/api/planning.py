"""The search for a plan on one machine, from what was read of the model to its outcome."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from tenzr_mlir.api.artifact import Artifact
from tenzr_mlir.api.plan_scorer import PlanScorer
from tenzr_mlir.api.shard import apply_to_copy
from tenzr_mlir.cost.compiler_model import CompilerModel
from tenzr_mlir.factors.axes import from_spec, num_shards
from tenzr_mlir.model.tensors import HOST, Slot
from tenzr_mlir.passes.read_structure import StepGraph
from tenzr_mlir.plan.labels import SEARCHED
from tenzr_mlir.plan.match.signature_rules import Placer
from tenzr_mlir.plan.plan import Plan, revised, without_rewrites
from tenzr_mlir.plan.synthesize import Wanted
from tenzr_mlir.plan.synthesize.path_rules import path_rules
from tenzr_mlir.planner.named import NamedStrategies
from tenzr_mlir.planner.offloading import offloading_stages
from tenzr_mlir.planner.options import Deferred, Option, RewriteOptions
from tenzr_mlir.planner.scoreboard import REVIEWABLE_LINES, Candidate, Scoreboard, lines_of
from tenzr_mlir.planner.search import Search
from tenzr_mlir.planner.strategy import PinnedDegrees
from tenzr_mlir.sharding import Mesh, PartitionSpec
from tenzr_mlir.support.errors import located, some

# An estimate takes about as long as the step has ops, so the budgets shrink with them. A scanned
# transformer has 1,000 to 3,000 ops, and 32 unrolled layers have 16,000.
_OPS_TO_ESTIMATE, _LEAST_ESTIMATES, _MOST_ESTIMATES = 12_000, 2, 8
# With no constraints, the quick cost cannot foresee what propagation will do.
_MORE_FOR_ARGUMENTS_ONLY = 3
_MOST_FINALISTS = 3
# The winner is nearly always among the first to be estimated. So all the searches of a sweep share
# the budget of this many.
_BUDGETS_IN_SWEEP = 2


@dataclass(frozen=True)
class Planning:
    """All that does not depend on the devices.

    Attributes:
        start: The plan that has all that is settled, such as pinned rules.
        step: The model as the start's rules see it.
        batch: The arguments that the user has named as the batch.
        wants_solver: Whether the user has asked for it.
        is_mesh_free: Whether no rule, shard_map or bandwidth is tied to the start's axes.
        searches: How many the caller makes in all, as a sweep makes one for each row.
        solved: The solver's plans so far, which all stages of offloading share.
    """

    artifact: Artifact
    start: Plan
    step: StepGraph
    named: NamedStrategies
    rewrites: RewriteOptions
    scorer: PlanScorer
    compiler: CompilerModel
    limit: int | None
    batch: list[Slot]
    arguments_only: bool
    wants_solver: bool
    is_mesh_free: bool
    searches: int = 1
    solved: dict[Mesh | int, list[Plan]] = field(default_factory=dict)

    @property
    def is_small(self) -> bool:
        """Whether an estimate is so quick that the plan's arguments alone are worth one too."""
        return self.searches == 1 and len(self.step.graph.ops) * 3 <= _OPS_TO_ESTIMATE

    @property
    def on_host(self) -> set[int]:
        """The numbers of the arguments that every plan offloads."""
        return {number for number, kind in self.scorer.memory_kinds[0].items() if kind == HOST}

    @property
    def host_state(self) -> str:
        """Names the arguments that are offloaded, such as "{m,v}/**"."""
        wanted = dict.fromkeys(self.on_host, Wanted((PartitionSpec(),)))
        return some(path_rules(self.scorer.signature.arguments, wanted))

    @property
    def argument_bytes(self) -> int:
        """What all the devices together must hold of the arguments."""
        slots, on_host = self.step.structure.slots, self.on_host
        stored = (value for value in self.step.graph.arguments if not value.is_on_host)
        return sum(value.nbytes for value in stored if slots[value].number not in on_host)

    @property
    def least_devices(self) -> float:
        """How many it takes to hold just the arguments within the limit."""
        return 0 if self.limit is None else self.argument_bytes / (self.limit or 1)

    def describe(self, name: str) -> str:
        """Adds to a plan's name what it keeps in host memory."""
        return f"{name}, {self.host_state} in host memory" if self.on_host else name

    def with_offloading(self) -> list["Planning"]:
        """Returns the same with more and more of the optimizer's state in host memory."""
        stages = offloading_stages(self.step.structure, self.scorer.memory_kinds)
        return [replace(self, scorer=replace(self.scorer, memory_kinds=kinds)) for kinds in stages]

    def search(
        self, devices: Mesh | int, pins: PinnedDegrees, say: Callable[[str], None]
    ) -> Search:
        ops_to_estimate = _OPS_TO_ESTIMATE * min(self.searches, _BUDGETS_IN_SWEEP) // self.searches
        budget = ops_to_estimate // (len(self.step.graph.ops) or 1)
        budget = min(max(budget, _LEAST_ESTIMATES), _MOST_ESTIMATES)
        board = Scoreboard(self.scorer, self.limit, min(budget, _MOST_FINALISTS), say)
        with located("--strategy" if pins else None):
            options: list[Option | Deferred] = list(self.named.options(devices, pins))
        if on_host := self.on_host:
            options = [self.named.offloaded(option, on_host) for option in options]
        if self.wants_solver or not (pins or self.named.suffice(devices)):
            searched = list(self._searched(devices, board, say))
            options, budget = [*options, *searched], budget + len(searched)
        budget *= _MORE_FOR_ARGUMENTS_ONLY if self.arguments_only else 1
        say("Scoring the best strategies.")
        return Search(options, self.rewrites, board, budget)

    def best_if_scanned(self, devices: Mesh | int) -> Option | None:
        """Returns the best pipeline by the quick cost, which unrolled layers cannot have."""
        options = self.named.pipelines_if_scanned(devices)
        board = Scoreboard(self.scorer, self.limit, 0, lambda _: None)
        return Search(options, self.rewrites, board, budget=0).most_promising()

    def _searched(
        self, devices: Mesh | int, board: Scoreboard, say: Callable[[str], None]
    ) -> Iterator[Option]:
        if devices not in self.solved:
            self.solved[devices] = self._solve(devices, board, say)
        for plan in self.solved[devices]:
            # Where a named strategy applies, only a user who asks for it gets a long plan.
            is_long = lines_of(plan) > REVIEWABLE_LINES
            if is_long and self.named.has_layers and not self.wants_solver:
                continue
            seconds, footprint, *_ = board.estimate(without_rewrites(plan))
            cost, prices = self.named.like_data_parallel(plan.mesh, seconds, footprint.memory)
            shards = self._batch_shards(plan)
            yield Option(SEARCHED, cost, prices, shards, partial(revised, plan), family=plan)

    def _solve(
        self, devices: Mesh | int, board: Scoreboard, say: Callable[[str], None]
    ) -> list[Plan]:
        from tenzr_mlir.planner.solver.find_plans import find_plans, solver_meshes  # it loads HiGHS
        from tenzr_mlir.planner.solver.mesh_planner import MeshPlanner

        hardware, specialization = self.scorer.hardware, self.scorer.specialization
        planners = []
        for mesh in solver_meshes(devices, hardware) if isinstance(devices, int) else [devices]:
            start = revised(self.start, mesh=mesh)
            module, _ = apply_to_copy(self.artifact, without_rewrites(start), keeps_experts=True)
            with located(self.artifact.name):
                planner = MeshPlanner(
                    module, specialization, start, hardware, self.compiler, self.batch
                )
            planners.append(planner)
        return find_plans(planners, self.limit, board, say, self.arguments_only)

    def _batch_shards(self, plan: Plan) -> int:
        """Returns into how many pieces the plan cuts the batch of the step's main input."""
        structure = self.step.structure
        if structure.batch is None:
            return 1
        argument, position = next(iter(structure.batch.positions.items()))
        placed, _ = Placer(self.step.signature, plan).settle()
        spec = placed[structure.slots[argument].number].spec
        sharding = from_spec(plan.mesh, spec) if spec else ()
        return num_shards(sharding[position]) if position < len(sharding) else 1


class Problem(NamedTuple):
    """What to search on one machine. Each of the `stages` has more in host memory than the last."""

    stages: list[Planning]
    devices: Mesh | int
    degrees: PinnedDegrees

    def solve(self, say: Callable[[str], None]) -> "Outcome":
        """Searches one stage after another, until a plan fits."""
        first, last = self.stages[0], self.stages[-1]
        missed = []
        for planning in self.stages:
            if planning.least_devices > planning.start.mesh.size and planning is not last:
                continue
            if planning is not first:
                say(f"Nothing fits so far. Trying {planning.host_state} in host memory.")
            search = planning.search(self.devices, self.degrees, say)
            is_partial = planning is not first and planning is not last
            if (not is_partial or search.most_promising()) and (chosen := search.best()):
                return Outcome(self, planning, search, chosen)
            missed += [] if is_partial else [(planning, search)]
        # Offloading has buffers of its own, so it does not always give the least memory.
        smallest = [Outcome(self, stage, search, search.smallest()) for stage, search in missed]
        return min(smallest, key=lambda outcome: outcome.search.board.peak(outcome.chosen))


class Outcome(NamedTuple):
    """The best plan, and the search that found it. If none fits, it is the one of least memory."""

    problem: Problem
    planning: Planning
    search: Search
    chosen: Candidate

    @property
    def fits(self) -> bool:
        return self.search.board.may_fit(self.chosen)
