"""Keeping ops away from the shardings that XLA's partitioner gets wrong.

A guard is a constraint on each side of such an op. It closes the dangerous dimensions with no axes,
and leaves the others open. Here the first dimension has interior padding:

    %1 = sdy.sharding_constraint %0 <@mesh, [{}, {?}]> {tenzr.guard = "interior_pad"}
    %2 = stablehlo.pad %1, %zero, low = [0, 0], high = [1, 0], interior = [1, 0]
    %3 = sdy.sharding_constraint %2 <@mesh, [{}, {?}]> {tenzr.guard = "interior_pad"}

Guards are the op's only neighbours, so no sharding can propagate into those dimensions, and any
other constraint becomes a reshard before or after them. Other faults need no gather, but a clamp, a
barrier or a change of type, whose ops carry the same marker. `xla_faults.py` lists them all.
"""

from dataclasses import dataclass
from typing import NamedTuple

from tenzr_mlir.graph.ops.windows import kind_of
from tenzr_mlir.ir.bindings import ir
from tenzr_mlir.ir.calls import checked_entries
from tenzr_mlir.ir.op_index import OpIndex
from tenzr_mlir.ir.op_kinds import BRANCHES, CUSTOM_CALL, DYNAMIC_SLICE, REDUCE, UPDATE_SLICE
from tenzr_mlir.model.call_graph import CallTree, Frame, Site
from tenzr_mlir.model.guards import remove_guards
from tenzr_mlir.model.microbatch_records import LOOP_OP
from tenzr_mlir.model.model import Model
from tenzr_mlir.model.shardings import manual_axes_at
from tenzr_mlir.passes.align_branches import align_branches
from tenzr_mlir.passes.base import Pass
from tenzr_mlir.passes.guards.guard_builder import GuardBuilder
from tenzr_mlir.passes.guards.measures import Measure, Suspect
from tenzr_mlir.passes.guards.xla_faults import FAULTS, Fault
from tenzr_mlir.passes.one_rule import find_mesh
from tenzr_mlir.passes.options import TEXT, option
from tenzr_mlir.sharding import Mesh
from tenzr_mlir.sharding.mesh import axis_sizes
from tenzr_mlir.sharding.named import DeclaredMesh


@dataclass(frozen=True)
class GuardXlaFaults(Pass):
    """Guard the ops that XLA's partitioner gets wrong when some dimensions are split.

    Needs: a declared mesh.

    Leaves: a guard around each such op, in place of earlier guards. Its ops are marked
    `tenzr.guard`. If they keep a result unsplit, the op's own sharding becomes a constraint after
    them.
    """

    name = "tenzr-guard-xla-faults"

    mesh: str | None = option(TEXT, "The mesh's symbol, if there are several.", None)

    def _rewrite(self, module: ir.Operation) -> None:
        mesh = find_mesh(module, self.mesh)
        remove_guards(OpIndex(module))
        guard_xla_faults(entry_models(module), mesh)


def entry_models(module: ir.Operation) -> list[Model]:
    """Returns a model from @main, or else one from each public function."""
    return [Model(module, entry=entry) for entry in checked_entries(module)]


class NeededGuard(NamedTuple):
    op: ir.Operation
    faults: set[str]
    measures: set[Measure]


def guard_xla_faults(models: list[Model], mesh: DeclaredMesh) -> None:
    """Guards a module that has no guards yet, given a model for each entry function."""
    place_guards(find_guards(models, mesh), models[0].call_tree, mesh)


def find_guards(models: list[Model], mesh: DeclaredMesh) -> list[NeededGuard]:
    """Returns each op that meets a fault's condition, once."""
    needed: dict[ir.Operation, NeededGuard] = {}
    for model in models:
        _Search(model, mesh.mesh, needed).visit(model.call_tree.root)
    # An op's hash depends on its operands, which a guard changes. So nothing is looked up later.
    return list(needed.values())


def place_guards(guards: list[NeededGuard], tree: CallTree, mesh: DeclaredMesh) -> None:
    """Builds the guards. Constraints may have come and gone since they were found."""
    for op, faults, measures in guards:
        GuardBuilder(op, faults, mesh).build(measures)
    if guards and not tree.every_kind.isdisjoint(BRANCHES):
        align_branches(tree.module, mesh)


class _Search:
    """Adds guards to `needed`. An op gets the measures that it needs on any of its call paths."""

    def __init__(self, model: Model, mesh: Mesh, needed: dict[ir.Operation, NeededGuard]) -> None:
        self._model, self._mesh, self._needed = model, mesh, needed
        self._faults: dict[str, list[Fault]] = {}
        for fault in FAULTS:
            if fault.applies_to(mesh) and fault.can_arise_in(model.call_tree):
                for kind in fault.ops:
                    self._faults.setdefault(kind, []).append(fault)
        # A function is met again at each of its call sites. The ops that prove harmless are
        # dropped from here, and so are the calls that lead to no others.
        self._pending = model.call_tree.toward({*self._faults, CUSTOM_CALL})
        self._devices = mesh.size

    def visit(self, frame: Frame) -> bool:
        """Checks the frame's ops, and returns whether any must be checked at other call sites."""
        function = frame.function
        nodes = map(function.node, self._pending[function])
        self._pending[function] = [node.index for node in nodes if self._check(Site(frame, node))]
        return bool(self._pending[function])

    def _check(self, site: Site) -> bool:
        frame, node = site
        if node.callee is not None:
            is_pending = bool(self._pending[frame.function_named(node.callee)])
            return is_pending and self.visit(frame.enter(node))
        suspect = Suspect(site, self._devices)
        stays_pending = node.kind in (DYNAMIC_SLICE, UPDATE_SLICE)  # their indices vary by call
        for fault in self._faults.get(kind_of(node.op), ()):
            if measures := set(fault.check(suspect)):
                stays_pending = True
                if self._is_partitioned(site):
                    guard = self._needed.setdefault(node.op, NeededGuard(node.op, set(), set()))
                    guard.faults.add(fault.name)
                    guard.measures.update(measures)
        return stays_pending

    def _is_partitioned(self, site: Site) -> bool:
        """XLA partitions neither a symbolic size, nor an op for which all axes are manual."""
        axes = {axis for axis, size in axis_sizes(self._mesh).items() if size > 1}
        # The model lists no op that a rewrite has added, but the replicas' totals meet in one.
        joins_totals = site.node.kind == REDUCE and LOOP_OP in site.node.op.attributes
        has_results = joins_totals or any(self._model.results(site))
        return bool(axes.difference(manual_axes_at(site))) and has_results
