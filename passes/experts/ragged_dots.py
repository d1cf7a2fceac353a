"""Giving every ragged dot the one form of `graph/ops/grouped_dots.py`, and writing one back.

For an accelerator, JAX exports a CHLO op or a composite of it. For the CPU it has already written
the dense product, in which each expert sees all rows, with those of the others set to zero:

    ends = cumsum(sizes)
    masked = where((ends - sizes <= row) & (row < ends), broadcast(x), 0)     [experts, rows, k]
    dot_general(masked, w)
"""

from collections.abc import Iterator, Sequence
from typing import Any

from jaxlib.mlir.dialects import chlo

from tenzr_mlir.factors.sharding_rule import RULE_ATTRIBUTE, rule_to_attribute
from tenzr_mlir.graph.constants import is_zero
from tenzr_mlir.graph.editing import EditableStep
from tenzr_mlir.graph.graph import Op, Value
from tenzr_mlir.graph.ops.attributes import comparison_direction, integers, stated_attributes
from tenzr_mlir.graph.ops.grouped_dots import CONFIG, DotForm, ragged_dot_rule, ragged_numbers
from tenzr_mlir.ir import op_kinds as kinds
from tenzr_mlir.ir.bindings import SsaValue, ir, stablehlo
from tenzr_mlir.ir.op_index import OpIndex
from tenzr_mlir.ir.ops import attribute, attribute_value, bypass
from tenzr_mlir.ir.values import shape_of
from tenzr_mlir.model.model import FRONTEND_ATTRIBUTES
from tenzr_mlir.passes.experts.counts import sizes_before_ends, sizes_before_starts
from tenzr_mlir.passes.experts.detection import AND, DENSE, is_ragged_dot
from tenzr_mlir.passes.experts.indices import maker_of

_DEFAULT_PRECISION = ("DEFAULT", "DEFAULT")


def native_ragged_dots(op_index: OpIndex) -> Iterator[tuple[ir.Operation, DotForm]]:
    """Yields the ragged dots of an accelerator's export that have matrices for operands."""
    for op in filter(is_ragged_dot, op_index.of_kind(kinds.COMPOSITE, kinds.RAGGED_DOT)):
        stated = stated_attributes(op)
        numbers = ragged_numbers(stated)
        *_, summed, _, groups = numbers
        precision = _precision(stated.get("precision_config"), chlo)
        form = DotForm(next(iter(groups), -1), next(iter(summed), -1), precision, op.name)
        ranks = [len(shape_of(operand)) for operand in op.operands]
        if numbers == form.ragged_numbers and ranks == [2, 2 if form.is_gradient else 3, 1]:
            yield op, form


def raise_native(op: ir.Operation, form: DotForm) -> None:
    bypass(op, [grouped_dot(kinds.RAGGED_DOT, op, form, list(op.operands))])


def raise_dense(step: EditableStep) -> None:
    """Replaces each dense form. Its masks are left as dead code."""
    raised = []
    for op in step.graph.ops:
        if op.kind == DENSE and (found := _read_dense(op)):
            form, operands = found
            values = [step.ssa_of(operand, op.region) for operand in operands]
            raised.append((op.node.op, grouped_dot(kinds.RAGGED_DOT, op.node.op, form, values)))
    for dot, result in raised:  # last, since one dot's result may be the rows of the next
        bypass(dot, [result])


def grouped_dot(
    target: str,
    like: ir.Operation,
    form: DotForm,
    operands: Sequence[SsaValue],
    type: ir.Type | None = None,
) -> SsaValue:
    """Inserts a ragged dot or an expert dot before an op, whose type is the default."""
    lhs, rhs, last = map(shape_of, operands)
    if target == kinds.RAGGED_DOT:
        rule = ragged_dot_rule(form.ragged_numbers, lhs, rhs, last)
    else:
        experts = shape_of(like.result)[0] if form.is_gradient else rhs[form.group]
        rule = form.expert_dot_rule(lhs, rhs, experts)
    with like.context, like.location, ir.InsertionPoint(like):
        attributes = _tags(like) | {
            "call_target_name": ir.StringAttr.get(target),
            CONFIG: form.to_attribute(),
            RULE_ATTRIBUTE: rule_to_attribute(rule, like.context),
        }
        types = [like.result.type if type is None else type]
        call = ir.Operation.create(kinds.CUSTOM_CALL, types, operands, attributes)
    return call.result


def native_ragged_dot(
    type: ir.Type, form: DotForm, operands: Sequence[SsaValue], like: ir.Operation
) -> SsaValue:
    """Inserts the op that XLA knows, with the frontend attributes of `like`."""
    numbers: Any = chlo.RaggedDotDimensionNumbers
    attributes = _tags(like) | {
        "ragged_dot_dimension_numbers": numbers.get(*form.ragged_numbers),
        "precision_config": ir.ArrayAttr.get([chlo.PrecisionAttr.get(p) for p in form.precision]),
    }
    return ir.Operation.create(kinds.RAGGED_DOT, [type], operands, attributes).result


def _tags(op: ir.Operation) -> dict[str, Any]:
    """MaxText gives a ragged dot its tiling so."""
    tags = attribute(op, FRONTEND_ATTRIBUTES)
    return {} if tags is None else {FRONTEND_ATTRIBUTES: tags}


def _precision(stated: Any, dialect: Any) -> tuple[str, ...]:
    named = (p if isinstance(p, ir.StringAttr) else dialect.PrecisionAttr(p) for p in stated or ())
    return tuple(operand.value for operand in named) or _DEFAULT_PRECISION


def _read_dense(dot: Op) -> tuple[DotForm, list[Value]] | None:
    masked = _unmasked(dot.operands[0])
    if masked is None or "algorithm" in dot.node.op.attributes:
        return None
    rows, sizes = masked
    numbers = stablehlo.DotDimensionNumbers(attribute(dot.node.op, "dot_dimension_numbers"))
    precision = _precision(attribute(dot.node.op, "precision_config"), stablehlo)
    batch = numbers.lhs_batching_dimensions, numbers.rhs_batching_dimensions
    summed = numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions
    if batch == ([], []) and summed[0] == [2, 0] and len(dot.operands[1].shape) == 3:
        contracted, group = summed[1]
        return DotForm(group, contracted, precision, DENSE), [rows, dot.operands[1], sizes]
    other = _unmasked(dot.operands[1])
    if batch == ([0], [0]) and summed == ([1], [1]) and other and other[1] is sizes:
        return DotForm(-1, 0, precision, DENSE), [rows, other[0], sizes]
    return None


def _unmasked(masked: Value) -> tuple[Value, Value] | None:
    """Returns the rows and the group sizes behind a value of [experts, rows, features]."""
    select = maker_of(masked, kinds.SELECT)
    if select is None or len(masked.shape) != 3 or not is_zero(select.operands[2]):
        return None
    both, rows = maker_of(select.operands[0], AND), _before_broadcast(select.operands[1], [1, 2])
    if both is None or rows is None:
        return None
    starts, ends = _bound(both.operands[0], "LE", 0), _bound(both.operands[1], "LT", 1)
    sizes = ends and sizes_before_ends(ends)
    return (rows, sizes) if sizes and starts and sizes_before_starts(starts) is sizes else None


def _bound(comparison: Value, direction: str, position: int) -> Value | None:
    """Returns the vector, at this position, with which the rows' numbers are compared."""
    op = maker_of(comparison, kinds.COMPARE)
    if op is None or comparison_direction(op.node.op) != direction:
        return None
    iota = maker_of(op.operands[1 - position], kinds.IOTA)
    is_row_number = iota and attribute_value(iota.node.op, "iota_dimension") == 1
    return _before_broadcast(op.operands[position], [0]) if is_row_number else None


def _before_broadcast(value: Value, dims: list[int]) -> Value | None:
    op = maker_of(value, kinds.BROADCAST)
    if op is None or integers(op.node.op, "broadcast_dimensions") != dims:
        return None
    return op.operands[0] if op.operands[0].shape == tuple(value.shape[n] for n in dims) else None
