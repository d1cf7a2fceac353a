"""Building manual computations and constraints on the axes that are still free at some op."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tenzr_mlir.factors.axes import Sharding, local_shape, num_shards, to_spec
from tenzr_mlir.ir.bindings import SsaValue, ir
from tenzr_mlir.ir.builders import manual_axes_attribute, per_value
from tenzr_mlir.ir.locations import name_of
from tenzr_mlir.ir.op_kinds import CONSTRAINT, MANUAL
from tenzr_mlir.ir.values import element_type, shape_of
from tenzr_mlir.passes.experts.tensors import tensor_type
from tenzr_mlir.sharding import PartitionSpec
from tenzr_mlir.sharding.named import DeclaredMesh

Input = tuple[SsaValue, Sharding]
"""A sharding may leave out trailing dimensions that are not split."""


class Devices(NamedTuple):
    """The devices along some axes of the mesh. With no axes, there is nothing to wrap."""

    mesh: DeclaredMesh | None
    axes: tuple[str, ...]
    leaves_others_open: bool = False
    """Whether other axes are left to propagation, because they are not manual yet."""

    def run(
        self,
        body: Callable[..., Sequence[SsaValue]],
        inputs: Sequence[Input],
        outputs: Sequence[Sharding],
    ) -> list[SsaValue]:
        """Has each device run the body on its shards, as `jax.shard_map` does."""
        values = [value for value, _ in inputs]
        if not self.axes:
            return list(body(*values))
        given = [_padded(sharding, value) for value, sharding in inputs]
        # The results' types are known only once the body is built.
        wrapper = ir.Operation.create(MANUAL, [values[0].type] * len(outputs), values, regions=1)
        local = map(local_shape, map(shape_of, values), given)
        block = wrapper.regions[0].blocks.append(
            *map(tensor_type, local, map(element_type, values))
        )
        with ir.InsertionPoint(block), _without_scope(wrapper.location):
            returned = body(*block.arguments)
            ir.Operation.create("sdy.return", operands=returned)
        made = list(map(_padded, outputs, returned))
        for result, value, sharding in zip(wrapper.results, returned, made, strict=True):
            shape = [
                n * num_shards(axes) for n, axes in zip(shape_of(value), sharding, strict=True)
            ]
            result.set_type(tensor_type(shape, element_type(value)))
        for name, shardings in (("in_shardings", given), ("out_shardings", made)):
            stated = [self._attribute(sharding, self.leaves_others_open) for sharding in shardings]
            wrapper.attributes[name] = per_value(stated, wrapper.context)
        wrapper.attributes["manual_axes"] = manual_axes_attribute(self.axes, wrapper.context)
        return list(wrapper.results)

    def constrained(self, value: SsaValue, sharding: Sharding | None) -> SsaValue:
        """With None, the constraint is open. That keeps a later one from moving up to the value."""
        if not self.axes:
            return value
        stated = {"sharding": self._attribute(_padded(sharding or (), value), sharding is None)}
        return ir.Operation.create(CONSTRAINT, [value.type], [value], stated).result

    def _attribute(self, sharding: Sharding, is_open: bool) -> Any:
        assert self.mesh is not None
        dims = to_spec(self.mesh.mesh, sharding).dims
        return self.mesh.sharding(PartitionSpec(*(dim._replace(open=is_open) for dim in dims)))


def _padded(sharding: Sharding, value: SsaValue) -> Sharding:
    return sharding + ((),) * (len(shape_of(value)) - len(sharding))


def _without_scope(location: ir.Location) -> ir.Location:
    """Names in a manual computation are relative to its own."""
    if not isinstance(location, ir.NameLoc):
        return location
    return ir.Location.name(name_of(location).rpartition("/")[2], location.child_loc)
