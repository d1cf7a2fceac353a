"""Taking out the padding that a program puts around a ragged dot for the tiles of a kernel.

    ragged_dot(pad(x, 512 - len(x)), w, sizes)[:len(x)]     becomes     ragged_dot(x, w, sizes)

If the sizes count one key for each row of `x`, no group reaches the padding. It would be in the way
of the proof, and all of it would fall to the last device.
"""

import math
from collections.abc import Iterator

from tenzr_mlir.graph.editing import EditableStep
from tenzr_mlir.graph.graph import Op
from tenzr_mlir.graph.ops.attributes import integers
from tenzr_mlir.graph.ops.grouped_dots import DotForm
from tenzr_mlir.ir import op_kinds as kinds
from tenzr_mlir.ir.bindings import SsaValue, ir
from tenzr_mlir.ir.values import defining_op, element_type, shape_of
from tenzr_mlir.passes.experts import tensors as t
from tenzr_mlir.passes.experts.counts import Counts
from tenzr_mlir.passes.experts.equal_values import EqualValues
from tenzr_mlir.passes.experts.indices import Indices
from tenzr_mlir.passes.experts.ragged_dots import grouped_dot


def remove_padding(step: EditableStep, equal: EqualValues) -> bool:
    """Returns whether there was any. The padded dots are left as dead code."""
    counts = Counts(equal.first, Indices(equal.first))
    changed = [_unpad(op, counts) for op in step.graph.ops if op.kind == kinds.RAGGED_DOT]
    return any(changed)


def _unpad(dot: Op, counts: Counts) -> bool:
    mlir = dot.node.op
    form, operands = DotForm.of(mlir), list(mlir.operands)
    padded = operands[: 2 if form.is_gradient else 1]
    lengths = {_rows_before_padding(operand) for operand in padded}
    if len(lengths) > 1 or (rows := lengths.pop()) is None:
        return False
    if all(math.prod(keys.shape) != rows for keys, _ in counts.histograms(dot.operands[2])):
        return False
    if not form.is_gradient and not all(_cuts_to(op, rows) for op in _readers(mlir.result)):
        return False
    with mlir.location, ir.InsertionPoint(mlir):
        operands[: len(padded)] = map(_without_padding, padded)
        shape = shape_of(mlir.result) if form.is_gradient else (rows, shape_of(mlir.result)[1])
        type = t.tensor_type(shape, element_type(mlir.result))
        result = grouped_dot(kinds.RAGGED_DOT, mlir, form, operands, type)
        if form.is_gradient:
            mlir.result.replace_all_uses_with(result)
        else:
            _replace_cuts(mlir.result, result)
    return True


def _rows_before_padding(value: SsaValue) -> int | None:
    while cast := defining_op(value, kinds.CONVERT):
        value = cast.operands[0]
    pad = defining_op(value, kinds.PAD)
    if pad is None or not _changes_only_the_end(pad):
        return None
    rows = shape_of(pad.operands[0])[0]
    return rows if rows < shape_of(value)[0] else None


def _without_padding(value: SsaValue) -> SsaValue:
    maker = ir.OpResult(value).owner
    before: SsaValue = maker.operands[0]
    if maker.name == kinds.PAD:
        return before
    return t.cast(_without_padding(before), element_type(value))


def _readers(value: SsaValue) -> Iterator[ir.Operation]:
    """Yields the ops that read the value or a cast of it."""
    for use in value.uses:
        op = use.owner.operation
        yield from _readers(op.result) if op.name == kinds.CONVERT else [op]


def _replace_cuts(padded: SsaValue, rows: SsaValue) -> None:
    for op in [use.owner for use in padded.uses]:
        if op.name == kinds.CONVERT:
            _replace_cuts(op.result, t.cast(rows, element_type(op.result)))
        else:
            op.result.replace_all_uses_with(rows)


def _cuts_to(op: ir.Operation, rows: int) -> bool:
    """The gradient of a pad is a pad by a negative amount."""
    is_cut = op.name in (kinds.PAD, kinds.SLICE) and _changes_only_the_end(op)
    return is_cut and shape_of(op.result)[0] == rows


def _changes_only_the_end(op: ir.Operation) -> bool:
    """Whether a pad or a slice of a matrix only adds or drops last rows."""
    if op.name == kinds.PAD:
        is_plain = not any(integers(op, "edge_padding_low") + integers(op, "interior_padding"))
    else:
        is_plain = not any(integers(op, "start_indices")) and set(integers(op, "strides")) == {1}
    return is_plain and shape_of(op.result)[1:] == shape_of(op.operands[0])[1:]
