"""Telling, with no op graph, whether a module may have a ragged dot. Most have none."""

from tenzr_mlir.ir import op_kinds as kinds
from tenzr_mlir.ir.bindings import ir
from tenzr_mlir.ir.op_index import OpIndex
from tenzr_mlir.ir.ops import attribute_value
from tenzr_mlir.ir.values import before, defining_op, shape_of

AND = "stablehlo.and"
DENSE = "stablehlo.dot_general"
"""The kind of op that a ragged dot is in an export for the CPU."""


def may_have_experts(op_index: OpIndex) -> bool:
    native = op_index.of_kind(kinds.COMPOSITE, kinds.RAGGED_DOT)
    return any(map(is_ragged_dot, native)) or may_have_dense_form(op_index)


def is_ragged_dot(op: ir.Operation) -> bool:
    return kinds.RAGGED_DOT in (op.name, attribute_value(op, "name"))


def may_have_dense_form(op_index: OpIndex) -> bool:
    """Looks for a dot of masked rows, and a cumulative sum."""
    if not op_index.kinds >= {AND, kinds.REDUCE_WINDOW}:
        return False
    return any(map(_has_masked_rows, op_index.of_kind(DENSE)))


def _has_masked_rows(dot: ir.Operation) -> bool:
    select = defining_op(before(dot.operands[0], *kinds.CONSTRAINTS), kinds.SELECT)
    if select is None or len(shape_of(select.result)) != 3:
        return False
    return defining_op(before(select.operands[0], *kinds.CONSTRAINTS), AND) is not None
