"""Reading the attributes and the scalar regions of StableHLO ops."""

from collections.abc import Iterator, Sequence
from typing import Any

from tenzr_mlir.ir.bindings import ir, stablehlo
from tenzr_mlir.ir.op_kinds import COMPOSITE, CONSTRAINT
from tenzr_mlir.ir.ops import attribute, blocks, entries, terminator

IDEMPOTENT_COMBINERS = frozenset(
    ("stablehlo.maximum", "stablehlo.minimum", "stablehlo.and", "stablehlo.or")
)
"""Combining a value twice with one of these gives the same result as combining it once."""
_COMBINERS = IDEMPOTENT_COMBINERS | {"stablehlo.add", "stablehlo.multiply"}


def scalar_combiner(op: ir.Operation) -> str | None:
    """Returns the kind of op that a reduce or a scatter combines with, such as "stablehlo.add".

    Returns None unless the region is one associative and commutative op with a known identity.
    """
    body = next(blocks(op))
    returned, *others = terminator(body).operands
    if others or not isinstance(returned, ir.OpResult):
        return None
    combiner = returned.owner.operation
    # JAX constrains the scalar of a `psum` when its `shard_map` leaves some axes automatic.
    if combiner.name == CONSTRAINT and isinstance(combiner.operands[0], ir.OpResult):
        combiner = combiner.operands[0].owner.operation
    reads_both_arguments = set(combiner.operands) == set(body.arguments)
    return combiner.name if combiner.name in _COMBINERS and reads_both_arguments else None


def integers(op: ir.Operation, name: str) -> list[int]:
    """Returns an array attribute as a list, which is empty if the op does not have it."""
    return list(attribute(op, name) or ())


def convolution_numbers(op: ir.Operation) -> Any:
    return stablehlo.ConvDimensionNumbers(attribute(op, "dimension_numbers"))


def gather_numbers(op: ir.Operation) -> Any:
    return stablehlo.GatherDimensionNumbers(attribute(op, "dimension_numbers"))


def scatter_numbers(op: ir.Operation) -> Any:
    return stablehlo.ScatterDimensionNumbers(attribute(op, "scatter_dimension_numbers"))


def comparison_direction(op: ir.Operation) -> str:
    """Returns "LT", "EQ" and so on."""
    return str(stablehlo.ComparisonDirectionAttr(attribute(op, "comparison_direction")).value)


def constant_starts(op: ir.Operation, sizes: Sequence[int]) -> Iterator[int | None]:
    """Yields each offset of a dynamic slice or update of these sizes, or None if it varies."""
    operands, shape = list(op.operands), ir.RankedTensorType(op.operands[0].type).shape
    offsets = operands[len(operands) - len(sizes) :]
    for offset, full_size, size in zip(offsets, shape, sizes, strict=True):
        producer = offset.owner.operation if isinstance(offset, ir.OpResult) else None
        if producer is not None and producer.name.endswith(".constant"):
            yield max(0, min(int(attribute(producer, "value")[0]), full_size - size))
        else:
            yield None


def stated_attributes(op: ir.Operation) -> dict[str, Any]:
    """Returns a CHLO op's attributes, whether it is written as itself or as a composite."""
    return entries(attribute(op, "composite_attributes") if op.name == COMPOSITE else op.attributes)
