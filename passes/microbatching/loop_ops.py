"""Building the ops that the loop adds to a step: slices, offsets and accumulators.

Every function here inserts at the current insertion point, and marks its ops. The current location
names their scope. Each op's *main operand* leads to the value of the step that it stands for, which
is how `merge` removes it.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from tenzr_mlir.factors.axes import Shape
from tenzr_mlir.ir.bindings import SsaValue, ir, stablehlo
from tenzr_mlir.ir.locations import name_of
from tenzr_mlir.ir.op_kinds import ADD, CONSTRAINT, MULTIPLY, REDUCE, SELECT, UPDATE_SLICE
from tenzr_mlir.ir.values import element_type, shape_of
from tenzr_mlir.model.microbatch_records import LOOP_OP
from tenzr_mlir.passes.microbatching.labels import Sliced


def main_operand(kind: str) -> int:
    return 1 if kind in (SELECT, UPDATE_SLICE) else 0


def create(
    kind: str,
    types: Sequence[ir.Type],
    operands: Sequence[SsaValue],
    regions: int = 0,
    **attributes: Any,
) -> ir.Operation:
    attributes[LOOP_OP] = ir.UnitAttr.get()
    scope = name_of(ir.Location.current or ir.Location.unknown())
    location = ir.Location.name(f"{scope}/{kind.partition('.')[2]}")
    return ir.Operation.create(kind, [*types], [*operands], attributes, None, regions, location)


def binary(kind: str, lhs: SsaValue, rhs: SsaValue) -> SsaValue:
    return create(kind, [lhs.type], [lhs, rhs]).result


def convert(value: SsaValue, element: ir.Type) -> SsaValue:
    if element_type(value) == element:
        return value
    return tensor_op("convert", shape_of(value), element, value)


def compare(direction: str, value: SsaValue, bound: int) -> SsaValue:
    attribute, shape = stablehlo.ComparisonDirectionAttr.get(direction), shape_of(value)
    boolean, limit = ir.IntegerType.get_signless(1), filled(shape, element_type(value), bound)
    return tensor_op("compare", shape, boolean, value, limit, comparison_direction=attribute)


def filled(shape: Shape, element: Any, number: float) -> SsaValue:
    if isinstance(element, ir.ComplexType):
        return convert(filled(shape, element.element_type, number), element)
    attribute: Any = (
        ir.FloatAttr.get(element, number)
        if isinstance(element, ir.FloatType)
        else ir.IntegerAttr.get(element, int(number))
    )
    data = ir.DenseElementsAttr.get_splat(ir.RankedTensorType.get([], element), attribute)
    return broadcast(tensor_op("constant", (), element, value=data), shape)


def identity(combiner: str, shape: Shape, element: Any) -> SsaValue:
    """Returns the value that an accumulator starts from."""
    name = combiner.removeprefix("stablehlo.")
    if name in ("maximum", "minimum") and isinstance(element, ir.FloatType):
        return filled(shape, element, -math.inf if name == "maximum" else math.inf)
    if name in ("maximum", "minimum") and not element.is_unsigned and element.width > 1:
        half = 2 ** (element.width - 1)
        return filled(shape, element, -half if name == "maximum" else half - 1)
    if name in ("and", "minimum"):
        return broadcast(tensor_op("not", (), element, filled((), element, 0)), shape)
    return filled(shape, element, combiner == MULTIPLY)


def only_first(value: SsaValue, combiner: str, counter: SsaValue) -> SsaValue:
    """Returns the value in the first iteration, and the combiner's identity in the others."""
    shape, element = shape_of(value), element_type(value)
    is_first, nothing = compare("EQ", counter, 0), identity(combiner, shape, element)
    return tensor_op("select", shape, element, is_first, value, nothing)


def by_microbatch(shape: Shape, sliced: Sliced, microbatches: int, count: int) -> Shape:
    """Returns a full value's shape, reshaped so that one dimension numbers the microbatches.

    For a count of 4 and blocks of 2, a dimension of 24 becomes 3 x `microbatches` x 2.
    """
    blocks = shape[sliced.dim] // (sliced.block * count)
    block = [sliced.block] if sliced.block > 1 else []
    return (*shape[: sliced.dim], blocks, microbatches, *block, *shape[sliced.dim + 1 :])


def take_slice(full: SsaValue, sliced: Sliced, count: int, counter: SsaValue) -> SsaValue:
    shape = shape_of(full)
    sizes, grouped = (
        by_microbatch(shape, sliced, 1, count),
        by_microbatch(shape, sliced, count, count),
    )
    piece = dynamic_slice(reshape(full, grouped), {sliced.dim + 1: counter}, sizes)
    return reshape(piece, [n // count if dim == sliced.dim else n for dim, n in enumerate(shape)])


def put_slice(buffer: SsaValue, piece: SsaValue, sliced: Sliced, counter: SsaValue) -> SsaValue:
    """Writes one microbatch's slice into a buffer whose shape is `by_microbatch`."""
    shape = shape_of(buffer)
    update = reshape(piece, [1 if dim == sliced.dim + 1 else n for dim, n in enumerate(shape)])
    return update_slice(buffer, update, {sliced.dim + 1: counter})


def dynamic_slice(
    value: SsaValue, starts: Mapping[int, SsaValue], sizes: Sequence[int]
) -> SsaValue:
    """A dimension that `starts` lacks starts at 0."""
    operands, attribute = _starts(len(sizes), starts), ir.DenseI64ArrayAttr.get(sizes)
    return tensor_op(
        "dynamic_slice", sizes, element_type(value), value, *operands, slice_sizes=attribute
    )


def update_slice(buffer: SsaValue, update: SsaValue, starts: Mapping[int, SsaValue]) -> SsaValue:
    operands = [buffer, update, *_starts(len(shape_of(buffer)), starts)]
    return create(UPDATE_SLICE, [buffer.type], operands).result


def iota(size: int) -> SsaValue:
    dimension = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), 0)
    return tensor_op("iota", [size], ir.IntegerType.get_signless(32), iota_dimension=dimension)


def reduce(parts: SsaValue, combiner: str, rank: int = 1) -> SsaValue:
    """Reduces over the first `rank` dimensions."""
    start = identity(combiner, (), element_type(parts))
    type = ir.RankedTensorType.get(shape_of(parts)[rank:], element_type(parts))
    dimensions = ir.DenseI64ArrayAttr.get(list(range(rank)))
    op = create(REDUCE, [type], [parts, start], regions=1, dimensions=dimensions)
    block = op.regions[0].blocks.append(start.type, start.type)
    with ir.InsertionPoint(block):
        create("stablehlo.return", [], [binary(combiner, *block.arguments)])
    return op.result


def batch_indices(local: SsaValue, block: int, count: int, counter: SsaValue) -> SsaValue:
    """Turns indices into one microbatch's slice into indices into the full batch."""
    shape, element = shape_of(local), element_type(local)
    offset = convert(counter, element)
    if block == 1:
        spread = binary(MULTIPLY, local, filled(shape, element, count))
    else:
        offset = binary(MULTIPLY, offset, filled((), element, block))
        number = binary("stablehlo.divide", local, filled(shape, element, block))
        skipped = binary(MULTIPLY, number, filled(shape, element, block * (count - 1)))
        spread = binary(ADD, local, skipped)
    return binary(ADD, spread, broadcast(offset, shape))


def slice_indices(
    indices: SsaValue, vector_dim: int, column: int, block: int, count: int
) -> SsaValue:
    """Undoes `batch_indices` in one column of a gather's or a scatter's indices."""
    shape, element = shape_of(indices), element_type(indices)

    def in_column(number: int) -> SsaValue:
        if vector_dim == len(shape):
            return filled(shape, element, number)
        numbers = [number if n == column else 1 for n in range(shape[vector_dim])]
        type = ir.RankedTensorType.get([len(numbers)], element)
        data = ir.DenseElementsAttr.get(
            [ir.IntegerAttr.get(element, n) for n in numbers], type=type
        )
        return broadcast(
            tensor_op("constant", (len(numbers),), element, value=data), shape, vector_dim
        )

    number = binary("stablehlo.divide", indices, in_column(block * count))
    if block == 1:
        return number
    size = in_column(block)
    within_block = binary("stablehlo.remainder", indices, size)
    return binary(ADD, binary(MULTIPLY, number, size), within_block)


def reshape(value: SsaValue, shape: Sequence[int]) -> SsaValue:
    return tensor_op("reshape", shape, element_type(value), value)


def constrain(value: SsaValue, sharding: Any) -> SsaValue:
    return create(CONSTRAINT, [value.type], [value], sharding=sharding).result


def _starts(rank: int, starts: Mapping[int, SsaValue]) -> list[SsaValue]:
    zero = filled((), ir.IntegerType.get_signless(32), 0)
    return [starts.get(dim, zero) for dim in range(rank)]


def broadcast(value: SsaValue, shape: Shape, *dims: int) -> SsaValue:
    if shape == shape_of(value):
        return value
    mapped = ir.DenseI64ArrayAttr.get(dims)
    return tensor_op(
        "broadcast_in_dim", shape, element_type(value), value, broadcast_dimensions=mapped
    )


def tensor_op(
    name: str, shape: Sequence[int], element: ir.Type, *operands: SsaValue, **attributes: Any
) -> SsaValue:
    type = ir.RankedTensorType.get(list(shape), element)
    return create(f"stablehlo.{name}", [type], operands, **attributes).result
