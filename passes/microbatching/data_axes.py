"""Finding the mesh axes along which each device can run microbatches of its own."""

import math
from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from tenzr_mlir.graph.editing import EditableStep
from tenzr_mlir.graph.graph import Value
from tenzr_mlir.ir.bindings import ir
from tenzr_mlir.ir.op_kinds import CONSTRAINT, GATHER, MANUAL, SHARDING_GROUP
from tenzr_mlir.ir.ops import attribute
from tenzr_mlir.model.shardings import Meshes, manual_axes
from tenzr_mlir.model.signature import read_signature
from tenzr_mlir.model.tensors import Slot
from tenzr_mlir.passes.microbatching.labels import Labeling, Sliced
from tenzr_mlir.passes.one_rule import find_mesh
from tenzr_mlir.sharding import PartitionSpec
from tenzr_mlir.sharding.named import DeclaredMesh
from tenzr_mlir.sharding.spec import axes_of
from tenzr_mlir.sharding.sub_axes import Axis, axis_name
from tenzr_mlir.support.reachable import reachable

# A few small weights may be split along a data axis, and are then gathered for the whole step.
_NEGLIGIBLE_SHARE = 0.1


class Replicas(NamedTuple):
    """The data-parallel replicas, which each run microbatches of their own."""

    mesh: DeclaredMesh
    axes: list[str]

    @property
    def size(self) -> int:
        return math.prod(map(self.mesh.mesh.axis_size, self.axes))

    def without(self, axes: Collection[str]) -> "Replicas | None":
        kept = [axis for axis in self.axes if axis not in axes]
        return self._replace(axes=kept) if kept else None


def find_replicas(
    module: ir.Operation,
    step: EditableStep,
    batch: Sequence[Slot],
    count: int,
    stage_axis: str | None,
) -> Replicas | None:
    """Returns those along which the gradients should be reduced only after the loop."""
    meshes = {mesh for mesh in Meshes(module).declared.values() if mesh.size > 1}
    # A sharding group cannot span the edge of a manual computation.
    if len(meshes) != 1 or any(op.kind == SHARDING_GROUP for op in step.graph.ops):
        return None
    mesh, positions = find_mesh(module, None), {slot.position for slot in batch}
    used = [slot for slot in read_signature(module).arguments if slot.position is not None]
    # Nor can manual computations nest along one axis.
    manual = (op.node.op for op in step.graph.ops if op.kind == MANUAL)
    taken = {axis for op in manual for axis in manual_axes(op)}
    if stage_axis:
        taken.add(stage_axis)
    else:  # FSDP gathers a layer at a time, and has no room for all weights and their gradients
        taken |= _axes_of_weights(step, [slot for slot in used if slot.position not in positions])
    inputs = [slot for slot in used if slot.position in positions]
    axes, examples = [], math.gcd(*(int(slot.type.shape[0]) for slot in inputs)) // count
    for axis in _axes_of_batch(step, inputs):
        is_free = isinstance(axis, str) and axis not in taken
        if (size := mesh.mesh.axis_size(axis_name(axis))) > 1 and is_free and examples % size == 0:
            axes.append(axis_name(axis))
            examples //= size
    return Replicas(mesh, axes) if axes else None


def _axes_of_batch(step: EditableStep, inputs: Sequence[Slot]) -> tuple[Axis, ...]:
    """If the batch's arguments are left open, a constraint may show how it is split."""
    sizes = {slot.type.shape[:1] for slot in inputs}
    stored = (slot.sharding.spec for slot in inputs if slot.sharding)
    constrained = (spec for value, spec in _constraints(step) if value.shape[:1] in sizes)
    first_dims = (spec.dims[0].axes for spec in chain(stored, constrained) if spec.dims)
    return next(filter(None, first_dims), ())


def _axes_of_weights(step: EditableStep, weights: Sequence[Slot]) -> set[str]:
    """Returns the axes that split those of the arguments which the model applies, as FSDP's do."""
    applied = (v for op in step.graph.ops if op.flops or op.kind == GATHER for v in op.operands)
    sources = set(reachable(applied, _operands_behind))
    by_axis: dict[str, int] = {}
    total = 0
    for slot in weights:
        for value in sources.intersection(step.arguments([slot])):
            total += value.nbytes
            for name in _names(axes_of(slot.sharding.spec)) if slot.sharding else ():
                by_axis[name] = by_axis.get(name, 0) + value.nbytes
    return {name for name, nbytes in by_axis.items() if nbytes > _NEGLIGIBLE_SHARE * total}


def axes_with_other_jobs(step: EditableStep, labeling: Labeling) -> set[str]:
    """Returns the axes that also split an activation's other dimensions, such as its experts."""
    found = set()
    for value, spec in _constraints(step):
        if isinstance(label := labeling.labels.get(value), Sliced):
            others = (dim for number, dim in enumerate(spec.dims) if number != label.dim)
            found |= _names([axis for dim in others for axis in dim.axes])
    return found


def _constraints(step: EditableStep) -> Iterator[tuple[Value, PartitionSpec]]:
    for op in step.graph.ops:
        if op.kind == CONSTRAINT:
            yield op.results[0], PartitionSpec.from_attribute(attribute(op.node.op, "sharding"))


def _operands_behind(value: Value) -> Iterator[Value]:
    return (operand for op in value.producers for operand in op.operands)


def _names(axes: Sequence[Axis]) -> set[str]:
    return set(map(axis_name, axes))
