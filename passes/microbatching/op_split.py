"""Splitting one op, given the rows of one of its operands or results."""

from typing import NamedTuple

from tenzr_mlir.passes.microbatching.dimensions import Dimension, dimensions_of
from tenzr_mlir.passes.microbatching.op_kinds import RESHAPE
from tenzr_mlir.passes.microbatching.op_tree import Node
from tenzr_mlir.passes.microbatching.trip_labels import Rows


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
    size = (node.results if is_result else node.operands)[position].shape[rows.dim]
    for each in dimensions_of(node) or ():
        has_it = (each.results if is_result else each.operands).get(position) == rows.dim
        if has_it and (split := _along(node, each, rows.run, size, count)):
            return split
    return None


def _along(node: Node, dimension: Dimension, run: int, size: int, count: int) -> OpSplit | None:
    """Splits a dimension that has such runs in a tensor where it has that size, if all divides."""
    if any(offset % (run * count) for offset in dimension.offsets):
        return None
    if dimension.groups and run * dimension.groups % size:  # a run would end inside a group
        return None
    sides = []
    for values, dims in ((node.operands, dimension.operands), (node.results, dimension.results)):
        side = {
            n: Rows(dim, run * values[n].shape[dim] // size if dimension.groups else run)
            for n, dim in dims.items()
        }
        if not all(rows.fits(values[n].shape, count) for n, rows in side.items()):
            return None
        sides.append(side)
    return OpSplit(sides[0], sides[1], dimension)
