"""Building the glue of a pipeline: loops, index arithmetic, buffers and sends.

Everything is inserted at the current insertion point, as in `microbatching.loop_ops`.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from tenzr_mlir.ir.bindings import SsaValue, ir, stablehlo
from tenzr_mlir.ir.op_kinds import ADD, MULTIPLY, SELECT, WHILE
from tenzr_mlir.ir.values import element_type, shape_of
from tenzr_mlir.model.collectives import device_grid
from tenzr_mlir.passes.microbatching import loop_ops
from tenzr_mlir.sharding import Mesh

Index = SsaValue | int
State = dict[Hashable, SsaValue]
"""The values that loops carry, by any name."""


def repeat(count: int, state: State, body: Callable[[SsaValue], None]) -> None:
    """Builds a loop, whose body gets the counter and changes `state` in place.

    The loop carries only the entries that the body changes. It is left out if it would run once.
    """
    if count <= 1:
        if count:
            body(index(0))
        return
    initial, zero = dict(state), index(0)
    draft = loop_ops.create(WHILE, [], [], regions=1)
    block = draft.regions[0].blocks.append(zero.type, *(value.type for value in initial.values()))
    counter, *arguments = block.arguments
    state.update(zip(initial, arguments, strict=True))
    with ir.InsertionPoint(block):
        body(counter)
        carried = [key for key, old in zip(initial, arguments, strict=True) if state[key] != old]
        loop_ops.create(
            "stablehlo.return", [], [plus(counter, 1), *(state[key] for key in carried)]
        )
    for position, key in reversed(list(enumerate(initial))):
        if key not in carried:
            arguments[position].replace_all_uses_with(initial[key])
            block.erase_argument(position + 1)
    operands = [zero, *(initial[key] for key in carried)]
    types = [operand.type for operand in operands]
    loop = loop_ops.create(WHILE, types, operands, regions=2)
    condition = loop.regions[0].blocks.append(*types)
    with ir.InsertionPoint(condition):
        goes_on = loop_ops.compare("LT", condition.arguments[0], count)
        loop_ops.create("stablehlo.return", [], [goes_on])
    block.append_to(loop.regions[1])
    draft.erase()
    state.clear()
    state.update(initial | dict(zip(carried, list(loop.results)[1:], strict=True)))


def index(value: Index) -> SsaValue:
    i32 = ir.IntegerType.get_signless(32)
    return loop_ops.filled((), i32, value) if isinstance(value, int) else value


def plus(lhs: SsaValue, rhs: Index) -> SsaValue:
    return loop_ops.binary(ADD, lhs, index(rhs))


def minus(lhs: Index, rhs: Index) -> SsaValue:
    return loop_ops.binary("stablehlo.subtract", index(lhs), index(rhs))


def times(lhs: SsaValue, rhs: int) -> SsaValue:
    return loop_ops.binary(MULTIPLY, lhs, index(rhs))


def modulo(lhs: SsaValue, rhs: int) -> SsaValue:
    return loop_ops.binary("stablehlo.remainder", lhs, index(rhs))


def equals(value: SsaValue, number: int) -> SsaValue:
    return loop_ops.compare("EQ", value, number)


def both(lhs: SsaValue, rhs: SsaValue) -> SsaValue:
    return loop_ops.binary("stablehlo.and", lhs, rhs)


def select(condition: SsaValue, if_true: SsaValue, if_false: SsaValue) -> SsaValue:
    return loop_ops.create(SELECT, [if_true.type], [condition, if_true, if_false]).result


def look_up(table: Sequence[int], position: SsaValue) -> SsaValue:
    data = ir.DenseElementsAttr.get(np.array(table, np.int32))
    constant = loop_ops.tensor_op("constant", [len(table)], element_type(position), value=data)
    return take(constant, position)


def zeros_like(value: SsaValue, *leading: int) -> SsaValue:
    return loop_ops.filled((*leading, *shape_of(value)), element_type(value), 0)


def rows(buffer: SsaValue, first: SsaValue, count: int = 1) -> SsaValue:
    return loop_ops.dynamic_slice(buffer, {0: first}, (count, *shape_of(buffer)[1:]))


def take(buffer: SsaValue, position: SsaValue) -> SsaValue:
    return loop_ops.reshape(rows(buffer, position), shape_of(buffer)[1:])


def put(buffer: SsaValue, position: SsaValue, value: SsaValue) -> SsaValue:
    row = loop_ops.reshape(value, (1, *shape_of(value)))
    return loop_ops.update_slice(buffer, row, {0: position})


def truncated(value: SsaValue, dim: int, size: int) -> SsaValue:
    """Returns the first `size` elements along a dimension."""
    shape = [size if n == dim else old for n, old in enumerate(shape_of(value))]
    if tuple(shape) == shape_of(value):
        return value
    lists = {"start_indices": [0] * len(shape), "limit_indices": shape, "strides": [1] * len(shape)}
    return loop_ops.tensor_op("slice", shape, element_type(value), value, **_arrays(lists))


def padded(value: SsaValue, dim: int, size: int) -> SsaValue:
    """Returns the value with zeros at the end of a dimension, up to `size`."""
    shape = [size if n == dim else old for n, old in enumerate(shape_of(value))]
    added, none = np.subtract(shape, shape_of(value)).tolist(), [0] * len(shape)
    lists = {"edge_padding_low": none, "edge_padding_high": added, "interior_padding": none}
    zero = loop_ops.filled((), element_type(value), 0)
    return loop_ops.tensor_op("pad", shape, element_type(value), value, zero, **_arrays(lists))


def send(value: SsaValue, mesh: Mesh, axis: str, targets: Sequence[int]) -> SsaValue:
    """Sends the value from each position along the axis to its target, and returns what arrives.

    This is the only manual collective that XLA runs without first gathering the automatic axes.
    """
    lines = np.moveaxis(device_grid(mesh), mesh.axis_index(axis), -1).reshape(-1, len(targets))
    pairs = np.stack([lines.ravel(), lines[:, list(targets)].ravel()], axis=1)
    return loop_ops.create(
        "stablehlo.collective_permute",
        [value.type],
        [value],
        source_target_pairs=ir.DenseElementsAttr.get(pairs),
        channel_handle=stablehlo.ChannelHandle.get(handle=1, type=1),
    ).result


def _arrays(lists: dict[str, list[int]]) -> dict[str, Any]:
    return {name: ir.DenseI64ArrayAttr.get(numbers) for name, numbers in lists.items()}
