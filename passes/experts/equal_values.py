"""Which values of a step are equal, also from a scan to its backward pass and through remat."""

from collections.abc import Sequence

from tenzr_mlir.graph.graph import Op, OpGraph, Region, Value, enclosing_regions
from tenzr_mlir.graph.op_table import moved_operands
from tenzr_mlir.ir.op_kinds import COMPOSITE, MANUAL
from tenzr_mlir.structure.residuals.numbering import Numbering
from tenzr_mlir.structure.residuals.scans import Scan, find_blocks, find_scans, pair_scans


class EqualValues:
    """A view of the value numbering.

    Attributes:
        unstacked: The values that a backward scan takes from a stack.
        stack_writes: The ops by which scans fill their stacks.
    """

    def __init__(self, graph: OpGraph) -> None:
        scans = find_scans(find_blocks(graph.ops))
        stacks = {stack for scan in scans.values() for stack in scan.stacks}
        readers = (scan for scan in scans.values() if not stacks.isdisjoint(scan.sliced))
        # Any scan may be taken for a backward one, since the numbering compares the indices.
        self._pairs = pair_scans([*scans.values()], {c for scan in readers for c in scan.carries})
        numbering = Numbering(graph.ops, scans, self._pairs)
        self.unstacked, self._results = numbering.unstacked.keys(), set(graph.results)
        self.stack_writes = {write for scan in scans.values() for write in scan.stacks.values()}
        self._first: dict[Value, Value] = {}
        # A carry has one number in its loop and another after it, so it equals only itself.
        changing = {carry for scan in scans.values() for carry in scan.carries}
        earliest: dict[tuple[int, Region | None], Value] = {}

        def add(value: Value, number: int, first: Value) -> None:
            first = earliest.setdefault((numbering.base(number), _composite_of(value)), first)
            self._first.setdefault(value, value if value in changing else first)

        for op in graph.ops:
            for use in op.operand_uses:
                add(use.value, numbering.of_use[use], use.value)
            for value in op.results:
                if value in changing or op is not value.producers[-1]:
                    continue
                # An export for several platforms may have the same op in the branch of each.
                branches = {self.first(edge.operands[0]) for edge in value.producers[1:]}
                is_alike = bool(branches) and branches == {
                    self.first(value.producers[0].operands[0])
                }
                add(value, numbering.of_value[value], branches.pop() if is_alike else value)

    def first(self, value: Value) -> Value:
        """Returns the earliest value that is equal to this one."""
        return self._first.get(value, value)

    def is_only_unstacked(self, stacking: Op) -> bool:
        """Returns whether all that reads what the op stacks takes out one entry as it was put in.

        The op writes a scan's stack, or concatenates the entries of unrolled iterations.
        """
        pending = [stacking.results[0]]
        seen = set(pending)
        while pending:
            for op, position in pending.pop().uses:
                if position not in moved_operands(op) or op.kind == MANUAL or len(op.results) != 1:
                    return False
                (result,) = op.results
                if result in self._results:
                    return False
                is_a_stack = any(self.first(result) is self.first(stack) for stack in seen)
                is_entry = result in self.unstacked and not is_a_stack
                if not is_entry and result not in seen:
                    seen.add(result)
                    pending.append(result)
        return True

    def nearest(self, earlier: Sequence[Op], user: Op) -> Op | None:
        """Returns the last of these ops whose operands the user can read, if need be by a stack."""
        around = (None, *enclosing_regions(user.region))
        in_sight = (op for op in reversed(earlier) if op.region in around)
        stackable = (op for op in reversed(earlier) if self.scans_between(op, user))
        return next(in_sight, None) or next(stackable, None)

    def scans_between(self, op: Op, user: Op) -> tuple[Scan, Scan] | None:
        """Returns the scan that has the op, and its backward pass, if that has the user."""
        for backward, forward in self._pairs.items():
            is_alike = forward.counters[0].dtype == backward.counters[0].dtype
            if forward.loop is op.region and backward.loop in enclosing_regions(user.region):
                return (forward, backward) if is_alike else None
        return None


def _composite_of(value: Value) -> Region | None:
    """A composite's result does not count as its decomposition's, so that it can be matched."""
    if not value.producers:
        return None
    op = value.producers[0]
    region = op.region.outer if op.region and op.node.kind == "func.return" else op.region
    return next((r for r in enclosing_regions(region) if r.owner.kind == COMPOSITE), None)
