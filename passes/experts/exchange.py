"""Moving tokens between the devices that share a mixture's work, once and not once for each choice.

An expert dot has k rows for each token. Along the axes of expert or tensor parallelism, its rows
must be gathered, and its result is a partial sum. Left at the dot, both collectives would move
k times too much:

    rows = all_gather(repeat(x, k))      ->      rows = repeat(all_gather(x), k)
    out = (sum(y) * gates).sum(k)        ->      out = sum((y * all_gather(gates)).sum(k))

So the ops that make the rows, and the linear ops that combine them, are copied into a manual
computation over those axes. The copies keep their shapes, since all other axes stay automatic.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tenzr_mlir.factors.axes import Axes, axis_names, prime_axes
from tenzr_mlir.graph.constants import is_zero
from tenzr_mlir.graph.editing import EditableStep
from tenzr_mlir.graph.graph import Op, Region, Value
from tenzr_mlir.graph.op_table import distributes_over
from tenzr_mlir.ir import op_kinds as kinds
from tenzr_mlir.ir.bindings import SsaValue, ir
from tenzr_mlir.ir.ops import remove_attribute
from tenzr_mlir.ir.values import shape_of
from tenzr_mlir.model.shardings import SHARDING
from tenzr_mlir.passes.experts import tensors as t
from tenzr_mlir.passes.experts.devices import Devices
from tenzr_mlir.structure.experts import elements, expanded_from, expands, is_plain
from tenzr_mlir.structure.residuals.equivalence import captured_values


class Pieces(NamedTuple):
    """A partial sum, with a new first dimension that has each device's piece."""

    value: SsaValue
    axes: Axes
    devices: Devices


def along(devices: Devices, axes: Axes) -> Devices | None:
    """Returns the devices along just these axes, unless one is only a part of a mesh axis."""
    names = tuple(name for name in devices.axes if name in axis_names(axes))
    if not names or devices.mesh is None or set(prime_axes(devices.mesh.mesh, names)) != set(axes):
        return None
    return Devices(devices.mesh, names, leaves_others_open=True)


def gathered(step: EditableStep, rows: Value, devices: Devices, region: Region | None) -> SsaValue:
    """Returns the rows on all of the devices, made there from smaller values if they can be."""
    sources = expanded_from(rows, region)
    if sources and all(elements(source) < elements(rows) for source in sources):
        copy = _Copy(step, region, elements(rows), {}, {})
        return copy.build(rows, devices, ())
    return devices.constrained(step.ssa_of(rows, region), None)


def postponed_sums(
    step: EditableStep, partial: Mapping[Value, Pieces]
) -> Iterator[tuple[SsaValue, SsaValue]]:
    """Yields each smaller value that is linear in these, with one that is summed only then."""
    roots: dict[Value, Value] = {value: value for value in partial}
    linear: dict[Value, set[int]] = {}
    for op in step.graph.ops:
        positions = {n for n, operand in enumerate(op.operands) if operand in roots}
        if not positions:
            continue
        root, *others = (roots[op.operands[position]] for position in positions)
        pieces, size = partial[root], elements(root)
        devices = along(pieces.devices, pieces.axes)
        if devices is None or any(partial[other].axes != pieces.axes for other in others):
            continue
        if op.region is not root.producers[0].region or not _is_linear(op, positions, size):
            continue
        (result,), mlir = op.results, op.node.op
        linear[result] = positions
        if elements(result) == size:
            roots[result] = root
            continue
        with mlir.location, ir.InsertionPoint(mlir):
            smaller = _Copy(step, op.region, size, partial, linear).build(
                result, devices, pieces.axes
            )
            yield mlir.result, t.total(smaller, 0)


def _is_linear(op: Op, positions: set[int], size: int) -> bool:
    if not is_plain(op) or op.target or op.flops > 2 * size or elements(op.results[0]) > size:
        return False
    if not isinstance(op.results[0].element_type, ir.FloatType) or captured_values(op.node.op):
        return False
    needed = distributes_over(op, kinds.ADD, positions)
    return needed is not None and all(is_zero(op.operands[n]) for n in set(needed) - positions)


class _Copy:
    """Copies the ops behind one value, back to the pieces and to values of less than `size`.

    Args:
        linear: For each value that is linear in the pieces, in which of its op's operands.
    """

    def __init__(
        self,
        step: EditableStep,
        region: Region | None,
        size: int,
        partial: Mapping[Value, Pieces],
        linear: Mapping[Value, set[int]],
    ) -> None:
        self._step, self._region, self._size = step, region, size
        self._partial, self._linear = partial, linear
        # A value may be needed both as this device's piece and as the whole sum.
        self._inputs: dict[tuple[Value, bool], SsaValue] = {}
        self._ops: dict[tuple[Value, bool], list[tuple[Value, bool]]] = {}

    def build(self, value: Value, devices: Devices, summed: Axes) -> SsaValue:
        """Returns the value's pieces along the axes `summed`, or with none the value itself."""
        wanted = value, bool(summed)
        self._collect(*wanted)

        def body(*arguments: SsaValue) -> Sequence[SsaValue]:
            made = {
                key: t.view(a, *key[0].shape)
                for key, a in zip(self._inputs, arguments, strict=True)
            }
            for key, operands in self._ops.items():
                op, given = key[0].producers[0], [made[operand] for operand in operands]
                if op.kind in kinds.CONSTRAINTS:  # it may name an axis that is manual here
                    made[key] = given[0]
                    continue
                copy = copy_of(op, given)
                copy.location, made[key] = ir.Location.current or copy.location, copy.result
            return [t.view(made[wanted], *[1] * bool(summed), *shape_of(made[wanted]))]

        inputs = [
            (ssa, (summed,)) if is_piece else (devices.constrained(ssa, None), ())
            for (_, is_piece), ssa in self._inputs.items()
        ]
        return devices.run(body, inputs, [(summed,) if summed else ()])[0]

    def _collect(self, value: Value, is_piece: bool) -> None:
        key, op = (value, is_piece), value.producers[0] if value.producers else None
        if key in self._inputs or key in self._ops:
            return
        if is_piece and value in self._partial:
            self._inputs[key] = self._partial[value].value
        elif op and (is_piece or expands(op, self._region, self._size)):
            positions = self._linear[value] if is_piece else ()
            operands = [(operand, n in positions) for n, operand in enumerate(op.operands)]
            for operand in operands:
                self._collect(*operand)
            self._ops[key] = operands
        else:
            self._inputs[key] = self._step.ssa_of(value, self._region)


def copy_of(op: Op, operands: Sequence[SsaValue]) -> ir.Operation:
    copy = op.node.op.clone(ip=ir.InsertionPoint.current).operation
    remove_attribute(copy, SHARDING)
    for position, operand in enumerate(operands):
        copy.operands[position] = operand
    return copy
