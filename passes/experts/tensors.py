"""Building ops on tensors, at the current insertion point and location."""

from collections.abc import Callable, Sequence
from typing import Any

from tenzr_mlir.factors.axes import Shape
from tenzr_mlir.ir.bindings import SsaValue, ir, stablehlo
from tenzr_mlir.ir.builders import splat
from tenzr_mlir.ir.values import element_type, shape_of


def i32() -> ir.Type:
    return ir.IntegerType.get_signless(32)


def tensor_type(shape: Sequence[int], element: ir.Type) -> ir.Type:
    return ir.RankedTensorType.get(list(shape), element)


def build(
    name: str, shape: Sequence[int], element: ir.Type, *operands: SsaValue, **attributes: Any
) -> SsaValue:
    types = [tensor_type(shape, element)]
    return ir.Operation.create(f"stablehlo.{name}", types, operands, attributes).result


def full(shape: Shape, element: ir.Type, number: int = 0) -> SsaValue:
    if isinstance(element, ir.ComplexType):
        return cast(full(shape, element.element_type, number), element)
    scalar = build("constant", (), element, value=splat(tensor_type((), element), number))
    return spread(scalar, shape)


def arange(shape: Shape, dim: int = 0) -> SsaValue:
    along = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), dim)
    return build("iota", shape, i32(), iota_dimension=along)


def spread(value: SsaValue, shape: Shape, *dims: int) -> SsaValue:
    """Broadcasts a value whose dimensions become these."""
    if shape_of(value) == shape:
        return value
    mapped = ir.DenseI64ArrayAttr.get(dims)
    return build("broadcast_in_dim", shape, element_type(value), value, broadcast_dimensions=mapped)


def view(value: SsaValue, *shape: int) -> SsaValue:
    is_same = shape_of(value) == shape
    return value if is_same else build("reshape", shape, element_type(value), value)


def cast(value: SsaValue, element: ir.Type) -> SsaValue:
    is_same = element_type(value) == element
    return value if is_same else build("convert", shape_of(value), element, value)


def apply(name: str, lhs: SsaValue, rhs: SsaValue | int) -> SsaValue:
    """Builds an elementwise op of two operands, such as "add"."""
    return build(name, shape_of(lhs), element_type(lhs), lhs, _like(lhs, rhs))


def holds(lhs: SsaValue, direction: str, rhs: SsaValue | int) -> SsaValue:
    """Builds a comparison, such as "LT"."""
    stated = stablehlo.ComparisonDirectionAttr.get(direction)
    boolean, operands = ir.IntegerType.get_signless(1), (lhs, _like(lhs, rhs))
    return build("compare", shape_of(lhs), boolean, *operands, comparison_direction=stated)


def where(condition: SsaValue, chosen: SsaValue, other: SsaValue | int) -> SsaValue:
    """The condition has the leading dimensions of the values."""
    shape = shape_of(chosen)
    mask = spread(condition, shape, *range(len(shape_of(condition))))
    return build("select", shape, element_type(chosen), mask, chosen, _like(chosen, other))


def total(value: SsaValue, dim: int) -> SsaValue:
    shape, element = shape_of(value), element_type(value)
    op = ir.Operation.create(
        "stablehlo.reduce",
        [tensor_type(shape[:dim] + shape[dim + 1 :], element)],
        [value, full((), element)],
        {"dimensions": ir.DenseI64ArrayAttr.get([dim])},
        regions=1,
    )
    _fill_region(op, [element] * 2, lambda a, b: apply("add", a, b))
    return op.result


def running_total(counts: SsaValue) -> SsaValue:
    """Returns the inclusive cumulative sum of a short vector, in a form that XLA fuses."""
    square = shape_of(counts) * 2
    is_earlier = holds(arange(square, 1), "LE", arange(square, 0))
    return total(where(is_earlier, spread(counts, square, 1), 0), 1)


def groups_at(ends: SsaValue, length: int) -> SsaValue:
    """Returns the group of each position, given where each group ends. Past all, their number."""
    shape = (length, *shape_of(ends))
    return total(cast(holds(arange(shape), "GE", spread(ends, shape, 1)), i32()), 1)


def take(table: SsaValue, indices: SsaValue, dim: int = 0) -> SsaValue:
    """Looks up a vector of indices, which become the first dimension. They are clamped."""
    shape, (count,) = shape_of(table), shape_of(indices)
    rest = shape[:dim] + shape[dim + 1 :]
    numbers = stablehlo.GatherDimensionNumbers.get(
        offset_dims=list(range(1, len(shape))),
        collapsed_slice_dims=[dim],
        operand_batching_dims=[],
        start_indices_batching_dims=[],
        start_index_map=[dim],
        index_vector_dim=1,
    )
    sizes = ir.DenseI64ArrayAttr.get([*shape[:dim], 1, *shape[dim + 1 :]])
    operands, element = (table, view(indices, count, 1)), element_type(table)
    return build(
        "gather", (count, *rest), element, *operands, dimension_numbers=numbers, slice_sizes=sizes
    )


def add_at(table: SsaValue, indices: SsaValue, rows: SsaValue) -> SsaValue:
    """Adds each of the rows to the table's row with its index."""
    numbers = stablehlo.ScatterDimensionNumbers.get(
        update_window_dims=list(range(1, len(shape_of(table)))),
        inserted_window_dims=[0],
        input_batching_dims=[],
        scatter_indices_batching_dims=[],
        scattered_dims_to_operand_dims=[0],
        index_vector_dim=1,
    )
    operands = [table, view(indices, *shape_of(indices), 1), rows]
    attributes = {"scatter_dimension_numbers": numbers}
    op = ir.Operation.create("stablehlo.scatter", [table.type], operands, attributes, regions=1)
    _fill_region(op, [element_type(table)] * 2, lambda a, b: apply("add", a, b))
    return op.result


def argsort(keys: SsaValue) -> SsaValue:
    attributes = {
        "dimension": ir.IntegerAttr.get(ir.IntegerType.get_signless(64), 0),
        "is_stable": ir.BoolAttr.get(True),
    }
    operands = [keys, arange(shape_of(keys))]
    op = ir.Operation.create("stablehlo.sort", [keys.type] * 2, operands, attributes, regions=1)
    _fill_region(op, [i32()] * 4, lambda a, b, *_: holds(a, "LT", b))
    order: SsaValue = op.results[1]
    return order


def matmul(
    lhs: SsaValue,
    rhs: SsaValue,
    element: ir.Type,
    precision: Sequence[str],
    contracted: tuple[int, int],
    batch: tuple[int, int] | None = None,
) -> SsaValue:
    """`contracted` and `batch` each have one dimension of each operand."""
    batches = [[dim] for dim in batch] if batch else [[], []]
    shape = [shape_of(lhs)[dim] for dim in batches[0]]
    for operand, summed, shared in zip((lhs, rhs), contracted, batches, strict=True):
        shape += (n for dim, n in enumerate(shape_of(operand)) if dim not in (summed, *shared))
    attributes = {
        "dot_dimension_numbers": stablehlo.DotDimensionNumbers.get(
            *batches, [contracted[0]], [contracted[1]]
        ),
        "precision_config": ir.ArrayAttr.get([stablehlo.PrecisionAttr.get(p) for p in precision]),
    }
    return build("dot_general", shape, element, lhs, rhs, **attributes)


def _like(value: SsaValue, other: SsaValue | int) -> SsaValue:
    return full(shape_of(value), element_type(value), other) if isinstance(other, int) else other


def _fill_region(op: Any, elements: Sequence[ir.Type], body: Callable[..., SsaValue]) -> None:
    block = op.regions[0].blocks.append(*(tensor_type((), element) for element in elements))
    with ir.InsertionPoint(block):
        ir.Operation.create("stablehlo.return", operands=[body(*block.arguments)])
