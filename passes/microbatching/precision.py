"""Keeping a sum of partial results as accurate as the source's single reduction.

A matmul with an f16 result adds up in f32, and rounds once. If each microbatch rounded its own
part, small parts would underflow to zero, and large parts that cancel would overflow. So such
partial results are *widened*: they are computed in f32, and the total is rounded after the loop.

    g = dot(x, dy) : f16       ->       g += dot(x[m::count], dy[m::count]) : f32
                                        g = convert(g) : f16

A bf16 reduction keeps its type, because bf16 has the range of f32. Rounding its parts costs as much
accuracy as rounding each device's part does, and widening them would double their traffic.
That does not hold for a sum that devices reduce only once, after the loop, as a head's gradient is.
"""

from tenzr_mlir.graph.constants import is_uninitialized, is_zero
from tenzr_mlir.graph.graph import Value
from tenzr_mlir.graph.op_table import moved_operands
from tenzr_mlir.graph.ops.attributes import IDEMPOTENT_COMBINERS
from tenzr_mlir.ir.bindings import ir
from tenzr_mlir.ir.op_kinds import ADD, CONVERT
from tenzr_mlir.passes.microbatching.labels import Labeling, Partial


def is_narrow(value: Value) -> bool:
    return isinstance(value.element_type, ir.FloatType) and value.element_type.width < 32


def has_range_of_f32(value: Value) -> bool:
    return value.dtype in ("bf16", "f32")


def can_cast_parts(source: Value, result: Value, label: Partial) -> bool:
    """Returns whether casting each part, and then combining them, gives the cast of the total.

    That holds up to rounding for a float of at least 16 bits, provided that it is widened.
    """
    if source.dtype == result.dtype:
        return True
    if not isinstance(result.element_type, ir.FloatType) or result.element_type.width < 16:
        return False
    if isinstance(source.element_type, ir.FloatType):
        return result.element_bytes > source.element_bytes or not _is_read_unrounded(source)
    # A count cannot wrap around, as another sum of integers may.
    cast = label.reduction.operands[0].producer
    is_count = cast is not None and cast.kind == CONVERT and cast.operands[0].dtype == "i1"
    return is_count and label.combiner == ADD and source.dtype in ("i32", "i64")


def _is_read_unrounded(value: Value) -> bool:
    """Another reader could observe the rounding, as the residual `g - f32(f16(g))` does."""
    while len(value.uses) == 1 and value.producer and moved_operands(value.producer) == {0}:
        value = value.producer.operands[0]
    return len(value.uses) > 1


def values_to_widen(labeling: Labeling) -> set[Value]:
    """Returns the narrow partial results that must be computed in f32.

    Raises:
        TenzrError: One is the result of a kernel, whose types cannot change.
    """

    def is_narrow_sum(value: Value) -> bool:
        label = labeling.labels.get(value)
        is_exact = not isinstance(label, Partial) or label.combiner in IDEMPOTENT_COMBINERS
        return is_narrow(value) and not is_exact

    def is_cast(value: Value) -> bool:
        parts = filter(labeling.is_partial, value.producers[0].operands)
        return any(part.dtype != value.dtype for part in parts)

    pending = list(filter(is_narrow_sum, labeling.labels))
    if not labeling.kind.widens_bf16:
        pending = [value for value in pending if not has_range_of_f32(value) or is_cast(value)]
    refusals = labeling.kind.refusals
    widened: set[Value] = set()
    while pending:
        value = pending.pop()
        if value not in widened:
            widened.add(value)
            if value.producers[0].kernel:
                problem = f"sums over {refusals.whole} in {value.dtype}, so its parts may overflow."
                raise refusals.of(value.producers[0], problem)
            pending += (r for user, _ in value.uses for r in user.results if is_narrow_sum(r))
    return widened


def skipped_rounding(value: Value, labeling: Labeling) -> list[Value]:
    """Returns the values of one narrow type that the source's total has been on its way here.

    A scan may cast each layer's f16 gradient to f32 and stack it. What leaves the loop is then f32,
    but in the source it has been rounded to f16. That can be repeated on the accumulated total if
    the ops after the cast only move elements.
    """
    narrow = []
    pending, seen = [value], {value}
    while pending:
        part = pending.pop()
        if not labeling.is_partial(part):
            if not (is_zero(part) or is_uninitialized(part)):
                return []
        elif is_narrow(part):
            narrow.append(part)
        else:
            for op in part.producers:
                positions = {0} if op.kind == CONVERT else moved_operands(op)
                if not positions:
                    return []
                sources = {op.operands[position] for position in positions} - seen
                seen |= sources
                pending += sources
    return narrow if len({part.dtype for part in narrow}) == 1 else []
