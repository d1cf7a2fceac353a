"""Our objects from the `sdy` attributes of a module."""

from typing import Any

from tenzr_mlir.ir.bindings import sdy
from tenzr_mlir.sharding.mesh import Mesh
from tenzr_mlir.sharding.spec import Dim, PartitionSpec, SubAxis


def read_mesh(attribute: Any) -> Mesh:
    """The mesh, validated: MLIR verifies some that later abort. Empty if it has no axes."""
    mesh = sdy.MeshAttr(attribute)
    axes = [sdy.MeshAxisAttr(axis) for axis in mesh.axes]
    devices = list(mesh.device_ids) if axes else []
    return Mesh([axis.size for axis in axes], [axis.name for axis in axes], devices or None)


def read_spec(attribute: Any) -> PartitionSpec:
    """The dimensions of an `sdy.TensorShardingAttr`."""
    dims = map(sdy.DimensionShardingAttr, sdy.TensorShardingAttr(attribute).dimension_shardings)
    return PartitionSpec(*(Dim(tuple(map(_axis, dim.axes)), not dim.is_closed) for dim in dims))


def _axis(attribute: Any) -> str | SubAxis:
    axis = sdy.AxisRefAttr(attribute)
    if axis.sub_axis_info is None:
        return str(axis.name)
    factor = sdy.SubAxisInfoAttr(axis.sub_axis_info)
    return SubAxis(axis.name, factor.pre_size, factor.size)
