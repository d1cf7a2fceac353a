"""Building the `sdy` ops and attributes that several passes need."""

from collections.abc import Sequence
from typing import Any

from tenzr_mlir.ir.bindings import SsaValue, ir, sdy

CONSTRAINT = "sdy.sharding_constraint"


def mesh_op(mesh: Any, symbol: str) -> ir.Operation:
    """An `sdy.mesh` that is in no block yet."""
    attributes = {"sym_name": ir.StringAttr.get(symbol, mesh.context), "mesh": mesh}
    location = ir.Location.unknown(mesh.context)
    return ir.Operation.create("sdy.mesh", attributes=attributes, loc=location, ip=False)


def add_mesh(module: ir.Operation, mesh: Any, symbol: str) -> None:
    ir.InsertionPoint.at_block_begin(module.regions[0].blocks[0]).insert(mesh_op(mesh, symbol))


def add_constraint(
    value: SsaValue, sharding: Any, location: ir.Location, at: ir.InsertionPoint
) -> ir.Operation:
    attributes = {"sharding": sharding}
    return ir.Operation.create(
        CONSTRAINT, [value.type], [value], attributes=attributes, loc=location, ip=at
    )


def per_value(shardings: Sequence[Any], context: ir.Context) -> Any:
    return sdy.TensorShardingPerValueAttr.get(shardings=list(shardings), context=context)


def set_partitions(module: ir.Operation, count: int) -> None:
    """Tell XLA that one replica runs on so many devices."""
    i32 = ir.IntegerType.get_signless(32, module.context)
    module.attributes["mhlo.num_partitions"] = ir.IntegerAttr.get(i32, max(count, 1))
    module.attributes["mhlo.num_replicas"] = ir.IntegerAttr.get(i32, 1)
