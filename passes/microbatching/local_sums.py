"""Making a matmul leave each device's part of its sum apart, so that it needs no collective."""

from tenzr_mlir.ir.bindings import ir, stablehlo
from tenzr_mlir.ir.ops import attribute
from tenzr_mlir.ir.values import element_type, shape_of
from tenzr_mlir.passes.microbatching import loop_ops

DOT, DOT_NUMBERS = "stablehlo.dot_general", "dot_dimension_numbers"


def keep_shards_apart(dot: ir.Operation, shards: dict[tuple[int, int], int]) -> None:
    """Splits each of these contracted dimensions in two, and makes the major one a batch dimension.

    The keys are positions in the two operands. The new dimensions come first in the result.
    """
    numbers, fields = stablehlo.DotDimensionNumbers(attribute(dot, DOT_NUMBERS)), {}
    for number, side in enumerate(("lhs", "rhs")):
        pieces = {pair[number]: count for pair, count in shards.items()}
        shape: list[int] = []
        moved_to = []
        for dim, size in enumerate(shape_of(dot.operands[number])):
            shape += (pieces[dim], size // pieces[dim]) if dim in pieces else (size,)
            moved_to.append(len(shape) - 1)
        with ir.InsertionPoint(dot):
            dot.operands[number] = loop_ops.reshape(dot.operands[number], shape)
        batching, contracting = f"{side}_batching_dimensions", f"{side}_contracting_dimensions"
        for name in (batching, contracting):
            fields[name] = [moved_to[dim] for dim in getattr(numbers, name)]
        fields[batching][:0] = [moved_to[dim] - 1 for dim in pieces]
    dot.attributes[DOT_NUMBERS] = stablehlo.DotDimensionNumbers.get(**fields)
    shape = [*shards.values(), *shape_of(dot.result)]
    dot.result.set_type(ir.RankedTensorType.get(shape, element_type(dot.result)))
