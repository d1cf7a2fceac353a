"""The [pipeline] table of a plan, and the pass that applies one."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

from tenzr_mlir.cost.breakdown import Breakdown
from tenzr_mlir.ir.bindings import ir
from tenzr_mlir.ir.calls import check_calls
from tenzr_mlir.ir.serialization import verify
from tenzr_mlir.model.microbatch_records import LOOP_OP
from tenzr_mlir.model.signature import read_signature
from tenzr_mlir.model.tensors import Signature
from tenzr_mlir.passes.base import Pass
from tenzr_mlir.passes.microbatching.rewrite import Microbatches
from tenzr_mlir.passes.options import NUMBER, PATTERN, TEXT, option
from tenzr_mlir.passes.pipeline.cost import cost_in_stages, staged_step, useful_interleaves
from tenzr_mlir.passes.pipeline.stages import run_in_stages
from tenzr_mlir.passes.rewrites import apply_rewrites, recorded_rewrites
from tenzr_mlir.plan.rewrites import AnalysedStep, Baseline, Rewrite
from tenzr_mlir.sharding.coercion import is_integer, is_text
from tenzr_mlir.support.errors import TenzrError, quote

_NAME = "pipeline"


@dataclass(frozen=True)
class Pipeline(Rewrite):
    """Says to run the scanned layers in stages along a mesh axis, as interleaved 1F1B.

    Each stage has `interleave` chunks of layers. More of them make a smaller bubble, and more
    traffic. The plan needs Microbatches too. Bad values raise a TenzrError.
    """

    axis: str = field(metadata={"wanted": 'the mesh axis of the stages, such as axis = "stage"'})
    interleave: int = 1

    marker = LOOP_OP

    def __post_init__(self) -> None:
        if not is_text(self.axis):
            raise TenzrError(f'axis names one mesh axis, such as "stage"; not {quote(self.axis)}.')
        if not is_integer(self.interleave) or not 1 <= self.interleave < 2**31:
            given = quote(self.interleave)
            raise TenzrError(f"interleave is a positive integer, such as 2; not {given}.")
        object.__setattr__(self, "interleave", int(self.interleave))

    @classmethod
    def options(cls, step: AnalysedStep, **given: Any) -> list[Self]:
        """The axis is a strategy's, so the planner asks `tailored`."""
        return []

    @classmethod
    def tailored(cls, baseline: Baseline) -> Iterator[tuple[Rewrite, Breakdown]]:
        if (stages := baseline.stages) is None:
            return
        useful = useful_interleaves(staged_step(baseline.step).layers, stages.size)
        for interleave in [stages.interleave] if stages.interleave else useful:
            if cost := (table := cls(stages.axis, interleave)).estimate(baseline):
                yield table, cost

    def estimate(self, baseline: Baseline) -> Breakdown | None:
        if baseline.stages is None or baseline.stages.axis != self.axis or baseline.cost.passes < 2:
            return None
        return cost_in_stages(baseline, self.interleave)

    def apply(self, module: ir.Operation, signature: Signature) -> list[str]:
        if "microbatches" not in recorded_rewrites(module):
            raise TenzrError(
                "It needs [microbatches] with a count of 2 or more, since stages work side by side "
                "only on different microbatches. A multiple of the number of stages is best."
            )
        warnings = run_in_stages(module, self.axis, self.interleave)
        verify(module, "The step is not valid in stages")
        return warnings

    def for_vjp(self, signature: Signature) -> Iterator[Self]:
        yield self

    def title(self) -> str:
        return f"interleave {self.interleave}" if self.interleave > 1 else "1F1B"

    def comment(self, given: Collection[str]) -> str:
        chunks = f", with {self.interleave} chunks of layers on each" * (self.interleave > 1)
        return f"Its layers run in stages along {quote(self.axis)}{chunks}."


@dataclass(frozen=True)
class RunInStages(Pass):
    """Run a step's scanned layers as a pipeline: interleaved 1F1B, in lockstep.

    It makes the microbatches too, as tenzr-microbatch would. A step whose layers are not scanned
    is refused.

    Needs: a declared mesh, one entry function, static shapes, and no microbatches yet. Guards and
    wrappers of kernels come after it.

    Leaves: the same signature, with calls inlined, and an `sdy.manual_computation` over the stage
    axis and the axes that split the batch. It is marked `tenzr.schedule`.
    """

    name = "tenzr-pipeline"

    axis: str = option(TEXT, "The mesh axis of the stages.")
    count: int = option(NUMBER, "How many microbatches.")
    args: str = option(PATTERN, "The arguments whose first dimension is the batch.")
    interleave: int = option(NUMBER, "How many chunks of layers each stage has.", 1)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._tables()

    def _tables(self) -> dict[str, Rewrite]:
        pipeline = Pipeline(self.axis, self.interleave)
        return {"microbatches": Microbatches(self.count, self.args), _NAME: pipeline}

    def _rewrite(self, module: ir.Operation) -> list[str]:
        check_calls(module)
        tables, earlier = self._tables(), recorded_rewrites(module)
        if tables.items() <= earlier.items():
            return []
        if not earlier.keys().isdisjoint(tables):
            raise TenzrError(
                "The module already runs in microbatches. Start from the source that it was made "
                "from."
            )
        return apply_rewrites(module, tables, read_signature(module))
