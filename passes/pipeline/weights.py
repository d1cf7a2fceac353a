"""Casting weights before the pipeline, so that they are gathered and held in the narrower type.

A layer reads a row of an f32 stack, and casts it to bf16. In a pipeline, every tick would repeat
that, and the stage would hold its gathered weights in f32. So the cast moves to the whole stack:

    convert(transpose(stack[i]))    ->    transpose(convert(stack)[i])
"""

from collections.abc import Collection, Iterator, Sequence

from tenzr_mlir.ir.bindings import SsaValue, ir
from tenzr_mlir.ir.op_kinds import BARRIER, CONSTRAINT, CONVERT, RESHAPE, TRANSPOSE
from tenzr_mlir.ir.values import element_type
from tenzr_mlir.model.guards import with_element_type
from tenzr_mlir.passes.microbatching import loop_ops
from tenzr_mlir.support.reachable import reachable

VIEWS = (CONSTRAINT, RESHAPE, TRANSPOSE)


def narrowed(
    stack: SsaValue,
    rows: Sequence[SsaValue],
    kept: Collection[SsaValue],
    dead: Collection[SsaValue],
) -> SsaValue:
    """Returns the stack in the type that all its rows are cast to, and gives the rows that type.

    Args:
        kept: Values that must keep their types, since the pipeline stores them.
        dead: The results of ops that will not be copied.
    """
    views = list(reachable(rows, _views_of))
    users = (use.owner.operation for view in views for use in view.uses)
    readers = [op for op in users if op.name not in (*VIEWS, BARRIER)]
    readers = [op for op in readers if not len(op.results) or op.results[0] not in dead]
    types = {element_type(op.result) if op.name == CONVERT else None for op in readers}
    if len(types) != 1 or any(view in kept for view in views):
        return stack
    if (type := types.pop()) is None or not is_narrower(type, element_type(stack)):
        return stack
    for view in views:
        view.set_type(with_element_type(view, type))
    return loop_ops.convert(stack, type)


def is_narrower(type: ir.Type, other: ir.Type) -> bool:
    are_floats = isinstance(type, ir.FloatType) and isinstance(other, ir.FloatType)
    return are_floats and ir.FloatType(type).width < ir.FloatType(other).width


def _views_of(value: SsaValue) -> Iterator[SsaValue]:
    for use in value.uses:
        if use.owner.name in (*VIEWS, BARRIER):
            yield use.owner.results[use.operand_number]
