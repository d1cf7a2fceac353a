"""The protocol of a rewrite, and the list of all rewrites.

Rules say how a step's tensors are laid out. A *rewrite* changes the step itself, and keeps its
signature and its results. Each owns one table of the plan, and is a frozen dataclass whose fields
are that table's keys:

    [microbatches]              Microbatches(count=8, args="tokens")
    count = 8
    args = "tokens"

That class and its line in `REWRITES` are all that the rest of the package knows of it:

| Who | What it does with any rewrite |
|---|---|
| `Plan` | Takes it as a keyword, has it as an attribute, and reads and writes its table |
| `shard` | Matches the rules to the source, calls `apply`, and records the table in the module |
| `extract_plan` | Reads that record back |
| The planner | Ranks each strategy with each of the `options`, by their `estimate` |
| `jax.grad` | Rewrites the VJP as `for_vjp` says |
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, Self

from tenzr_mlir.plan.tables import to_table
from tenzr_mlir.support.errors import quote

if TYPE_CHECKING:
    from tenzr_mlir.cost.breakdown import Breakdown, Prices, Stages
    from tenzr_mlir.graph.prepare import PreparedModule
    from tenzr_mlir.ir.bindings import ir
    from tenzr_mlir.ir.op_index import OpIndex
    from tenzr_mlir.model.tensors import Signature
    from tenzr_mlir.plan.plan import Plan
    from tenzr_mlir.plan.resolution import Resolution
    from tenzr_mlir.structure.structure import Structure

REWRITES = {
    "remat": "tenzr_mlir.passes.remat.rewrite:Remat",
    "microbatches": "tenzr_mlir.passes.microbatching.rewrite:Microbatches",
    "head": "tenzr_mlir.passes.head.rewrite:Head",
    "pipeline": "tenzr_mlir.passes.pipeline.rewrite:Pipeline",
}
"""Each table's name and its class, in the order in which `shard` applies them.

The classes are passes' code, a layer above this one. So they are named as entry points are, and
a plan that has only rules loads none of them.
"""


class AnalysedStep(Protocol):
    """The step as it was written, which the planner reads once for all strategies and rewrites."""

    prepared: PreparedModule
    signature: Signature
    structure: Structure


class Baseline(NamedTuple):
    """A way to shard the step, from which a rewrite estimates its own effect."""

    step: AnalysedStep
    cost: Breakdown
    """With the rewrites that come earlier in `REWRITES`."""
    prices: Prices
    batch_shards: int
    """Into how many pieces the plan's shardings cut the batch."""
    stages: Stages | None = None


@dataclass(frozen=True)
class Rewrite(ABC):
    """A table of the plan, and the change that it makes to a step.

    A subclass checks its fields in `__post_init__`, and defines the three abstract methods. Its
    fields are integers, strings, booleans, and tuples or dicts of those.
    """

    marker: ClassVar[str | None] = None
    """The attribute on the ops that `apply` adds. The planner writes no rule for those."""

    @classmethod
    @abstractmethod
    def options(cls, step: AnalysedStep, **given: Any) -> Sequence[Self]:
        """Lists the tables that the step allows, the mildest first.

        Every option has the `given` keys, which the user chose. If there is none, a TenzrError says
        why.
        """

    @classmethod
    def tailored(cls, baseline: Baseline) -> Iterable[tuple[Rewrite, Breakdown]]:
        """Lists more tables with their costs, if which are worth trying depends on the strategy."""
        return ()

    @abstractmethod
    def estimate(self, baseline: Baseline) -> Breakdown | None:
        """Gives the cost with this table by a formula, without rewriting anything.

        Returns None if the table does not suit the baseline. The planner ranks the others by this,
        and scores the best in full. It asks thousands of times, so cache any analysis by the step.
        """

    @abstractmethod
    def apply(self, module: ir.Operation, signature: Signature) -> Sequence[str] | None:
        """Rewrites the module in place. It has the plan's shardings, but no guards yet.

        Returns any warnings. A TenzrError may leave it half rewritten.
        """

    @property
    def is_identity(self) -> bool:
        """Whether `apply` changes nothing. Such a table leaves no record in the module."""
        return False

    def warnings(self, signature: Signature, resolution: Resolution | None) -> Iterable[str]:
        """Says what is allowed but may not be meant. A pass that runs alone has no resolution."""
        return ()

    def for_vjp(self, signature: Signature) -> Iterable[Self]:
        """Lists the tables to try on the step's VJP, which has this signature, the best first.

        If none applies, the VJP is not rewritten, and the user is warned.
        """
        return ()

    def title(self) -> str:
        """Names the table in the planner's comparison of plans."""
        return ", ".join(f"{key} = {quote(value)}" for key, value in to_table(self).items())

    def comment(self, given: Collection[str]) -> str:
        """Gives a sentence for the comment of a found plan, of whose keys the user chose these."""
        return f"It is rewritten with {self.title()}."


class ReversibleRewrite(Rewrite):
    """A rewrite that can be taken out again, so that its output can take another plan."""

    @abstractmethod
    def undo(self, op_index: OpIndex) -> None:
        """Gives the module back the step that rules were matched against."""

    @abstractmethod
    def undo_warnings(self, plan: Plan) -> Iterable[str]:
        """Says what the user of a later plan should know, now that this table has been undone."""


def rewrite_class(name: str) -> type[Rewrite]:
    kind: type[Rewrite] = resolve_name(REWRITES[name])
    return kind
