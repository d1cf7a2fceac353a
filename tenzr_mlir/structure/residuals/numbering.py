"""Global value numbering: two values get the same number if they are sure to be equal.

A number stands for an expression, which is a *head* (an op with its attributes) over other numbers.
Inside a loop, it stands for the value in one iteration. Three things go beyond the textbook:

- A backward scan's counter is written in terms of its forward scan's, as n - 1 - i. So both loops
  get the same number for one layer's weights, and a row of a stack gets that of what was stacked.
- A loop's result is numbered by the recurrence that leads to it, and not by the whole loop. So it
  is equal to that of a copy which also fills stacks.
- A constraint has a number of its own, so that it can be repeated. But an op that reads it is
  numbered by its *base*, the unconstrained value, since copies may be constrained differently.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from tenzr_mlir.graph.graph import Loop, Op, Use, Value, before_copies, is_unchanged_carry
from tenzr_mlir.graph.ops.attributes import integers
from tenzr_mlir.graph.trip_count import integer_of
from tenzr_mlir.ir import op_kinds as kinds
from tenzr_mlir.ir.ops import attribute_value
from tenzr_mlir.model.call_graph import Node
from tenzr_mlir.structure.residuals.equivalence import head_of, is_annotation, is_reproducible
from tenzr_mlir.structure.residuals.scans import Scan, before_round_trips

_SUBTRACT = "stablehlo.subtract"


class _Expression(NamedTuple):
    head: int
    operands: tuple[int, ...]


class _Affine(NamedTuple):
    """The integer `scale * root + offset`, where the root is a number."""

    root: int
    scale: int
    offset: int


class Numbering:
    """Numbers all values of a graph. `pairs` has the forward scan of each backward scan.

    Attributes:
        of_value: The number of each value. For a loop's carry, it is that of the loop's result.
        of_use: The number of what each use reads.
        unstacked: The values that a backward scan takes from a stack, each with that stack.
    """

    def __init__(
        self, ops: Sequence[Op], scans: Mapping[Loop, Scan], pairs: Mapping[Scan, Scan]
    ) -> None:
        self.of_value: dict[Value, int] = {}
        self.of_use: dict[Use, int] = {}
        self.unstacked: dict[Value, Value] = {}
        self._pairs = pairs
        self._heads: dict[Hashable, int] = {}
        self._numbers: dict[_Expression, int] = {}
        self._expressions: list[_Expression] = []
        self._depths: list[int] = []  # how many loops deep the expression varies
        self._bases: dict[int, int] = {}
        self._affine: dict[int, _Affine] = {}
        self._iterations: dict[Scan, int] = {}
        self._open: list[Scan] = []
        self._tests: dict[Node, int] = {}  # what decides each loop and each conditional
        self._rows: dict[Value, Op] = {}  # the write of each stack whose loop has ended
        self._stacked: dict[
            Value, Use
        ] = {}  # for a part of a stack, where the forward scan read it
        first = {scan.statement.ops[0]: scan for scan in scans.values()}
        last = {scan.statement.ops[-1]: scan for scan in scans.values()}
        for op in ops:
            if op in first:
                self._enter(first[op])
            self._visit(op)
            if op in last:
                self._leave(last[op])

    def base(self, number: int) -> int:
        return self._bases.get(number, number)

    def is_iteration_of(self, scan: Scan, use: Use) -> bool:
        """Returns whether the use reads the scan's counter, which its backward scan counts down."""
        return self.base(self.of_use[use]) == self._iterations.get(scan)

    def only_unstacks(self, value: Value) -> bool:
        """Returns whether the value is taken from a stack, or is a slice on the way to that."""
        if value.producer and value.producer.kind == kinds.SLICE and value not in self.unstacked:
            return bool(value.uses) and all(
                use.op.kind == kinds.SLICE and use.op.results[0] in self.unstacked
                for use in value.uses
            )
        return value in self.unstacked

    def _visit(self, op: Op) -> None:
        for use in op.operand_uses:
            if use.value not in self.of_value:  # an argument
                self.of_value[use.value] = self._unique(depth=0)
            self.of_use[use] = self.of_value[use.value]
        operands = [self.of_use[use] for use in op.operand_uses]
        if op.kind == kinds.WHILE or op.kind in kinds.BRANCHES:
            self._tests[op.node] = self.base(operands[0])
        elif op.kind == kinds.DATA_FLOW_EDGE:
            self._visit_edge(op, operands[0])
        elif not is_reproducible(op):
            self.of_value.update((result, self._unique(len(self._open))) for result in op.results)
        elif stacked := self._read_from_stack(op):
            self._stacked[op.results[0]] = stacked
            self.of_value[op.results[0]] = self.of_use[stacked]
        elif is_annotation(op):
            self.of_value[op.results[0]] = number = self._number(head_of(op), operands)
            self._bases[number] = self.base(operands[0])
        elif affine := self._as_affine(op, operands):
            self.of_value[op.results[0]] = self._affine_number(affine)
        else:
            head, bases = self._intern(head_of(op)), list(map(self.base, operands))
            for position, result in enumerate(op.results):
                self.of_value[result] = self._number((head, position), bases)

    def _visit_edge(self, edge: Op, operand: int) -> None:
        value = edge.results[0]
        if value.producer or is_unchanged_carry(value):
            self.of_value.setdefault(value, operand)
        elif value.producers[0].node.kind != kinds.WHILE and edge is value.producers[-1]:
            assert edge.region is not None
            branches = (self.base(self.of_use[op.operand_uses[0]]) for op in value.producers)
            owner = edge.region.owner
            self.of_value[value] = self._number(owner.kind, [self._tests[owner], *branches])

    def _enter(self, scan: Scan) -> None:
        self._open.append(scan)
        depth = len(self._open)
        self.of_value.update((carry, self._unique(depth)) for carry in scan.carries)
        if not scan.counters:
            return
        self._iterations[scan] = number = self.of_value[scan.counters[0]]
        forward = self._pairs.get(scan)
        if forward and forward.counters[0].dtype == scan.counters[0].dtype:
            last = (scan.loop.trip_count or 0) - 1
            number = self._affine_number(_Affine(self._iterations[forward], -1, last))
        alike = (counter for counter in scan.counters if counter.dtype == scan.counters[0].dtype)
        self.of_value.update(dict.fromkeys(alike, number))

    def _leave(self, scan: Scan) -> None:
        recurrences = {}
        for carry in scan.carries:
            edges = (self.base(self.of_use[edge.operand_uses[0]]) for edge in carry.producers)
            recurrences[self.of_value[carry]] = _Expression(self._intern("carry"), tuple(edges))
        for carry in scan.carries:
            if scan in self._pairs:  # its numbers refer to another loop's iterations
                self.of_value[carry] = self._unique(len(self._open) - 1)
            else:
                roots = [self.of_value[carry], self._tests[scan.loop.owner]]
                self.of_value[carry] = self._loop_result(roots, recurrences)
        self._open.pop()
        self._rows |= {stack: op for stack, op in scan.stacks.items() if self._fills(scan, op)}

    def _loop_result(self, roots: list[int], recurrences: dict[int, _Expression]) -> int:
        """Makes one head of all that varies in the loop, with the invariants for its operands."""
        listed, indices = list(roots), {number: n for n, number in enumerate(roots)}
        varying: list[Hashable] = []
        invariants = []
        for number in listed:
            if self._depths[number] < len(self._open):
                varying.append(None)
                invariants.append(number)
                continue
            head, operands = recurrences.get(number) or self._expressions[number]
            for operand in operands:
                if operand not in indices:
                    indices[operand] = len(listed)
                    listed.append(operand)
            varying.append((head, *(indices[operand] for operand in operands)))
        return self._number(tuple(varying), invariants)

    def _fills(self, scan: Scan, write: Op) -> bool:
        """Returns whether no iteration writes over the row of another."""
        index = self.base(self.of_use[write.operand_uses[2]])
        root, scale, offset = self._affine.get(index) or _Affine(index, 1, 0)
        if root != self._iterations.get(scan) or not scan.loop.trip_count:
            return False
        ends = offset, offset + scale * (scan.loop.trip_count - 1)
        return all(0 <= row < write.results[0].shape[0] for row in ends)

    def _read_from_stack(self, op: Op) -> Use | None:
        """If the op undoes a step by which a value was stacked, returns that step's use of it."""
        if op.kind not in (kinds.DYNAMIC_SLICE, kinds.RESHAPE, kinds.SLICE):
            return None
        look_back = before_round_trips if op.kind == kinds.DYNAMIC_SLICE else before_copies
        source, found = look_back(op.operands[0]), None
        if op.kind == kinds.DYNAMIC_SLICE and (write := self._rows.get(source)):
            indices = (self.of_use[op.operand_uses[1]], self.of_use[write.operand_uses[2]])
            found = write.operand_uses[1] if len(set(map(self.base, indices))) == 1 else None
        elif source in self._stacked and (maker := self._stacked[source].value.producer):
            found = _inverted(op, maker)
        elif op.kind == kinds.SLICE and op.phase == "backward" and source.shape:
            is_unrolled = self._pairs.keys().isdisjoint(self._open)
            found = _concatenated_rows(op) if is_unrolled else None
        if found is None or found.value.shape != op.results[0].shape:
            return None
        self.unstacked[op.results[0]] = self.unstacked.get(source, source)
        return found

    def _as_affine(self, op: Op, operands: list[int]) -> _Affine | None:
        """Folds a constant that is added to an index, or subtracted, or that it is taken from."""
        if op.kind not in (kinds.ADD, _SUBTRACT) or op.results[0].shape:
            return None
        signs = 1, -1 if op.kind == _SUBTRACT else 1
        for fixed, varying in ((1, 0), (0, 1)):
            if (constant := integer_of(op.operands[fixed])) is not None:
                index = self.base(operands[varying])
                root, scale, offset = self._affine.get(index) or _Affine(index, 1, 0)
                sign = signs[varying]
                return _Affine(root, sign * scale, sign * offset + signs[fixed] * constant)
        return None

    def _affine_number(self, affine: _Affine) -> int:
        root, scale, offset = affine
        if (scale, offset) == (1, 0):
            return root
        number = self._number(("affine", scale, offset), [root])
        self._affine[number] = affine
        return number

    def _intern(self, head: Hashable) -> int:
        return self._heads.setdefault(head, len(self._heads))

    def _number(self, head: Hashable, operands: Sequence[int]) -> int:
        expression = _Expression(self._intern(head), tuple(operands))
        if expression not in self._numbers:
            self._numbers[expression] = len(self._expressions)
            self._expressions.append(expression)
            self._depths.append(max((self._depths[operand] for operand in operands), default=0))
        return self._numbers[expression]

    def _unique(self, depth: int) -> int:
        number = self._number(object(), ())
        self._depths[number] = depth
        return number


def _concatenated_rows(op: Op) -> Use | None:
    """Follows a slice back to what was concatenated, which is how a scan stacks if fully unrolled.

    The caller checks that the shapes agree.
    """
    start, count = 0, op.results[0].shape[0]
    maker: Op | None = op
    while maker and maker.region is op.region:
        if maker.kind == kinds.SLICE:
            first, *others = integers(maker.node.op, "start_indices")
            if any(others) or set(integers(maker.node.op, "strides")) != {1}:
                return None
            start, use = start + first, maker.operand_uses[0]
        elif maker.kind == kinds.CONCATENATE and attribute_value(maker.node.op, "dimension") == 0:
            for use in maker.operand_uses:
                if start < use.value.shape[0]:
                    break
                start -= use.value.shape[0]
            if start + count > use.value.shape[0]:
                return None
            if count == use.value.shape[0] == 1:
                return use
        else:
            return None
        maker = use.value.producer
    return None


def _inverted(op: Op, maker: Op) -> Use | None:
    """Returns the operand of `maker` that the op takes out again, if the caller finds its shape."""
    if op.kind == kinds.RESHAPE and maker.kind == kinds.RESHAPE:
        return maker.operand_uses[0]
    if op.kind == kinds.RESHAPE and maker.kind == kinds.BROADCAST:
        dims = integers(maker.node.op, "broadcast_dimensions")
        return maker.operand_uses[0] if list(dims) == sorted(dims) else None
    # With `unroll`, a scan stacks the rows of several iterations at once.
    if op.kind == kinds.SLICE and maker.kind == kinds.CONCATENATE:
        row = (1, *maker.results[0].shape[1:])
        if all(operand.shape == row for operand in maker.operands):
            return maker.operand_uses[integers(op.node.op, "start_indices")[0]]
    return None
