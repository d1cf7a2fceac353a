"""A partition spec on a mesh."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tenzr_mlir.errors import TenzrError
from tenzr_mlir.ir.bindings import ir, refusing, sdy, sdy_context
from tenzr_mlir.sharding.coercion import as_shape, is_integer, is_jax
from tenzr_mlir.sharding.gspmd import gspmd_string
from tenzr_mlir.sharding.mesh import Mesh, as_mesh, checked_symbol
from tenzr_mlir.sharding.spec import Dim, PartitionSpec, as_spec, axes_of, dims_of, padded

if TYPE_CHECKING:
    import jax


@dataclass(frozen=True, init=False)
class NamedSharding:
    """A partition spec on a mesh that has its axes. Either may be JAX's own."""

    mesh: Mesh
    spec: PartitionSpec

    def __init__(self, mesh: Any, spec: Any) -> None:
        object.__setattr__(self, "mesh", as_mesh(mesh))
        object.__setattr__(self, "spec", as_spec(spec))
        for axis in axes_of(self.spec):
            self.mesh.axis_size(axis if isinstance(axis, str) else axis.name)

    def to_attribute(
        self, mesh_sym: str = "mesh", rank: int | None = None, context: ir.Context | None = None
    ) -> Any:
        """The `sdy.TensorShardingAttr`, padded to `rank` if that is given."""
        if rank is not None and not (is_integer(rank) and 0 <= rank <= 2**16):
            raise TenzrError(f"A rank is an integer, 0 or more, not {rank!r}.")
        spec = self.spec if rank is None else padded(self.spec, rank)
        return sharding_attribute(spec, checked_symbol(mesh_sym), sdy_context(context))

    def to_shardy_string(self, mesh_sym: str = "mesh", rank: int | None = None) -> str:
        return str(self.to_attribute(mesh_sym, rank))

    def to_shardy_constraint(
        self, out_var: str, in_var: str, tensor_type: str | ir.Type, mesh_sym: str = "mesh"
    ) -> str:
        """An `sdy.sharding_constraint` as text, its spec padded to the type's rank."""
        tensor = _ranked_tensor(tensor_type)
        sharding = self.to_shardy_string(mesh_sym, tensor.rank)
        body = sharding[sharding.index("<") :]
        op = sdy.ShardingConstraintOp.OPERATION_NAME
        return " ".join((out_var, "=", op, in_var, body, ":", str(tensor)))

    def to_gspmd_string(self, shape: Iterable[int]) -> str:
        """XLA's HloSharding as text. It cannot say "open", so open dimensions are not split."""
        return gspmd_string(self.mesh, padded(self.spec, len(as_shape(shape))))

    def shard_shape(self, shape: Iterable[int]) -> list[int]:
        """What each device holds. An uneven dimension is rounded up, as XLA pads it."""
        sizes = as_shape(shape)
        dims = dims_of(padded(self.spec, len(sizes)))
        return [-(-size // ways(self.mesh, dim)) for size, dim in zip(sizes, dims, strict=True)]

    def to_jax(self) -> jax.sharding.NamedSharding:
        import jax

        return jax.sharding.NamedSharding(self.mesh.to_jax(), self.spec.to_jax())


def is_sharding(value: object) -> bool:
    return isinstance(value, NamedSharding) or is_jax(value, "NamedSharding")


def as_sharding(sharding: Any) -> NamedSharding:
    if not is_sharding(sharding):
        raise TenzrError(f"Expected a NamedSharding, not {sharding!r}.")
    return NamedSharding(sharding.mesh, sharding.spec)


def ways(mesh: Mesh, dim: Dim) -> int:
    """Into how many pieces the dimension is split."""
    return math.prod(mesh.axis_size(a) if isinstance(a, str) else a.size for a in dim.axes)


def sharding_attribute(spec: PartitionSpec, mesh_symbol: str, context: ir.Context) -> Any:
    return sdy.TensorShardingAttr.get(
        mesh_or_ref=ir.FlatSymbolRefAttr.get(mesh_symbol, context),
        dimension_shardings=spec.to_attributes(context),
        context=context,
    )


def _ranked_tensor(tensor_type: str | ir.Type) -> ir.RankedTensorType:
    context = sdy_context()
    with refusing(context, f"{tensor_type!r} is not a type"):
        parsed = ir.Type.parse(str(tensor_type), context)
    if not isinstance(parsed, ir.RankedTensorType):
        raise TenzrError(f"Only a ranked tensor can be sharded, not {parsed}.")
    return parsed
