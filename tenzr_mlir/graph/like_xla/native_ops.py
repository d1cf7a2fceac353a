"""Keeping top-k, associative scans and ragged dots as single ops, as XLA does.

A portable module has them as composites, whose decompositions are a sort, a loop over rows, and a
masked dot for every group. XLA has instructions for all three and ignores the decompositions, which
would be sharded and costed quite differently. Here each becomes a custom call with the sharding
rule that XLA gives the instruction. A cumulative sum along the second of two dimensions, with its
initial and its final carry, has the rule

    ([i, j], [i]) -> ([i, j], [i])    with j a permutation factor

and the forward matmul of a mixture of experts has

    ([m, k], [g, k, n], [g]) -> ([m, n])    with k a reduction factor, and m and g never split
"""

from typing import Any

from tenzr_mlir.factors.axes import Shape
from tenzr_mlir.factors.sharding_rule import RULE_ATTRIBUTE, ShardingRule, rule_to_attribute
from tenzr_mlir.graph.ops.attributes import stated_attributes
from tenzr_mlir.graph.ops.grouped_dots import ragged_dot_rule, ragged_numbers
from tenzr_mlir.ir.bindings import ir
from tenzr_mlir.ir.op_kinds import COMPOSITE, RAGGED_DOT, SCAN, TOP_K
from tenzr_mlir.ir.ops import attribute_value, nested_ops
from tenzr_mlir.ir.values import shape_of
from tenzr_mlir.model.shardings import SHARDING


def keep_native_ops(module: ir.Operation) -> None:
    kinds = (COMPOSITE, "chlo.top_k", SCAN, RAGGED_DOT)
    for op in [op for op in nested_ops(module) if op.name in kinds]:
        name = attribute_value(op, "name") if op.name == COMPOSITE else op.name
        stated = stated_attributes(op)
        operands, results = ([*map(shape_of, side)] for side in (op.operands, op.results))
        if name == "chlo.top_k":
            _replace(op, TOP_K, None)  # Shardy knows this target's rule
        elif name == SCAN and (rule := _scan_rule(stated, operands, results)):
            _replace(op, SCAN, rule)
        elif name == RAGGED_DOT:
            _replace(op, RAGGED_DOT, ragged_dot_rule(ragged_numbers(stated), *operands))


def _scan_rule(
    stated: dict[str, Any], operands: list[Shape], results: list[Shape]
) -> ShardingRule | None:
    """Returns the rule of an associative scan whose carries are rows of its inputs, or None."""
    if not getattr(stated.get("is_associative"), "value", False):
        return None
    shape, dim, inputs = operands[0], stated["dimension"].value, len(operands) // 2
    if not operands == results == [shape] * inputs + [shape[:dim] + shape[dim + 1 :]] * inputs:
        return None
    full = tuple((factor,) for factor in range(len(shape)))
    mappings = (full,) * inputs + (full[:dim] + full[dim + 1 :],) * inputs
    return ShardingRule(shape, mappings, mappings, permutation=frozenset([dim]))


def _replace(op: ir.Operation, target: str, rule: ShardingRule | None) -> None:
    attributes: dict[str, Any] = {"call_target_name": ir.StringAttr.get(target, op.context)}
    if rule is not None:
        attributes[RULE_ATTRIBUTE] = rule_to_attribute(rule, op.context)
    if SHARDING in op.attributes:
        attributes[SHARDING] = op.attributes[SHARDING]
    types, at = [result.type for result in op.results], ir.InsertionPoint(op)
    call = ir.Operation.create(
        "stablehlo.custom_call", types, list(op.operands), attributes, loc=op.location, ip=at
    )
    for old, new in zip(op.results, call.results, strict=True):
        old.replace_all_uses_with(new)
    op.erase()
