"""Taking out the sorts that a proof allows, and making expert dots of their ragged dots."""

import math

from tenzr_mlir.graph.constants import is_zero
from tenzr_mlir.graph.editing import EditableStep
from tenzr_mlir.graph.graph import Op, Region, enclosing_regions
from tenzr_mlir.graph.ops.grouped_dots import DotForm
from tenzr_mlir.ir.bindings import SsaValue, ir
from tenzr_mlir.ir.op_kinds import COMPARE, EXPERT_DOT, GATHER, RAGGED_DOT
from tenzr_mlir.ir.ops import loop_body, terminator
from tenzr_mlir.ir.values import element_type, shape_of
from tenzr_mlir.passes.experts import tensors as t
from tenzr_mlir.passes.experts.counts import is_assignment
from tenzr_mlir.passes.experts.equal_values import EqualValues
from tenzr_mlir.passes.experts.lookups import Repetition
from tenzr_mlir.passes.experts.proof import Proof, Route
from tenzr_mlir.passes.experts.ragged_dots import grouped_dot
from tenzr_mlir.passes.remat.dead_code import rebuilt
from tenzr_mlir.structure.residuals.scans import Scan


def unsort(step: EditableStep, equal: EqualValues, proof: Proof) -> None:
    """Replaces the uses of each op that changes. The old ops are left as dead code."""
    experts = _Experts(step, equal)
    for op in step.graph.ops:
        mlir = op.node.op
        for position, value in enumerate(op.results):
            if value in proof.copies:
                mlir.results[position].replace_all_uses_with(mlir.operands[proof.copies[value]])
        if repetition := proof.repetitions.get(op):
            with mlir.location, ir.InsertionPoint(mlir):
                build = _repeated if op.kind == GATHER else _summed
                mlir.result.replace_all_uses_with(build(op, repetition))
        elif (route := proof.routes.get(op)) and op.kind == RAGGED_DOT:
            operands = [*list(mlir.operands)[:2], experts.of(route, op)]
            dot = grouped_dot(EXPERT_DOT, mlir, DotForm.of(mlir), operands)
            mlir.result.replace_all_uses_with(dot)
        elif route:
            old, keys = step.ssa_of(op.results[0], op.region), experts.of(route, op)
            maker = ir.OpResult(old).owner
            with maker.location, ir.InsertionPoint(maker):
                old.replace_all_uses_with(_from_experts(op, old, keys, route.experts))


def _from_experts(op: Op, old: SsaValue, experts: SsaValue, count: int) -> SsaValue:
    """Returns whether each row is in a group, or else the number of its group from 1."""
    if op.kind == COMPARE:
        return t.spread(t.holds(experts, "LT", count), shape_of(old), 0)
    # `jnp.repeat` gives the last group the rows that belong to none.
    return t.cast(t.apply("add", t.apply("minimum", experts, count - 1), 1), element_type(old))


def _repeated(gather: Op, repetition: Repetition) -> SsaValue:
    table, shape = gather.node.op.operands[0], gather.results[0].shape
    rows, times, is_tiled = repetition
    if times == 1:
        return t.view(table, *shape)
    row = _row_shape(shape_of(table), rows)
    leading, dim = ((times, rows), 1) if is_tiled else ((rows, times), 0)
    copies = t.spread(t.view(table, rows, *row), (*leading, *row), dim, *range(2, 2 + len(row)))
    return t.view(copies, *shape)


def _summed(scatter: Op, repetition: Repetition) -> SsaValue:
    table, _, updates = scatter.node.op.operands
    rows, times, is_tiled = repetition
    if times > 1:
        leading, dim = ((times, rows), 0) if is_tiled else ((rows, times), 1)
        updates = t.total(t.view(updates, *leading, *_row_shape(shape_of(table), rows)), dim)
    updates = t.view(updates, *shape_of(table))
    if is_assignment(scatter) or is_zero(scatter.operands[0]):
        return updates
    return t.apply("add", table, updates)


def _row_shape(shape: tuple[int, ...], rows: int) -> tuple[int, ...]:
    return next(shape[n:] for n in range(1, len(shape) + 1) if math.prod(shape[:n]) == rows)


class _Experts:
    """Makes the vector of each row's expert, once for each sort and each loop that needs it."""

    def __init__(self, step: EditableStep, equal: EqualValues) -> None:
        self._step, self._equal = step, equal
        self._made: dict[tuple[Route, Region | None], SsaValue] = {}

    def of(self, route: Route, user: Op) -> SsaValue:
        sort = route.sort
        if (route, None) not in self._made:
            with sort.node.op.location, ir.InsertionPoint(sort.node.op):
                self._made[route, None] = _as_experts(sort.node.op.operands[0], route)
        if sort.region in (None, *enclosing_regions(user.region)):
            return self._made[route, None]
        scans = self._equal.scans_between(sort, user)
        assert scans is not None
        if (route, scans[1].loop) not in self._made:
            with sort.node.op.location:
                self._made[route, scans[1].loop] = self._saved(self._made[route, None], *scans)
        return self._made[route, scans[1].loop]

    def _saved(self, experts: SsaValue, forward: Scan, backward: Scan) -> SsaValue:
        """Has the forward scan stack the vector, and returns it as the backward scan reads it."""
        node, trips, (rows,) = forward.loop.owner, forward.loop.trip_count or 0, shape_of(experts)
        with ir.InsertionPoint(node.op):
            empty = t.full((trips, rows), t.i32())
        condition, body = (region.blocks[0] for region in node.op.regions)
        condition.add_argument(empty.type, node.op.location)
        stack, end = body.add_argument(empty.type, node.op.location), terminator(body)
        with ir.InsertionPoint(end):
            counter = self._step.ssa_of(forward.counters[0], forward.loop)
            update = stack, t.view(experts, 1, rows), counter, t.full((), element_type(counter))
            written = t.build("dynamic_update_slice", (trips, rows), t.i32(), *update)
        count = len(node.op.operands)
        rebuilt(end, range(count), [written])
        node.op = rebuilt(node.op, range(count), [empty])
        with ir.InsertionPoint.at_block_begin(loop_body(backward.loop.owner.op)):
            counter = self._step.ssa_of(backward.counters[0], backward.loop)
            last, zero = (t.full((), element_type(counter), n) for n in (trips - 1, 0))
            read = node.op.results[count], t.apply("subtract", last, counter), zero
            sizes = ir.DenseI64ArrayAttr.get([1, rows])
            return t.view(
                t.build("dynamic_slice", (1, rows), t.i32(), *read, slice_sizes=sizes), rows
            )


def _as_experts(keys: SsaValue, route: Route) -> SsaValue:
    """Returns the keys in i32, where any that is too large is still no expert."""
    if route.counts_negatives:
        keys = t.apply("maximum", keys, 0)
    if element_type(keys) != t.i32() and ir.IntegerType(element_type(keys)).width >= 32:
        keys = t.apply("minimum", keys, route.experts)
    return t.cast(keys, t.i32())
