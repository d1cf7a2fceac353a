"""Which ops commute with a reduction over the batch, and so can work on partial results.

The transpose of a sum is the sum of the transposes. So a scan's backward pass may transpose one
microbatch's weight gradient and write it into its stack, and the stacks are added up afterwards.
"""

from collections.abc import Set

from tenzr_mlir.ir.bindings import ir
from tenzr_mlir.passes.microbatching import op_kinds as kinds
from tenzr_mlir.passes.microbatching.op_kinds import stablehlo_ops
from tenzr_mlir.passes.microbatching.op_tree import Node, Value

SUM, PRODUCT = "stablehlo.add", "stablehlo.multiply"
IDEMPOTENT = stablehlo_ops("maximum minimum and or")
"""With these combiners, a value that every trip contributes still counts once."""

# The ops that only move or select elements, and the operands that those elements come from.
_MOVES = {
    **dict.fromkeys(kinds.IDENTITIES | kinds.MOVING_COLLECTIVES, (0,)),
    **dict.fromkeys(
        stablehlo_ops("broadcast_in_dim dynamic_slice gather reshape reverse slice transpose"), (0,)
    ),
    **dict.fromkeys(stablehlo_ops("dynamic_update_slice pad"), (0, 1)),
    "stablehlo.select": (1, 2),
}
_ADDITIVE = stablehlo_ops("subtract negate real imag complex")
_COMBINED_OPERANDS = {
    "stablehlo.reduce": (0, 1),
    kinds.SCATTER: (0, 2),
    **dict.fromkeys(kinds.REDUCING_COLLECTIVES, (0,)),
}


def combiner_of(node: Node) -> str | None:
    """Returns the op that a reduce or a scatter combines with, if the loop can accumulate by it."""
    block = node.blocks[0]
    returned, *others = block.nodes[-1].operands
    op = returned.producer
    if others or op is None or set(op.operands) != set(block.arguments):
        return None
    is_ordered = not isinstance(returned.element, ir.ComplexType)
    return op.kind if op.kind in (SUM, PRODUCT) or (op.kind in IDEMPOTENT and is_ordered) else None


def linear_operands(node: Node, partial: Set[int], combiner: str) -> Set[int] | None:
    """Returns the operands that must be partial for the op's result to be, or None if it cannot.

    Args:
        node: An op that reads no rows of the batch.
        partial: The positions of its operands that are partial already.
        combiner: How those are combined.
    """
    if len(node.results) != 1:
        return None
    found = _candidates(node, partial, combiner)
    return found if partial <= found else None


def _candidates(node: Node, partial: Set[int], combiner: str) -> set[int]:
    kind, every = node.kind, set(range(len(node.operands)))
    if kind in _MOVES:
        return set(_MOVES[kind])
    if kind in (combiner, "stablehlo.concatenate"):
        return every
    if kind in _COMBINED_OPERANDS and combiner_of(node) == combiner:
        return set(_COMBINED_OPERANDS[kind])
    if kind == kinds.CONVERT:
        return every if _only_rounds(node.operands[0], node.results[0], combiner) else set()
    if combiner != SUM:
        return set()
    if kind in _ADDITIVE:
        return every
    if kind == "stablehlo.divide" and not isinstance(node.results[0].element, ir.IntegerType):
        return {0}
    if kind == PRODUCT or kind in kinds.CONTRACTIONS:
        position = min(partial)
        is_cast = node.operands[position].element != node.results[0].element
        if not is_cast or _only_rounds(node.operands[position], node.results[0], SUM):
            return {position}
    return set()


def _only_rounds(source: Value, result: Value, combiner: str) -> bool:
    """Returns whether a cast changes a value by no more than another order of sums may."""
    if source.element == result.element:
        return True
    if not isinstance(result.element, ir.FloatType) or result.element.width < 16:
        return False
    if isinstance(own := source.element, ir.IntegerType):  # a count, which does not wrap around
        return combiner == SUM and own.width >= 32 and not own.is_unsigned
    return isinstance(own, ir.FloatType)
