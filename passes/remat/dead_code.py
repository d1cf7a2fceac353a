"""Erasing dead code by mark and sweep, with the dead carries of loops and operands of barriers.

MLIR's own passes keep a carry that only feeds itself, which is what an unread stack is.
"""

from collections.abc import Iterable, Mapping, Sequence

from tenzr_mlir.graph.op_table import Category, info_for
from tenzr_mlir.ir.bindings import SsaValue, ir, sdy
from tenzr_mlir.ir.builders import per_value
from tenzr_mlir.ir.calls import REFERRING, callees
from tenzr_mlir.ir.op_kinds import BARRIER, TERMINATORS, WHILE
from tenzr_mlir.ir.ops import (
    attribute_value,
    blocks,
    call_target,
    entries,
    loop_body,
    nested_ops,
    terminator,
)
from tenzr_mlir.ir.values import shape_of
from tenzr_mlir.model.shardings import SHARDING, unpack


def erase_dead_code(
    function: ir.Operation, functions: Mapping[str, ir.Operation], spared: str | None = None
) -> bool:
    """Returns whether there was any. `functions` has the callees, which are left as they are.

    A live loop that has the attribute `spared` keeps all its carries.
    """
    collector = _Collector(functions, spared)
    (body,) = blocks(function)
    collector.mark(body, terminator(body).operands)
    collector.sweep(body)
    return collector.has_erased


def rebuilt(op: ir.Operation, kept: Sequence[int], added: Sequence[SsaValue] = ()) -> ir.Operation:
    """Replaces a loop, a barrier or a terminator by one with those of its operands, and then these.

    A loop's blocks move to the new one, and must already have the right arguments.
    """
    operands = [*(op.operands[position] for position in kept), *added]
    types = [] if op.name in TERMINATORS else [operand.type for operand in operands]
    attributes = entries(op.attributes)
    if types and SHARDING in attributes:
        stated = unpack(attributes[SHARDING])
        shardings = [*(stated[n] for n in kept), *(_open(stated[0], value) for value in added)]
        attributes[SHARDING] = per_value(shardings, op.context)
    at, regions = ir.InsertionPoint(op), len(op.regions)
    new = ir.Operation.create(op.name, types, operands, attributes, None, regions, op.location, at)
    for block, region in zip(list(blocks(op)), new.regions, strict=True):
        block.append_to(region)
    for position, result in zip(kept, new.results, strict=False):
        op.results[position].replace_all_uses_with(result)
    op.erase()
    return new.operation


def _open(like: sdy.TensorShardingAttr, value: SsaValue) -> sdy.TensorShardingAttr:
    dim = sdy.DimensionShardingAttr.get(axes=[], is_closed=False)
    return sdy.TensorShardingAttr.get(like.mesh_or_ref, [dim] * len(shape_of(value)))


class _Collector:
    def __init__(self, functions: Mapping[str, ir.Operation], spared: str | None) -> None:
        self._functions, self._spared = functions, spared
        self._live: set[SsaValue] = set()
        self.has_erased = False

    def mark(self, block: ir.Block, roots: Iterable[SsaValue]) -> None:
        """Marks all that the roots need. Going backwards, each op comes after its users."""
        self._live.update(roots)
        for op in _ops_backwards(block):
            if not self._is_live(op):
                continue
            if op.name == WHILE:
                self._mark_loop(op)
            elif op.name == BARRIER:
                self._live.update(op.operands[position] for position in self._live_positions(op))
            else:
                self._live.update(op.operands[position] for position in range(len(op.operands)))
                for inner in blocks(op) if len(op.regions) else ():
                    self.mark(inner, terminator(inner).operands)

    def _mark_loop(self, loop: ir.Operation) -> None:
        """A live carry makes its next value live, and so maybe others. The set can only grow."""
        condition, body = blocks(loop)
        if self._spared and self._spared in loop.attributes:
            self._live.update(body.arguments)
        self.mark(condition, terminator(condition).operands)
        positions = None
        while positions != (positions := self._live_positions(loop)):
            self.mark(body, (terminator(body).operands[position] for position in positions))
        self._live.update(loop.operands[position] for position in positions)

    def sweep(self, block: ir.Block) -> None:
        for op in _ops_backwards(block):
            if not self._is_live(op):
                op.erase()
                self.has_erased = True
            elif op.name in (WHILE, BARRIER):
                self._sweep_operands(op)
            elif len(op.regions):
                for inner in blocks(op):
                    self.sweep(inner)

    def _sweep_operands(self, op: ir.Operation) -> None:
        kept = self._live_positions(op)
        dead = sorted(set(range(len(op.operands))).difference(kept), reverse=True)
        if dead and op.name == WHILE:
            rebuilt(terminator(loop_body(op)), kept)
        for block in blocks(op):
            self.sweep(block)
            for position in dead:
                block.erase_argument(position)
        if dead:
            rebuilt(op, kept)
            self.has_erased = True

    def _live_positions(self, op: ir.Operation) -> list[int]:
        places = zip(op.results, *(block.arguments for block in blocks(op)), strict=True)
        return [n for n, values in enumerate(places) if not self._live.isdisjoint(values)]

    def _is_live(self, op: ir.Operation) -> bool:
        results = op.results
        if any(results[position] in self._live for position in range(len(results))):
            return True
        return not len(results) or self._has_effect(op)

    def _has_effect(self, root: ir.Operation) -> bool:
        for op in nested_ops(root):
            category = info_for(op.name, call_target(op) or "").category
            is_declared = category is not Category.GENERATOR and attribute_value(
                op, "has_side_effect"
            )
            if is_declared or category is Category.EFFECT:
                return True
            names = callees(op) if op.name in REFERRING else ()
            if any(self._has_effect(self._functions[name]) for name in names):
                return True
        return False


def _ops_backwards(block: ir.Block) -> list[ir.Operation]:
    """Leaves out the terminator."""
    return [view.operation for view in block][-2::-1]
