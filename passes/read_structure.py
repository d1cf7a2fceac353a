"""Finding the structure of a module, for callers that have no op graph of it."""

from collections.abc import Sequence
from functools import cached_property

from tenzr_mlir.graph.importer import import_graph
from tenzr_mlir.graph.prepare import PreparedModule, inline_module
from tenzr_mlir.graph.specialize import Specialization
from tenzr_mlir.ir.bindings import ir
from tenzr_mlir.ir.op_index import OpIndex
from tenzr_mlir.ir.serialization import clone_module
from tenzr_mlir.kernels.lookup import attach_rules
from tenzr_mlir.model.tensors import Signature, Slot
from tenzr_mlir.passes.experts.detection import may_have_experts
from tenzr_mlir.passes.experts.rewrite import unsort_experts
from tenzr_mlir.passes.kernels.wrapper import unwrap_kernels
from tenzr_mlir.passes.prepare import prepare_module
from tenzr_mlir.plan.patterns import pattern
from tenzr_mlir.structure.boundaries import Boundary, find_boundaries
from tenzr_mlir.structure.kinds import Kinds
from tenzr_mlir.structure.structure import Structure
from tenzr_mlir.structure.summary import StepStructure, summarize
from tenzr_mlir.support.errors import TenzrError, quote, suggest


class StepGraph:
    """The op graph of a module's inlined copy, before propagation, and its structure.

    The source is changed as `prepare_module` changes it. `batch` has the arguments that the user
    has named as the batch. With a `signature`, the structure uses that one's paths and symbols.
    """

    def __init__(
        self,
        source: ir.Module,
        specialization: Specialization,
        batch: Sequence[Slot] = (),
        signature: Signature | None = None,
    ) -> None:
        # The graph's ops and their sites live only as long as these two modules do.
        self.prepared = prepared = prepare_module(source, specialization)
        self._inlined = inline_module(_without_sorts_by_expert(prepared))
        attach_rules(self._inlined.operation)
        self.graph = import_graph(self._inlined.operation, prepared.mesh, prepared.sites)
        static = map(_at_positions_of, signature or prepared.signature, prepared.signature)
        self.signature = signature or prepared.signature
        self.structure = Structure(self.graph, Signature(*static), batch)

    @cached_property
    def kinds(self) -> Kinds:
        return Kinds(self.structure)

    @cached_property
    def boundaries(self) -> list[Boundary]:
        return find_boundaries(self.structure, self.kinds)


def _without_sorts_by_expert(prepared: PreparedModule) -> PreparedModule:
    """Returns the step as the rewrites see it. A new op has the id of the one that it replaces."""
    if not may_have_experts(OpIndex(prepared.module.operation)):
        return prepared
    copy = clone_module(prepared.module.operation)
    unsort_experts(copy.operation, prepared.sites)
    return prepared._replace(module=copy)


def read_structure(
    source: ir.Module,
    signature: Signature,
    specialization: Specialization,
    batch: Sequence[Slot] = (),
) -> StepStructure:
    """Returns the `StepGraph`'s structure as plain data, or raises a TenzrError if it has none."""
    unwrap_kernels(OpIndex(source.operation))  # a wrapper shows only one device's heads
    step = StepGraph(source, specialization, batch, signature)
    return summarize(step.structure)


def named_batch(text: str | None, arguments: Sequence[Slot]) -> list[Slot]:
    """Returns the arguments that a pattern for the batch matches, or none for no pattern."""
    matched = matching_arguments(text, arguments)
    if matched and not any(slot.type.shape and slot.position is not None for slot in matched):
        raise TenzrError(f"{quote(text)} matches only scalars and unused arguments.")
    return [slot for slot in matched if slot.type.shape]


def matching_arguments(text: str | None, arguments: Sequence[Slot]) -> list[Slot]:
    """Returns the arguments that a pattern matches, and refuses a pattern that matches none."""
    if text is None:
        return []
    matched = [slot for slot in arguments if pattern(text).matches(slot.path, slot.number)]
    if not matched:
        hint = suggest(text, [slot.path for slot in arguments])
        raise TenzrError(f"{quote(text)} matches no argument. {hint}")
    return matched


def _at_positions_of(slots: list[Slot], static: list[Slot]) -> list[Slot]:
    """Positions shift when an export for several platforms loses its first argument."""
    positions = (slot.position for slot in static if slot.position is not None)
    return [
        slot if slot.position is None else slot._replace(position=next(positions)) for slot in slots
    ]
