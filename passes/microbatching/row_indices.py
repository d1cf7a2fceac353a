"""Recognizing indices with which each example looks up its own row.

    log_probabilities[jnp.arange(batch), labels]

is a gather that indexes the batch, and its gradient is a scatter that does. Both can be split,
since the first column of the indices is an iota. JAX only wraps negative indices, broadcasts the
columns and concatenates them.
"""

import math

from tenzr_mlir.ir.bindings import ir, stablehlo
from tenzr_mlir.ir.builders import CONSTANT
from tenzr_mlir.ir.ops import attribute, attribute_value
from tenzr_mlir.model.call_graph import MANUAL
from tenzr_mlir.passes.microbatching import op_kinds as kinds
from tenzr_mlir.passes.microbatching.op_tree import Node, Value

_KEEPS_ZEROS = kinds.IDENTITIES | {kinds.BROADCAST, kinds.CONVERT, kinds.RESHAPE}


def counts_rows(indices: Value, vector_dim: int, column: int, dim: int) -> bool:
    """Returns whether that column of the indices is 0, 1, 2, ... along `dim`."""
    node = _maker(indices)
    if node and node.kind == "stablehlo.concatenate":
        if attribute_value(node.op, "dimension") != vector_dim:
            return False
        columns = [each for each in node.operands for _ in range(each.shape[vector_dim])]
        return _is_iota(columns[column], dim)
    return _is_iota(indices, dim)


def is_zero(value: Value) -> bool:
    while (node := _maker(value)) and node.kind in _KEEPS_ZEROS:
        value = node.operands[0]
    splat = splat_of(value)
    return isinstance(splat, ir.IntegerAttr | ir.FloatAttr | ir.BoolAttr) and not splat.value


def splat_of(value: Value) -> ir.Attribute | None:
    """Returns the element of a constant whose elements are all the same, or else None."""
    is_real = isinstance(value.element, ir.IntegerType | ir.FloatType)  # the bindings read no other
    if not is_real or value.producer is None or value.producer.kind != CONSTANT:
        return None
    data = attribute(value.producer.op, "value")
    is_splat = isinstance(data, ir.DenseElementsAttr) and data.is_splat
    return data.get_splat_value() if is_splat else None


def _is_iota(value: Value, dim: int) -> bool:
    node, element = _maker(value), value.element
    if node is None or not isinstance(element, ir.IntegerType) or element.width < 32:
        return False
    if node.kind == kinds.IOTA:
        return bool(attribute_value(node.op, "iota_dimension") == dim)
    if node.kind == kinds.CONVERT:
        return _is_iota(node.operands[0], dim)
    if node.kind == "stablehlo.select":
        return _is_negative(node.operands[0], dim) and _is_iota(node.operands[2], dim)
    if node.kind not in (kinds.BROADCAST, kinds.RESHAPE):
        return False
    source = node.operands[0]
    if node.kind == kinds.BROADCAST:
        same = [n for n, to in enumerate(attribute(node.op, "broadcast_dimensions")) if to == dim]
    else:
        before = math.prod(value.shape[:dim])
        same = [n for n in range(len(source.shape)) if math.prod(source.shape[:n]) == before]
    return any(source.shape[n] == value.shape[dim] and _is_iota(source, n) for n in same)


def _is_negative(predicate: Value, dim: int) -> bool:
    """Returns whether the predicate asks if an iota is below zero, which it never is."""
    if (node := _maker(predicate)) is None or node.kind != "stablehlo.compare":
        return False
    direction = stablehlo.ComparisonDirectionAttr(attribute(node.op, "comparison_direction")).value
    return direction == "LT" and _is_iota(node.operands[0], dim) and is_zero(node.operands[1])


def _maker(value: Value) -> Node | None:
    """Returns the op that computes the value, looking through copies and unchanged carries."""
    while True:
        if value.edge is not None:
            sources = [use for use in value.edge.sources if use.value not in value.edge.targets]
            if len(sources) != 1 or _is_resharded(sources[0].node):
                return None
            value = sources[0].value
        elif value.producer is not None and value.producer.kind in kinds.IDENTITIES:
            value = value.producer.operands[0]
        else:
            return value.producer


def _is_resharded(user: Node) -> bool:
    """Returns whether the op enters or leaves a manual computation, where positions change."""
    return MANUAL in (user.kind, user.parent.kind if user.parent and not user.results else None)
