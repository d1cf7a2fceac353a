"""Cutting the body of a loop over microbatches into the pieces that a pipeline schedules.

Each value of the body belongs to the last piece that it depends on. A scan's stacks get one of
these treatments, and whatever has none travels from stage to stage with the activations:

| A stack that is | Becomes |
|---|---|
| The same for all microbatches, and read by row | The stage's own rows of it |
| Written by the forward scan, and read by the backward scan | A ring of residuals |
| Written by row, and an output of the loop, as a gradient is | The stage's own rows of that |

The loop is edited along the way, and is no longer valid afterwards. It is there to be copied from.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

from tenzr_mlir.graph.editing import EditableStep
from tenzr_mlir.graph.graph import Op, Value, enclosing_loops, is_unchanged_carry
from tenzr_mlir.ir.bindings import SsaValue, ir
from tenzr_mlir.ir.op_kinds import (
    ADD,
    BARRIER,
    BROADCAST,
    CONSTANT,
    CONSTRAINT,
    CONVERT,
    DYNAMIC_SLICE,
    IOTA,
    RESHAPE,
)
from tenzr_mlir.ir.ops import attribute, bypass, loop_body, terminator
from tenzr_mlir.ir.values import before, defining_op, element_type, shape_of
from tenzr_mlir.model.microbatch_records import LOOP_COUNT
from tenzr_mlir.passes.microbatching import loop_ops
from tenzr_mlir.passes.microbatching.replicas import (
    Output,
    inputs_by_microbatch,
    is_made_in,
    outputs_of,
)
from tenzr_mlir.passes.pipeline.axes import PipelineAxes
from tenzr_mlir.passes.pipeline.branches import select_in_place_of_branches
from tenzr_mlir.passes.pipeline.cloning import Slicer
from tenzr_mlir.passes.pipeline.context import sum_on_each_device
from tenzr_mlir.passes.pipeline.scans import LayerScans
from tenzr_mlir.passes.pipeline.weights import VIEWS, is_narrower, narrowed
from tenzr_mlir.structure.residuals.equivalence import is_costly
from tenzr_mlir.structure.residuals.scans import Scan, before_round_trips, places_of
from tenzr_mlir.support.grouping import grouped


class Piece(IntEnum):
    INVARIANT = 0
    """The same for every microbatch."""
    PROLOGUE = 1
    HEAD = 2
    EPILOGUE = 3


class Carry(NamedTuple):
    initial: SsaValue
    argument: SsaValue
    following: SsaValue
    result: SsaValue


class Stack(NamedTuple):
    """A value from outside the loop, of which each stage needs only its own layers' rows."""

    value: SsaValue
    dim: int | None = None
    """If each microbatch has a slice of it, as of a cache, the dimension that numbers those."""


@dataclass
class Direction:
    """The forward or the backward scan."""

    counters: list[SsaValue]
    carries: list[Carry]
    """Those that travel from stage to stage."""
    outputs: dict[Output, SsaValue] = field(default_factory=dict)
    """The outputs that it writes by row, each with a layer's row."""
    made: list[SsaValue] = field(default_factory=list)
    """All that a layer has to compute."""
    constants: list[SsaValue] = field(default_factory=list)
    """What every layer reads from outside the scan, such as a mask."""

    @property
    def needs(self) -> list[SsaValue]:
        return [carry.initial for carry in self.carries] + self.constants


class Pieces:
    """The pieces of one loop. New ops go before it.

    Attributes:
        counter: The number of the microbatch, among those of its replica.
        inputs: The values of which each microbatch has a slice, with the dimension of that.
        stacks: The stack behind each row that a scan reads, other than a residual.
        residuals: The forward scan's row behind each row of a residual that the backward reads.
        pins: The sharding that is stated for the stack of some of those forward rows.
        outputs: What the head and the epilogue give to the loop's results.
        by_context: The outputs whose parts have a first dimension for context parallelism.
        kept: The values that a later piece reads, by the piece that makes them. Anything else
            that it needs of the prologue is computed again.
        in_scans: The ops of both scans' bodies.
        around_scans: The loop's other ops, and the constants that they read from outside it.
        selects: How many conditionals now run all their branches.
    """

    def __init__(
        self, step: EditableStep, loop: ir.Operation, layers: LayerScans, axes: PipelineAxes
    ) -> None:
        self._loop, self._layers = loop, layers
        self._scans = [scan.loop.owner.op for scan in layers.scans]
        self._costly = _statements_with(step, is_costly)
        self._with_matmuls = _statements_with(step, lambda op: op.flops > 0)
        self.counter = loop_body(loop).arguments[0]
        self.inputs = inputs_by_microbatch(loop, attribute(loop, LOOP_COUNT).value)
        directions = [self._read_scan(scan) for scan in layers.scans]
        self.forward, self.backward = directions[0], (*directions, None)[1]
        for op in _ops_in(loop):  # the pieces are apart anyway, and a barrier would join them
            if op.name == BARRIER:
                bypass(op)
        has_free_axes = axes.mesh.mesh.size > axes.size(*axes.manual)
        self.selects = sum(map(select_in_place_of_branches, self._scans)) if has_free_axes else 0
        self._find_pieces()
        self._find_rows()
        self._assign_outputs()
        self.by_context = set(self._sum_by_context(axes)) if axes.context else set()
        self._hoist()
        self._drop_dead_carries()
        self._narrow_stacks()
        self.kept = {piece: list(self._kept_from(piece)) for piece in (Piece.PROLOGUE, Piece.HEAD)}

    @property
    def directions(self) -> list[Direction]:
        return [self.forward, self.backward] if self.backward else [self.forward]

    def has_matmuls(self, values: Iterable[SsaValue], given: Iterable[SsaValue] = ()) -> bool:
        ops = self.around_scans.slice(values, {*given}).ops
        return any(_name(op) in self._with_matmuls for op in ops)

    def _read_scan(self, scan: Scan) -> Direction:
        """Gives the body the values that the scan passes on unchanged, in place of its carries."""
        loop = scan.loop.owner.op
        body, direction = loop_body(loop), Direction([], [])
        for edge in scan.statement.ops[: len(loop.operands)]:
            value, n = edge.results[0], edge.position
            argument, result = body.arguments[n], loop.results[n]
            if is_unchanged_carry(value):
                argument.replace_all_uses_with(loop.operands[n])
                result.replace_all_uses_with(loop.operands[n])
            elif value in scan.counters:
                direction.counters.append(argument)
                with ir.InsertionPoint(self._loop):
                    end = loop_ops.filled((), element_type(result), self._layers.layers)
                result.replace_all_uses_with(end)
        return direction

    def _find_pieces(self) -> None:
        self._pieces: dict[SsaValue, Piece] = {self.counter: Piece.PROLOGUE}
        self._slicer = slicer = Slicer(_ops_in(self._loop))
        starts = dict(zip(map(_name, self._scans), (Piece.HEAD, Piece.EPILOGUE), strict=False))
        for op in slicer.ops:
            inherited = map(self.piece_of, slicer.inputs_of(_name(op)))
            piece = starts.get(_name(op)) or max(inherited, default=Piece.INVARIANT)
            self._pieces.update(dict.fromkeys(op.results, piece))

    def piece_of(self, value: SsaValue) -> Piece:
        return self._pieces.get(value, Piece.INVARIANT)

    def _find_rows(self) -> None:
        self.stacks: dict[SsaValue, Stack] = {}
        self.residuals: dict[SsaValue, SsaValue] = {}
        self.pins: dict[SsaValue, Any] = {}
        self._written = {
            stack: write.node.op
            for stack, write in self._layers.writes.items()
            if _is_unread(stack)
        }
        alike: dict[object, Stack] = {}  # the two scans may each have their own view of a stack
        for read in self._layers.reads:
            row, source = read.node.op.result, before_round_trips(read.operands[0])
            is_residual = read.loop is not self._layers.forward.loop
            if is_residual and source in self._written and source in self._layers.forward.stacks:
                write = self._written[source]
                self.residuals[row] = write.operands[1]
                for user in (use.owner for use in write.result.uses):
                    if user.name == CONSTRAINT:
                        self.pins[write.operands[1]] = attribute(user.operation, "sharding")
            elif stack := self._as_stack(before(read.node.op.operands[0], CONSTRAINT)):
                key = before(stack.value, RESHAPE, CONSTRAINT), stack.value.type
                self.stacks[row] = alike.setdefault(key, stack)
        self._recompute_views_of_weights()

    def _as_stack(self, value: SsaValue) -> Stack | None:
        if not self._is_outside_scans(value):
            return None
        if self.piece_of(value) is Piece.INVARIANT:
            return Stack(value)
        reshape = defining_op(value, RESHAPE)
        taken = defining_op(reshape.operands[0], DYNAMIC_SLICE) if reshape else None
        dim = self.inputs.get(taken.operands[0]) if taken else None
        is_by_layer = taken and shape_of(taken.result)[:1] == shape_of(value)[:1]
        return Stack(taken.operands[0], dim) if taken and dim and is_by_layer else None

    def _is_outside_scans(self, value: SsaValue) -> bool:
        return not any(is_made_in(value, scan) for scan in self._scans)

    def _recompute_views_of_weights(self) -> None:
        """Without remat, a layer saves the casts of its weights, for each microbatch in flight."""
        slicer = Slicer(_ops_in(self._scans[0]))
        weights = {row for row, stack in self.stacks.items() if stack.dim is None}

        def is_at_hand(value: SsaValue) -> bool:
            is_invariant = self._is_outside_scans(value) and not self.piece_of(value)
            return is_invariant or value in weights or value in self.forward.counters

        for read, row in list(self.residuals.items()):
            ops, inputs = slicer.slice([row], weights)
            is_cheap = self._costly.isdisjoint(map(_name, ops))
            if is_cheap and all(map(is_at_hand, inputs)):
                read.replace_all_uses_with(row)
                del self.residuals[read]

    def _assign_outputs(self) -> None:
        self.outputs: dict[Piece, list[Output]] = {Piece.HEAD: [], Piece.EPILOGUE: []}
        rows = {}
        for stack, write in self._written.items():
            edge, scans = stack.producers[0], self._layers.scans
            direction = next(
                d for d, s in zip(self.directions, scans, strict=True) if stack in s.stacks
            )
            rows[edge.node.op.results[edge.position]] = direction, write.operands[1]
        for output in outputs_of(self._loop):
            # The loop has cast a sum to its accumulator's type, or reshaped a slice to fit in.
            added = CONVERT if output.combiner else RESHAPE if output.dim else None
            made = defining_op(output.part, added) if added else None
            source = before(made.operands[0] if made else output.part, CONSTRAINT)
            if source in rows and shape_of(source)[0] == shape_of(output.part)[0]:
                direction, row = rows[source]
                direction.outputs[output] = row
            else:
                self.outputs[max(self.piece_of(output.part), Piece.HEAD)].append(output)

    def _sum_by_context(self, axes: PipelineAxes) -> Iterator[Output]:
        parts = {output: output.part for outputs in self.outputs.values() for output in outputs}
        parts |= {output: row for d in self.directions for output, row in d.outputs.items()}
        for output, part in parts.items():
            is_shared = part in self.residuals.values()
            if output.combiner == ADD and not is_shared and sum_on_each_device(part, axes):
                yield output
        self._find_pieces()  # the matmuls now read reshapes

    def _hoist(self) -> None:
        """Moves the stacks and the casts of other weights out of the loop, to be gathered once."""
        wanted = [stack.value for stack in self.stacks.values()]
        for op in self._slicer.ops:
            is_cast = op.name == CONVERT and before(op.operands[0], *VIEWS) not in self._pieces
            if is_cast and is_narrower(element_type(op.result), element_type(op.operands[0])):
                wanted.append(op.result)
        for op in self._slicer.slice(wanted).ops:
            op.move_before(self._loop)
        beside = (view.operation for view in self._loop.block)
        constants = (op for op in beside if _is_made_anywhere(op) and _name(op) not in self.inputs)
        scans = set(map(_name, self._scans))
        inside = (op for op in _ops_in(self._loop) if not len(op.results) or _name(op) not in scans)
        self.around_scans = Slicer([*constants, *inside])
        self.in_scans = Slicer(op for scan in self._scans for op in _ops_in(scan))

    def _drop_dead_carries(self) -> None:
        """Keeps the carries whose results are read, and those that a layer needs for that."""
        wanted = [output.part for outputs in self.outputs.values() for output in outputs]
        counters = {counter for direction in self.directions for counter in direction.counters}
        rows = {*self.stacks, *self.residuals}
        for direction, scan in reversed(list(zip(self.directions, self._scans, strict=True))):
            body = loop_body(scan)
            places = scan.operands, body.arguments, terminator(body).operands, scan.results
            carries = [Carry(*values) for values in zip(*places, strict=True)]
            carries = [carry for carry in carries if carry.argument not in counters]
            saved = self.residuals.values() if direction is self.forward else ()
            written = [*dict.fromkeys(saved), *direction.outputs.values()]
            live, known = set(self.around_scans.slice(wanted).inputs), None
            while known != (known := len(live)):  # it can only grow, and the carries bound it
                direction.carries = [c for c in carries if c.result in live or c.argument in live]
                direction.made = [carry.following for carry in direction.carries] + written
                inputs = self.in_scans.slice(direction.made, rows).inputs
                live.update(inputs)
            direction.constants = [v for v in inputs if v not in rows and self._is_outside_scans(v)]
            wanted += direction.needs
            if direction is self.backward:
                self.residuals = {row: old for row, old in self.residuals.items() if row in live}

    def _narrow_stacks(self) -> None:
        made = [value for direction in self.directions for value in direction.made]
        ops, inputs = self.in_scans.slice(made, {*self.stacks, *self.residuals})
        dead = set(map(_name, self.in_scans.ops)).difference(map(_name, ops))
        read = [row for row in inputs if row in self.stacks]
        by_stack, self.stacks = grouped(read, self.stacks.__getitem__), {}
        with ir.InsertionPoint(self._loop):
            for stack, rows in by_stack.items():
                value = narrowed(stack.value, rows, set(made), dead)
                self.stacks.update(dict.fromkeys(rows, stack._replace(value=value)))

    def _kept_from(self, piece: Piece) -> Iterator[SsaValue]:
        needs = [value for direction in self.directions for value in direction.needs]
        if piece is Piece.HEAD:
            later = [output.part for output in self.outputs[Piece.EPILOGUE]]
            of_head = {value for value, its in self._pieces.items() if its is piece}
            needs += self.around_scans.slice(later, of_head).inputs
        for value in dict.fromkeys(before(value, BROADCAST) for value in needs):
            if self.piece_of(value) is piece and (piece is Piece.HEAD or self._is_costly(value)):
                yield value

    def _is_costly(self, value: SsaValue) -> bool:
        return not self._costly.isdisjoint(map(_name, self.around_scans.slice([value]).ops))


def _statements_with(step: EditableStep, holds: Callable[[Op], bool]) -> set[SsaValue]:
    """Returns the `_name` of each op for which the condition holds, and of those around it."""
    nodes = (node for op in filter(holds, step.graph.ops) for _, node in places_of(op))
    return {_name(node.op) for node in nodes if len(node.op.results)}


def _is_unread(stack: Value) -> bool:
    """Returns whether its scan only writes the stack."""
    loop = stack.producers[1].loop

    def readers(value: Value) -> Iterator[Op]:
        for op, _ in value.uses:
            if loop and loop in enclosing_loops(op.loop):
                is_copy = op.kind == CONSTRAINT
                yield from readers(op.results[0]) if is_copy else [op]

    (write, *others) = readers(stack)
    return not others and len(list(readers(write.results[0]))) == 1


def _is_made_anywhere(op: ir.Operation) -> bool:
    """A broadcast from outside the pipeline would take memory for all of the step."""
    return op.name in (BROADCAST, IOTA) or (op.name == CONSTANT and not shape_of(op.result))


def _name(op: ir.Operation) -> SsaValue:
    result: SsaValue = op.results[0]
    return result


def _ops_in(loop: ir.Operation) -> list[ir.Operation]:
    return [view.operation for view in loop_body(loop)][:-1]
