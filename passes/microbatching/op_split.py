"""Splitting one op, given the rows of one of its operands or results."""

from typing import NamedTuple

from tenzr_mlir.passes.microbatching.dimensions import Dimension, dimensions_of
from tenzr_mlir.passes.microbatching.labels import Rows
from tenzr_mlir.passes.microbatching.op_kinds import RESHAPE
from tenzr_mlir.passes.microbatching.op_tree import Node


class OpSplit(NamedTuple):
    operands: dict[int, Rows]
    results: dict[int, Rows]
    dimension: Dimension


def split_op(node: Node, position: int, rows: Rows, count: int, is_result: bool) -> OpSplit | None:
    """Returns the split in which that operand or result has these rows, if there is one."""
    if node.kind == RESHAPE:
        shapes = (node.operands[0].shape, node.results[0].shape)
        own, other = reversed(shapes) if is_result else shapes
        if (mapped := rows.reshaped(own, other, count)) is None:
            return None
        source, result = (mapped, rows) if is_result else (rows, mapped)
        return OpSplit({0: source}, {0: result}, Dimension({0: source.dim}, {0: result.dim}))
    for each in dimensions_of(node) or ():
        if (each.results if is_result else each.operands).get(position) == rows.dim:
            operands, results = (
                {n: Rows(dim, rows.run) for n, dim in side.items()}
                for side in (each.operands, each.results)
            )
            sizes = [
                *each.offsets,
                *(node.operands[n].shape[dim] for n, dim in each.operands.items()),
                *(node.results[n].shape[dim] for n, dim in each.results.items()),
            ]
            is_even = not any(size % (rows.run * count) for size in sizes)
            return OpSplit(operands, results, each) if is_even else None
    return None
