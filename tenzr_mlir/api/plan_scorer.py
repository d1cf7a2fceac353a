"""How `autoshard` estimates or compiles a plan."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from tenzr_mlir.analysis.builder import EstimatedModule, build_explanation, estimate_module
from tenzr_mlir.analysis.pipeline_account import useful_share
from tenzr_mlir.analysis.schema import Explanation
from tenzr_mlir.api.artifact import Artifact
from tenzr_mlir.api.shard import apply_to_copy
from tenzr_mlir.cost.hardware import Hardware, platform_of
from tenzr_mlir.cost.machine import Machine
from tenzr_mlir.cost.time import Activity, Spent, replay, step_time
from tenzr_mlir.graph.graph import ASSUMED_TRIP_COUNT
from tenzr_mlir.graph.prepare import PreparedModule
from tenzr_mlir.graph.specialize import Specialization
from tenzr_mlir.model.tensors import Signature
from tenzr_mlir.passes.offload.records import MemoryKinds
from tenzr_mlir.passes.prepare import prepare_module
from tenzr_mlir.plan.match.activations import Anchor
from tenzr_mlir.plan.plan import Plan
from tenzr_mlir.plan.synthesize.memory_kinds import with_memory_kinds
from tenzr_mlir.planner.scoreboard import Footprint, Score, Verdict
from tenzr_mlir.support.errors import located
from tenzr_mlir.support.gc_pause import collector_paused
from tenzr_mlir.xla.backend import Backend, CompiledModule
from tenzr_mlir.xla.gpu import INSTALL_COMMAND, has_cuda_plugin
from tenzr_mlir.xla.platforms import compile_best_branch, compiler_model


@dataclass(frozen=True)
class PlanScorer:
    artifact: Artifact
    specialization: Specialization
    hardware: Hardware
    backend: Backend | None
    """The compiler that verifies a plan's peak. Without one, the estimate has the last word."""
    signature: Signature
    memory_kinds: MemoryKinds
    """What every plan puts in host memory. The search's own plans have only shardings."""
    anchors: Sequence[Anchor] | None = None
    """Those of [activations], which are the same for every plan."""

    @property
    def compiles(self) -> bool:
        return self.backend is not None

    @property
    def replays(self) -> bool:
        return self.backend is not None and self.backend.platform == "cuda"

    @property
    def method(self) -> str:
        """Names the source of the peak that is held to the limit, for messages."""
        if self.backend is not None:
            return f"XLA's {self.backend.name.upper()} compiler"
        if platform_of(self.hardware) == "cuda" and not has_cuda_plugin():
            return f"the estimate ({INSTALL_COMMAND} adds XLA's GPU compiler)"
        return "the estimate"

    def compile(self, plan: Plan, estimated: Score) -> Verdict:
        """Returns the time and memory that `explain --compiled` would report for the plan."""
        backend = self.backend
        assert backend is not None

        def compile_branch(branch: int) -> CompiledModule:
            prepared = self._prepare(plan, self.specialization._replace(platform_index=branch))
            with located(self.artifact.name):
                compiled = backend.compile(prepared)
                if compiled.host is None and estimated.footprint.host.peak:
                    model = compiler_model(self.hardware, backend, prepared.compiler_options)
                    return compiled.apart_from(estimate_module(prepared, model).footprint.host)
                return compiled

        platform = platform_of(self.hardware)
        compiled = compile_best_branch(compile_branch, self.artifact.platforms, platform, backend)
        if not compiled.schedule:
            return Verdict(estimated.seconds, compiled, estimated.by_activity)
        spent = replay(compiled.schedule, Machine(self.hardware, plan.mesh))
        return Verdict(sum(spent.values()) + estimated.host_seconds, compiled, _by_activity(spent))

    @collector_paused()  # its graph then dies young, and sets off no collection of the whole heap
    def estimate(self, plan: Plan) -> Score:
        """Returns what `explain` would estimate for the plan."""
        prepared = self._prepare(plan, self.specialization)
        model = compiler_model(self.hardware, None, prepared.compiler_options)
        estimated = estimate_module(prepared, model, ASSUMED_TRIP_COUNT)
        time = step_time(Machine(self.hardware, plan.mesh), estimated.costs)
        in_loops = any(counted.op and counted.op.loop for counted in estimated.costs.collectives)
        # O1 gains nothing in a pipeline, and takes twice as long to compile it.
        in_loops = in_loops and plan.pipeline is None
        # A score is kept, and must not keep the graph alive.
        footprint = estimated.footprint._replace(by_value=Counter(), by_owner=Counter())
        flops = round(estimated.costs.flops * useful_share(estimated.costs))
        copying = time.host_transfers or 0
        return Score(time.total, footprint, in_loops, copying, _by_activity(time.spent), flops)

    def explain(
        self, plan: Plan, footprint: Footprint, limit: int
    ) -> tuple[Explanation, EstimatedModule]:
        """Returns the report of a plan whose memory is known, and the estimate behind it."""
        prepared = self._prepare(plan, self.specialization)
        model = compiler_model(self.hardware, self.backend, prepared.compiler_options)
        estimated = estimate_module(prepared, model)
        compiled = footprint if isinstance(footprint, CompiledModule) else None
        machine = Machine(self.hardware, prepared.mesh)
        return build_explanation(estimated, "", None, machine, limit, compiled), estimated

    def completed(self, plan: Plan) -> Plan:
        """Returns the plan that is scored in this one's place."""
        return with_memory_kinds(plan, self.signature, self.memory_kinds)

    def _prepare(self, plan: Plan, specialization: Specialization) -> PreparedModule:
        sharded, _ = apply_to_copy(self.artifact, self.completed(plan), self.anchors)
        with located(self.artifact.name):
            return prepare_module(sharded, specialization)


def _by_activity(spent: Spent) -> dict[Activity, float]:
    totals = dict.fromkeys(Activity, 0.0)
    for (_, activity), seconds in spent.items():
        totals[activity] += seconds
    return totals
