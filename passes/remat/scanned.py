"""Giving a pair of scans a new cut.

The forward scan gets a new stack for each saved value. The backward scan's body starts by taking a
row of each and recomputing the rest. It captures the stacks and the weights from outside, so its
own carries stay as they are. The old stacks are then dead.
"""

from typing import Any

from tenzr_mlir.graph.editing import EditableStep, set_operand
from tenzr_mlir.graph.graph import Op, Value, enclosing_loops
from tenzr_mlir.ir.bindings import SsaValue, ir, sdy
from tenzr_mlir.ir.builders import splat
from tenzr_mlir.ir.op_kinds import (
    BROADCAST,
    CONSTANT,
    CONSTRAINT,
    CONVERT,
    DYNAMIC_SLICE,
    RESHAPE,
    UPDATE_SLICE,
)
from tenzr_mlir.ir.ops import attribute, call_target, loop_body, terminator
from tenzr_mlir.ir.values import defining_op, element_type, shape_of
from tenzr_mlir.model.shardings import RULE_RECORD
from tenzr_mlir.passes.remat.cloning import ForwardPass, clone, mark, remove_barriers
from tenzr_mlir.passes.remat.dead_code import rebuilt
from tenzr_mlir.structure.residuals.cut import Cut, RematRegion, constraint_on
from tenzr_mlir.structure.residuals.primals import Primal
from tenzr_mlir.structure.residuals.scans import Scan


def recut_scans(step: EditableStep, region: RematRegion, cut: Cut) -> None:
    forward, backward = region.forward, region.backward
    assert forward is not None and backward is not None
    values = ForwardPass(step, region)
    values.provide(cut.saved)
    # A stack that the model returns, or that another scan reads, is there anyway.
    shared = {p: region.kept[p] for p in cut.saved if _has_other_users(region, p)}
    new = {primal: values[primal] for primal in cut.saved if primal not in shared}
    with forward.loop.owner.op.location:
        stacks = _add_stacks(step, forward, new)
    stacks |= {primal: step.ssa_of(stack, forward.loop.outer) for primal, stack in shared.items()}

    loop = backward.loop.owner.op
    with loop.location, ir.InsertionPoint(loop_body(loop).operations[0]) as start:
        counter = step.ssa_of(backward.counters[0], backward.loop)
        last = _scalar(element_type(counter), region.trips - 1)
        iteration = _create("stablehlo.subtract", counter.type, last, counter)
        made = {p: _pinned(_row(stack, iteration), p) for p, stack in stacks.items()}
        operands = (primal for maker in cut.recomputed for primal in maker.operands.values())
        for primal in dict.fromkeys((*region.needed, *operands)):
            if primal.maker is None and primal.is_free:
                is_counter = primal.value in forward.counters
                made[primal] = iteration if is_counter else _captured(values[primal])
        for computation in cut.recomputed:
            made = clone(step, computation, made, start) | made
    for read in region.reads:
        set_operand(read.use, made[read.primal])
    remove_barriers(region)


def _has_other_users(region: RematRegion, primal: Primal) -> bool:
    """Returns whether a stack has the primal for its rows, in order, and outlives the rewrite."""
    assert region.forward is not None and region.backward is not None
    stack, pair = region.kept.get(primal), {region.forward.loop, region.backward.loop}
    if stack is None or stack.shape != (region.trips, *primal.value.shape):
        return False

    def is_in_pair(op: Op) -> bool:
        is_entry = any(op.node is loop.owner for loop in pair)
        return is_entry or not pair.isdisjoint(enclosing_loops(op.loop))

    is_in_order = region.forward.stacks[stack].operands[2] in region.forward.counters
    return is_in_order and not all(is_in_pair(op) for op, _ in stack.uses)


def _add_stacks(
    step: EditableStep, scan: Scan, rows: dict[Primal, SsaValue]
) -> dict[Primal, SsaValue]:
    """Makes the scan stack these values too, and returns the stacks."""
    node = scan.loop.owner
    counter, end = step.ssa_of(scan.counters[0], scan.loop), terminator(loop_body(node.op))
    empty, written = [], []
    for primal, row in rows.items():
        shape = shape_of(row)
        with ir.InsertionPoint(node.op):
            empty.append(_pinned(_empty_stack(scan, shape, element_type(row)), primal))
        type = empty[-1].type
        node.op.regions[0].blocks[0].add_argument(type, node.op.location)
        stack = loop_body(node.op).add_argument(type, node.op.location)
        with ir.InsertionPoint(end):
            update = _create(RESHAPE, _tensor((1, *shape), element_type(row)), row)
            starts = _starts(counter, len(shape))
            written.append(_pinned(_create(UPDATE_SLICE, type, stack, update, *starts), primal))
    count = len(node.op.operands)
    rebuilt(end, range(count), written)
    node.op = rebuilt(node.op, range(count), empty)
    return dict(zip(rows, node.op.results[count:], strict=True))


def _empty_stack(scan: Scan, shape: tuple[int, ...], element: Any) -> SsaValue:
    """On a platform for which JAX leaves a scan's stacks uninitialized, so does this."""
    type = _tensor((scan.loop.trip_count or 0, *shape), element)
    for stack in scan.stacks:
        maker = stack.producers[0].operands[0].producer
        if maker and call_target(maker.node.op) == "AllocateBuffer":
            names = ("call_target_name", "api_version", "backend_config", "mhlo.backend_config")
            stated = {name: attribute(maker.node.op, name) for name in names}
            return _create(
                maker.node.kind, type, **{k: v for k, v in stated.items() if v is not None}
            )
    dims = ir.DenseI64ArrayAttr.get([])
    return _create(BROADCAST, type, _scalar(element, 0), broadcast_dimensions=dims)


def _row(stack: SsaValue, index: SsaValue) -> SsaValue:
    shape, element = shape_of(stack)[1:], element_type(stack)
    starts, sizes = _starts(index, len(shape)), ir.DenseI64ArrayAttr.get([1, *shape])
    row = _create(DYNAMIC_SLICE, _tensor((1, *shape), element), stack, *starts, slice_sizes=sizes)
    return _create(RESHAPE, _tensor(shape, element), row)


def _pinned(value: SsaValue, primal: Primal) -> SsaValue:
    """Constrains a stack of the primal, or a row of one, as the primal is constrained.

    Shardy might else give the stack the sharding of a later constraint in the backward pass. XLA
    would then reshard the whole stack in every iteration.
    """
    constraint = constraint_on(primal) or _constraint_after(primal.value)
    if constraint is None:
        return value
    stated = sdy.TensorShardingAttr(attribute(constraint.node.op, "sharding"))
    if stated.unreduced_axes:
        return value
    leading = len(shape_of(value)) - len(primal.value.shape)
    dims = [sdy.DimensionShardingAttr.get(axes=[], is_closed=True)] * leading
    sharding = sdy.TensorShardingAttr.get(
        mesh_or_ref=stated.mesh_or_ref,
        dimension_shardings=[*dims, *stated.dimension_shardings],
        replicated_axes=stated.replicated_axes,
    )
    rule = attribute(constraint.node.op, RULE_RECORD)
    records = {} if rule is None else {RULE_RECORD: rule}
    return _create(CONSTRAINT, value.type, value, sharding=sharding, **records)


def _constraint_after(value: Value) -> Op | None:
    """Shardy gives a value the sharding of a constraint that is its only user."""
    users = [op for op, _ in value.uses]
    return users[0] if len(users) == 1 and users[0].kind == CONSTRAINT else None


def _captured(value: SsaValue) -> SsaValue:
    """JAX hoists broadcasts, such as a mask's, out of a scan. Inside it they take no memory."""
    if (broadcast := defining_op(value, BROADCAST)) is None:
        return value
    operand = _captured(broadcast.operands[0])
    copy = broadcast.clone(ip=ir.InsertionPoint.current).operation
    copy.operands[0] = operand
    mark(copy)
    return copy.result


def _starts(index: SsaValue, rank: int) -> list[SsaValue]:
    return [index, *[_scalar(element_type(index), 0)] * rank]


def _scalar(element: Any, number: int) -> SsaValue:
    type = _tensor((), element)
    if isinstance(element, ir.ComplexType):
        return _create(CONVERT, type, _scalar(element.element_type, number))
    return _create(CONSTANT, type, value=splat(type, number))


def _tensor(shape: tuple[int, ...], element: ir.Type) -> ir.Type:
    return ir.RankedTensorType.get(list(shape), element)


def _create(kind: str, type: ir.Type, *operands: SsaValue, **attributes: Any) -> SsaValue:
    op = ir.Operation.create(kind, [type], list(operands), attributes).operation
    mark(op)
    return op.result
