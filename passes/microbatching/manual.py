"""Building a manual computation whose operands are not known until its body is written."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from tenzr_mlir.ir.bindings import SsaValue, ir, sdy
from tenzr_mlir.ir.builders import manual_axes_attribute, per_value
from tenzr_mlir.ir.op_kinds import MANUAL
from tenzr_mlir.ir.ops import attribute
from tenzr_mlir.ir.values import element_type, shape_of
from tenzr_mlir.model.shardings import SHARDING, unpack
from tenzr_mlir.passes.microbatching import loop_ops
from tenzr_mlir.sharding import Dim, PartitionSpec
from tenzr_mlir.sharding.named import DeclaredMesh
from tenzr_mlir.sharding.spec import renamed
from tenzr_mlir.sharding.sub_axes import axis_name

Split = Mapping[int, Sequence[str]]
"""The manual axes that split some of a tensor's dimensions."""

_SHARDING_ATTRIBUTES = (SHARDING, "sharding", "in_shardings", "out_shardings")


class ManualRegion:
    """Ops go into `body`. The other axes stay automatic, so every dimension is left open.

    It is inserted at the current insertion point, and so are the values that it needs outside.
    """

    def __init__(self, mesh: DeclaredMesh, axes: Collection[str]) -> None:
        self.mesh = mesh
        self.axes = [axis for axis in mesh.mesh.axis_names if axis in axes]
        self.op = loop_ops.create(MANUAL, [], [], regions=1)
        self.body = self.op.regions[0].blocks.append()
        self._arguments: dict[tuple[SsaValue, Any], SsaValue] = {}
        self._returned: list[tuple[SsaValue, Split]] = []

    def size(self, axes: Iterable[str]) -> int:
        return math.prod(map(self.mesh.mesh.axis_size, axes))

    def take(
        self, value: SsaValue, split: Split | None = None, replicated: Sequence[str] = ()
    ) -> SsaValue:
        """Returns a device's part of a value from outside. By default that is all of it.

        It is also gathered along the `replicated` axes, which are automatic.
        """
        split = split or {}
        key = value, self._sharding(value, split, replicated)
        if key not in self._arguments:
            shape = [n // self.size(split.get(dim, ())) for dim, n in enumerate(shape_of(value))]
            type = _with_shape(value, shape)
            self._arguments[key] = self.body.add_argument(type, ir.Location.unknown())
        return self._arguments[key]

    def position(self, axis: str) -> SsaValue:
        """Returns the device's index along an axis. XLA allows no partition_id beside free axes."""
        with ir.InsertionPoint(self.op):
            positions = loop_ops.iota(self.size([axis]))
        return loop_ops.reshape(self.take(positions, {0: [axis]}), ())

    def give(self, value: SsaValue, split: Split) -> None:
        """Makes the value a device's part of the next result."""
        self._returned.append((value, split))

    def finish(self) -> list[SsaValue]:
        """Ends the body, and returns the results."""
        with ir.InsertionPoint(self.body):
            loop_ops.create("sdy.return", [], [value for value, _ in self._returned])
        types, shardings = [], []
        for value, split in self._returned:
            shape = [n * self.size(split.get(dim, ())) for dim, n in enumerate(shape_of(value))]
            types.append(_with_shape(value, shape))
            shardings.append(self._sharding(value, split))
        draft, context = self.op, self.mesh.context
        with ir.InsertionPoint(draft):
            self.op = loop_ops.create(
                MANUAL,
                types,
                [value for value, _ in self._arguments],
                regions=1,
                in_shardings=per_value([sharding for _, sharding in self._arguments], context),
                out_shardings=per_value(shardings, context),
                manual_axes=manual_axes_attribute(self.axes, context),
            )
        self.op.location = ir.Location.unknown()  # a name would be added to the scopes in its body
        self.body.append_to(self.op.regions[0])
        draft.erase()
        return list(self.op.results)

    def _sharding(self, value: SsaValue, split: Split, replicated: Sequence[str] = ()) -> Any:
        dims = (Dim(tuple(split.get(dim, ())), open=True) for dim in range(len(shape_of(value))))
        return self.mesh.sharding(PartitionSpec(*dims, replicated=replicated))


def drop_axes(op: ir.Operation, axes: Collection[str], mesh: DeclaredMesh) -> dict[str, Any]:
    """Takes axes that are manual around an op out of its shardings. Returns those that changed."""

    def without_axes(sharding: Any) -> Any:
        spec = PartitionSpec.from_attribute(sharding)
        kept = renamed(spec, lambda axis: () if axis_name(axis) in axes else (axis,))
        return sharding if kept == spec else mesh.sharding(kept)

    changed = {}
    for name in _SHARDING_ATTRIBUTES:
        if (stated := attribute(op, name)) is None:
            continue
        old = unpack(stated)
        if (new := list(map(without_axes, old))) != old:
            is_single = sdy.TensorShardingAttr.isinstance(stated)
            op.attributes[name] = new[0] if is_single else per_value(new, op.context)
            changed[name] = stated
    return changed


def _with_shape(value: SsaValue, shape: list[int]) -> ir.Type:
    type: ir.Type = value.type
    return ir.RankedTensorType.get(shape, element_type(value)) if shape else type
