"""Reading single ops for what they do to rows: look them up, repeat them, or work on each."""

import math
from typing import NamedTuple

import numpy as np

from tenzr_mlir.graph.graph import Op
from tenzr_mlir.graph.op_table import info_of
from tenzr_mlir.graph.ops.attributes import gather_numbers, integers, scatter_numbers
from tenzr_mlir.graph.ops.dimensions import Dimension
from tenzr_mlir.ir.op_kinds import BROADCAST, GATHER, RESHAPE
from tenzr_mlir.passes.experts.indices import Array, Indices


class Repetition(NamedTuple):
    """Indices that name each row so many times: 0, 0, 1, 1, or if tiled 0, 1, 0, 1."""

    rows: int
    times: int
    is_tiled: bool = False


def repetition_of(indices: Array, rows: int) -> Repetition | None:
    times, rest = divmod(len(indices), rows)
    if not rest and (indices.reshape(rows, times) == np.arange(rows)[:, None]).all():
        return Repetition(rows, times)
    if not rest and (indices.reshape(times, rows) == np.arange(rows)).all():
        return Repetition(rows, times, is_tiled=True)
    return None


def row_indices(op: Op, indices: Indices) -> Array | None:
    """Returns the rows that a gather or a scatter names, if those are known, whole and in bounds.

    Where several leading dimensions are indexed, they count as one.
    """
    if len(op.results) > 1:
        return None
    if op.kind == GATHER:
        numbers, listed = gather_numbers(op.node.op), op.results[0]
        indexed, dropped = numbers.start_index_map, numbers.collapsed_slice_dims
        windows = numbers.offset_dims
    else:
        numbers, listed = scatter_numbers(op.node.op), op.operands[2]
        indexed, dropped = numbers.scattered_dims_to_operand_dims, numbers.inserted_window_dims
        windows = numbers.update_window_dims
    table, columns = op.operands[0].shape, len(indexed)
    leading = len(listed.shape) - len(windows)
    is_plain = (
        indexed == dropped == list(range(columns))
        and windows == list(range(leading, len(listed.shape)))
        and listed.shape[leading:] == table[columns:]
        and numbers.index_vector_dim >= len(op.operands[1].shape) - 1
    )
    known = indices.flat(op.operands[1]) if is_plain and columns and all(listed.shape) else None
    if known is None:
        return None
    known = known.reshape(-1, columns).astype(np.int64)
    if known.min() < 0 or (known.max(0) >= table[:columns]).any():
        return None
    return np.asarray(np.ravel_multi_index(tuple(known.T), table[:columns]))


def is_reshape(op: Op) -> bool:
    """A broadcast that only adds dimensions of size 1 is one too."""
    if op.kind != BROADCAST:
        return op.kind == RESHAPE
    dims = integers(op.node.op, "broadcast_dimensions")
    is_as_large = math.prod(op.operands[0].shape) == math.prod(op.results[0].shape)
    return is_as_large and dims == sorted(dims)


def rowwise_dimension(op: Op, position: int, dim: int) -> Dimension | None:
    """Returns that dimension of the operand, if the op does the same at each of its indices."""
    size = op.operands[position].shape[dim]
    for along in info_of(op).dimensions(op) or ():
        if along.operands.get(position) == dim:
            tensors = ((op.operands, along.operands), (op.results, along.results))
            sizes = {values[n].shape[dim] for values, dims in tensors for n, dim in dims.items()}
            has_places = along.shift or along.groups or along.index_column is not None
            return along if sizes == {size} and not has_places else None
    return None
