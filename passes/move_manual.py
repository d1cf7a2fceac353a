"""Manual computations (`shard_map`), whose code is written for one device of a given mesh."""

from tenzr_mlir.errors import TenzrError, quote
from tenzr_mlir.ir.bindings import ir, sdy
from tenzr_mlir.ir.builders import per_value
from tenzr_mlir.ir.locations import name_of
from tenzr_mlir.ir.ops import attribute, nested_ops
from tenzr_mlir.model.graph import MANUAL
from tenzr_mlir.model.shardings import Meshes, manual_axes, replica_count, shardings_of, unpack
from tenzr_mlir.passes.declare_mesh import redeclare
from tenzr_mlir.sharding import Mesh, PartitionSpec
from tenzr_mlir.sharding.mesh import axis_sizes, describe_mesh, permutation, same_axes
from tenzr_mlir.sharding.named import sharding_attribute
from tenzr_mlir.sharding.reading import read_spec
from tenzr_mlir.sharding.spec import Dim, dims_of

_PER_DEVICE_OPS = frozenset(
    f"stablehlo.{name}"
    for name in (
        "all_gather",
        "all_reduce",
        "all_to_all",
        "collective_broadcast",
        "collective_permute",
        "partition_id",
        "reduce_scatter",
        "replica_id",
    )
)


def check_single_program(module: ir.Operation) -> None:
    """Refuse a module that is one device's share of a computation, and not the whole."""
    if (replicas := replica_count(module)) > 1:
        raise TenzrError(
            f"The module runs as {replicas} replicas (pmap), which cannot be sharded further. "
            "Export the function under jax.jit."
        )
    kinds = {op.name for op in nested_ops(module)}
    if MANUAL not in kinds and (found := kinds & _PER_DEVICE_OPS):
        raise TenzrError(
            f"The module is already partitioned, or runs as replicas: it has {min(found)} "
            "outside any manual computation."
        )


def move_manual_computations(
    module: ir.Operation, computations: list[ir.Operation], meshes: Meshes, mesh: Mesh
) -> None:
    """Put each on `mesh`, if its code is as right there as it was on its own."""
    for op in computations:
        sharding = shardings_of(op)[0]
        own, symbol = meshes.of(sharding), sharding.mesh_or_ref.value
        if same_axes(own, mesh) and permutation(own) == permutation(mesh):
            continue
        if obstacle := _obstacle(module, op, own, mesh):
            name = name_of(op.location) or MANUAL
            raise TenzrError(
                f"The manual computation (shard_map) {quote(name)} cannot move from the mesh "
                f"{describe_mesh(own)} to {describe_mesh(mesh)}: {obstacle}."
            )
        if not same_axes(own, mesh):
            _keep_manual_axes_only(op, symbol, mesh)
        redeclare(meshes.ops[symbol], mesh)


def _obstacle(module: ir.Operation, op: ir.Operation, own: Mesh, mesh: Mesh) -> str | None:
    for axis in manual_axes(op):
        if axis_sizes(mesh).get(axis) != own.axis_size(axis):
            return f"its shapes are written for {axis}={own.axis_size(axis)}"
    if found := {each.name for each in nested_ops(module)} & _PER_DEVICE_OPS:
        return f"{min(found)} counts devices in the old mesh's order"
    return None


def _keep_manual_axes_only(op: ir.Operation, symbol: str, mesh: Mesh) -> None:
    context, manual = op.context, sorted(manual_axes(op), key=mesh.axis_index)
    has_free_axes = len(manual) < mesh.ndim
    for name in ("in_shardings", "out_shardings"):
        shardings = []
        for sharding in unpack(attribute(op, name)):
            dims = dims_of(read_spec(sharding))
            kept = (Dim(tuple(a for a in dim.axes if a in manual), has_free_axes) for dim in dims)
            shardings.append(sharding_attribute(PartitionSpec(*kept), symbol, context))
        op.attributes[name] = per_value(shardings, context)
    axes = [ir.StringAttr.get(axis, context) for axis in manual]
    op.attributes["manual_axes"] = sdy.ManualAxesAttr.get(manual_axes=axes, context=context)
