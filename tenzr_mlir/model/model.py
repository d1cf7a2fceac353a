"""A module with the names that plans use: paths for its signature, and scopes for its values."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import count
from typing import Any

from tenzr_mlir.ir.bindings import SsaValue, ir
from tenzr_mlir.ir.calls import entry_function
from tenzr_mlir.ir.locations import source_lines
from tenzr_mlir.ir.op_index import OpIndex
from tenzr_mlir.ir.op_kinds import CALL
from tenzr_mlir.ir.ops import attribute_value, dictionary_attribute
from tenzr_mlir.model.call_graph import KERNEL_WRAPPER, CallTree, Frame, Site
from tenzr_mlir.model.dataflow import Flow, readers, shape_computations
from tenzr_mlir.model.export_signature import ExportSignature
from tenzr_mlir.model.guards import FLOAT_TYPE, GUARD
from tenzr_mlir.model.microbatch_records import LOOP_OP, MICROBATCHES, REPLICAS, whole_type
from tenzr_mlir.model.scopes import Scope, Stage
from tenzr_mlir.model.signature import read_signature
from tenzr_mlir.model.tensors import Slot
from tenzr_mlir.model.types import Shape, TensorType, tensor_type

FRONTEND_ATTRIBUTES = "mhlo.frontend_attributes"
_LIBRARIES = "einops|equinox|flax|haiku|jax|keras|optax|penzai|torch|torch_xla|torchax"
_IN_LIBRARY = re.compile(rf"-packages[/\\]({_LIBRARIES})[/\\]")


@dataclass(frozen=True)
class Value:
    """A result of an op inside the module, at one call site.

    Attributes:
        scope: The named scopes around the op, joined by "/".
        op: The op's name, such as "stablehlo.dot_general".
        result: Its index among the op's results, or None if it stands for an operand.
        shape: Its sizes. One that is not static is a string.
        dtype: The element type as MLIR spells it, such as "f32".
        nbytes: Its whole size, or None if that is not static.
        phase: "forward" or "backward".
        recomputed: Whether it is a forward value that the backward pass makes again.
        source: The innermost file:line, or "" if the module does not say.
        tags: Each key=value from `set_xla_metadata`.
        occurrence: How many ops of its kind come before it in its scope and phase.
    """

    scope: str
    op: str
    result: int | None
    shape: Shape
    dtype: str
    nbytes: int | None
    phase: str
    recomputed: bool
    source: str
    tags: tuple[str, ...]
    occurrence: int


class Model:
    """A module's signature and call tree. It holds op handles, so it is stale after a rewrite."""

    def __init__(
        self,
        module: ir.Operation,
        export_signature: ExportSignature | None = None,
        entry: str | None = None,
        op_index: OpIndex | None = None,
    ) -> None:
        self.module, self._op_index = module, op_index
        self.entry = entry_function(module, entry)
        self.signature = read_signature(module, export_signature, entry)
        self._type_of = cache(tensor_type)
        microbatches = dictionary_attribute(module, MICROBATCHES).get("count")
        replicas = attribute_value(module, REPLICAS) or 1
        self._microbatches: int = getattr(microbatches, "value", 0) * replicas
        self._shape_computations: dict[Frame, set[SsaValue]] = {}
        self._has_symbols = bool(attribute_value(module, "jax.uses_shape_polymorphism")) or any(
            slot.type.nbytes is None for slot in self.signature.arguments
        )

    @cached_property
    def call_tree(self) -> CallTree:
        return CallTree(self.module, attribute_value(self.entry, "sym_name"), self._op_index)

    @cached_property
    def scopes(self) -> set[Scope]:
        return {site.stack.scope for site in self.sites()}

    def sites(self) -> Iterator[Site]:
        """Yields every op that a rule could name, once for each call path."""
        for site in self.call_tree.root.sites():
            if not site.node.kind.startswith("sdy.") and GUARD not in site.node.op.attributes:
                yield site

    def results(self, site: Site) -> Iterator[tuple[int, TensorType]]:
        """Yields the position and type of each result of the op that can take a constraint."""
        found = self._tensors(site, site.node.op.results)
        if (element := attribute_value(site.node.op, FLOAT_TYPE)) is None:
            return found
        scalar = self._type_of(ir.RankedTensorType.get([], element, loc=site.node.op.location))
        assert scalar is not None
        return ((index, scalar._replace(shape=type.shape)) for index, type in found)

    def operands(self, site: Site) -> Iterator[tuple[int, TensorType]]:
        """Yields the position and type of each operand of the op that can take a constraint."""
        return self._tensors(site, site.node.op.operands)

    def values(self) -> Iterator[Value]:
        """Yields each value once for each call path. A call's results appear in its callee."""
        for site, occurrence in _counted(self.sites()):
            if site.node.kind != CALL:
                for index, type in self.results(site):
                    yield self.describe(site, index, type, occurrence)

    def describe(self, site: Site, result: int | None, type: TensorType, occurrence: int) -> Value:
        """Returns a value of the site as plain data."""
        scope, stage = site.stack
        return Value(
            scope="/".join(scope),
            op=site.node.kind,
            result=result,
            shape=type.shape,
            dtype=type.dtype,
            nbytes=type.nbytes,
            phase=stage.phase,
            recomputed=stage is Stage.RECOMPUTED,
            source=next((f"{file}:{line}" for file, line in traceback(site)), ""),
            tags=tuple(f"{key}={value}" for key, value in tags(site).items()),
            occurrence=occurrence,
        )

    def occurrences(self, sites: list[Site]) -> dict[Site, int]:
        """Returns `Value.occurrence` for each site, visiting only the ops that can affect it."""
        kinds, scopes = {site.node.kind for site in sites}, {site.stack.scope for site in sites}
        outer = {scope[:length] for scope in scopes for length in range(len(scope) + 1)}
        toward = self.call_tree.toward(kinds)

        def ops_in(frame: Frame) -> list[int]:
            function, indices = frame.function, []
            for (scope, _), group in frame.ops_by_stack(toward[function]):
                if scope in scopes:
                    indices += group
                elif scope in outer:
                    indices += [index for index in group if function.kinds[index] == CALL]
            return sorted(indices)

        visited = self.call_tree.root.sites(ops_in)
        return dict(_counted(site for site in visited if GUARD not in site.node.op.attributes))

    def arguments_read(self, site: Site) -> list[Slot]:
        """Returns the arguments that the op reads, directly or through views."""
        return self._arguments_read.get(site, [])

    def readers(self, arguments: Iterable[Slot]) -> set[Site]:
        """Returns the ops that read one of the arguments, directly or through views."""
        root = self.call_tree.root
        positions = (slot.position for slot in arguments if slot.position is not None)
        return readers([Flow(root, root.function.body.arguments[n]) for n in positions])

    def _tensors(self, site: Site, values: Any) -> Iterator[tuple[int, TensorType]]:
        attributes = site.node.op.attributes
        if GUARD in attributes or KERNEL_WRAPPER in attributes or LOOP_OP in attributes:
            return  # it is gone by the time that rules are matched
        # A constraint on a shape computation would stop JAX from refining the shapes.
        sizes = self._shape_values(site.frame)
        for index in range(len(values)):
            value = values[index]
            type = whole_type(value, self._microbatches) if self._microbatches else value.type
            tensor = self._type_of(type)
            if tensor and not (sizes and value in sizes):
                yield index, tensor

    @cached_property
    def _arguments_read(self) -> dict[Site, list[Slot]]:
        read: dict[Site, list[Slot]] = {}
        for slot in self.signature.arguments:
            for site in self.readers([slot]):
                read.setdefault(site, []).append(slot)
        return read

    def _shape_values(self, frame: Frame) -> set[SsaValue]:
        if not self._has_symbols:
            return set()
        if frame not in self._shape_computations:
            inherited = self._shape_values(frame.caller.frame) if frame.caller else set()
            self._shape_computations[frame] = shape_computations(frame, inherited)
        return self._shape_computations[frame]


def _counted(sites: Iterable[Site]) -> Iterator[tuple[Site, int]]:
    """Yields each site with the number of earlier ones that share its scope, phase and kind."""
    counters: dict[tuple[Scope, str, str], Iterator[int]] = defaultdict(count)
    for site in sites:
        scope, stage = site.stack
        yield site, next(counters[scope, stage.phase, site.node.kind])


def traceback(site: Site) -> Iterator[tuple[str, int]]:
    """Yields the source lines that led to the op, innermost first, through its callers."""
    for caller in site.callers():
        yield from source_lines(caller.node.op.location)


def source_line(site: Site) -> str:
    """Returns the innermost file:line that is the model's own, and not in a library of layers."""
    innermost = ""
    for file, line in traceback(site):
        if not is_library_file(file):
            return f"{file}:{line}"
        innermost = innermost or f"{file}:{line}"
    return innermost


def is_library_file(file: str) -> bool:
    """Returns whether the file is part of a library of layers, and not of the model itself."""
    return bool(_IN_LIBRARY.search(file))


def tags(site: Site) -> dict[str, str]:
    """Returns the frontend attributes of the op and of the calls around it. The innermost wins."""
    found: dict[str, str] = {}
    for caller in site.callers():
        for key, value in dictionary_attribute(caller.node.op, FRONTEND_ATTRIBUTES).items():
            found.setdefault(key, str(getattr(value, "value", value)))
    return found
