"""Moving a step's ops into a loop, as the analyses have decided.

    %sum = broadcast 0.0
    %loop:2 = while(%trip = 0, %acc = %sum) trip < count {
      %rows = reshape(dynamic_slice(reshape(%x), 0, %trip, 0))
      %g = ...                                  // the step's own ops, with smaller types
      return %trip + 1, %g + %acc
    }

The body reads weights and whole arguments from outside. A value that is used after the loop becomes
a carry: an accumulator if it is partial, a buffer that collects its rows if it has rows, and
otherwise the last trip's copy.
"""

from fractions import Fraction

from tenzr_mlir.ir.bindings import SsaValue, ir, sdy, stablehlo
from tenzr_mlir.ir.builders import CONSTANT, CONSTRAINT
from tenzr_mlir.ir.ops import attribute, attribute_value
from tenzr_mlir.model.call_graph import WHILE
from tenzr_mlir.model.microbatch_records import BATCH_DIMS, LOOP_COUNT, ORDER
from tenzr_mlir.passes.microbatching import loop_ops
from tenzr_mlir.passes.microbatching import op_kinds as kinds
from tenzr_mlir.passes.microbatching.linearity import IDEMPOTENT, SUM
from tenzr_mlir.passes.microbatching.op_tree import Block, Node, Use, Value
from tenzr_mlir.passes.microbatching.placement import Placement
from tenzr_mlir.passes.microbatching.resize import resize_values, update_attributes
from tenzr_mlir.passes.microbatching.row_indices import is_zero, splat_of
from tenzr_mlir.passes.microbatching.trip_index import TripIndex
from tenzr_mlir.passes.microbatching.trip_labels import Labeling, Partial, Rows


def build_loop(step: Block, labeling: Labeling, placement: Placement) -> None:
    """Rewrites the step. Its tree is stale afterwards."""
    with step.owner.context, ir.Location.unknown():
        _LoopBuilder(labeling, placement).build(step)


class _LoopBuilder:
    def __init__(self, labeling: Labeling, placement: Placement) -> None:
        self._labeling, self._placement = labeling, placement
        self._labels, self._count = labeling.labels, labeling.count
        self._i32 = ir.IntegerType.get_signless(32)

    def build(self, step: Block) -> None:
        *nodes, end = step.nodes
        for number, node in enumerate(each for each in nodes if each.kind != CONSTANT):
            node.op.attributes[ORDER] = ir.IntegerAttr.get(self._i32, number)
        inside = set(self._placement.loop)
        outputs = {
            value: uses
            for node in self._placement.loop
            for value in node.results
            if (uses := [use for use in value.uses if use.node.top not in inside])
        }
        with ir.InsertionPoint(end.op):
            loop, next_trip = self._empty_loop([self._initial(value) for value in outputs])
            for (value, uses), result in zip(outputs.items(), list(loop.results)[1:], strict=True):
                final = self._final(value, result)
                for use in uses:
                    use.node.op.operands[use.position] = final
        for node in self._placement.after:
            node.op.move_before(end.op)
        body = loop.regions[1].blocks[0]
        trip, *carries = body.arguments
        first_own = body.operations[0].operation
        for node in self._placement.loop:
            node.op.move_before(first_own)
        self._rewrite(self._placement.loop, TripIndex(trip))
        for position, (value, carry) in enumerate(zip(outputs, carries, strict=True), 1):
            assert value.producer is not None
            # Next to the op, a gradient can be freed before the next one is made.
            with ir.InsertionPoint.after(value.producer.op):
                next_trip.operands[position] = self._updated(value, carry, trip)

    def _empty_loop(self, initial: list[SsaValue]) -> tuple[ir.Operation, ir.Operation]:
        """Returns a loop that only counts, and its body's terminator."""
        operands = [loop_ops.filled((), self._i32, 0), *initial]
        types = [each.type for each in operands]
        loop = loop_ops.create(WHILE, types, operands, regions=2)
        loop.attributes[LOOP_COUNT] = ir.IntegerAttr.get(self._i32, self._count)
        condition, body = (region.blocks.append(*types) for region in loop.regions)
        with ir.InsertionPoint(condition):
            goes_on = loop_ops.compare("LT", condition.arguments[0], self._count)
            loop_ops.create("stablehlo.return", [], [goes_on])
        with ir.InsertionPoint(body):
            trip, *carries = body.arguments
            following = loop_ops.binary(SUM, trip, loop_ops.filled((), self._i32, 1))
            return loop, loop_ops.create("stablehlo.return", [], [following, *carries])

    def _initial(self, value: Value) -> SsaValue:
        label, shape, element = self._labels.get(value), value.shape, value.element
        if isinstance(label, Partial):
            is_narrow = isinstance(element, ir.FloatType) and element.width < 32
            return loop_ops.identity(
                label.combiner, shape, ir.F32Type.get() if is_narrow else element
            )
        if isinstance(label, Rows):
            shape = loop_ops.by_trip(shape, label, self._count, self._count)
        return loop_ops.filled(shape, element, 0)

    def _updated(self, value: Value, carry: SsaValue, trip: SsaValue) -> SsaValue:
        label = self._labels.get(value)
        if isinstance(label, Rows):
            return loop_ops.put_rows(carry, value.ssa, label, trip)
        if not isinstance(label, Partial):
            return value.ssa
        wide = loop_ops.convert(value.ssa, loop_ops.element_of(carry))
        total = loop_ops.binary(label.combiner, wide, carry)
        if value.producer is None or value.producer.kind != CONSTRAINT:
            return total
        sharding = attribute(value.producer.op, "sharding")
        if sdy.TensorShardingAttr(sharding).unreduced_axes:  # XLA has added those up by now
            return total
        return loop_ops.create(CONSTRAINT, [total.type], [total], sharding=sharding).result

    def _final(self, value: Value, result: SsaValue) -> SsaValue:
        if isinstance(self._labels.get(value), Rows):
            return loop_ops.reshape(result, value.shape)
        return loop_ops.convert(result, value.element)

    def _rewrite(self, nodes: list[Node], trip: TripIndex) -> None:
        """Resizes the ops of one block, and gives each operand the form that its op wants."""
        converted: dict[tuple[Value, Rows | Partial], SsaValue] = {}
        for node in nodes:
            wanted = [(use, each) for use in node.uses if (each := self._labeling.wanted.get(use))]
            for use, label in wanted:
                if use.value not in self._labels:
                    if (key := (use.value, label)) not in converted:
                        with ir.InsertionPoint(node.op):
                            converted[key] = self._converted(use, label, trip)
                    node.op.operands[use.position] = converted[key]
            labels = [self._labels.get(value) for value in node.defined]
            dims = [each.dim if isinstance(each, Rows) else -1 for each in labels]
            is_resized = max(dims, default=-1) >= 0 or (
                node.results and any(isinstance(each, Rows) for _, each in wanted)
            )
            if is_resized:
                resize_values(node, dims, Fraction(1, self._count))
                node.op.attributes[BATCH_DIMS] = ir.DenseI64ArrayAttr.get(dims)
            for block in node.blocks:
                self._rewrite(block.nodes, trip.inside(node))
            if is_resized:
                update_attributes(node)
                self._correct_positions(node, trip)

    def _converted(self, use: Use, label: Rows | Partial, trip: TripIndex) -> SsaValue:
        value = use.value
        if isinstance(label, Rows):
            # All rows of a splat are alike, which spares a decomposition the need for the trip.
            is_splat = splat_of(value) is not None
            index = loop_ops.filled((), self._i32, 0) if is_splat else trip.value()
            return loop_ops.take_rows(value.ssa, label, self._count, index)
        is_undefined = value.producer is not None and value.producer.kind == kinds.UNINITIALIZED
        if (
            label.combiner in IDEMPOTENT
            or is_undefined
            or (label.combiner == SUM and is_zero(value))
        ):
            return value.ssa
        return loop_ops.only_first(value.ssa, label.combiner, trip.value())

    def _correct_positions(self, node: Node, trip: TripIndex) -> None:
        """An iota still counts over the whole batch, but an index into rows counts only those."""
        op, count = node.op, self._count
        if node.kind == kinds.IOTA:
            (value,) = node.results
            rows = self._labels[value]
            if isinstance(rows, Rows) and rows.dim == attribute_value(op, "iota_dimension"):
                with ir.InsertionPoint.after(op):
                    positions = loop_ops.batch_positions(value.ssa, rows.run, count, trip.value())
                for use in value.uses:
                    use.node.op.operands[use.position] = positions
        elif (column := self._labeling.row_columns.get(node)) is not None:
            rows = self._labeling.wanted[Use(node, 1)]
            assert isinstance(rows, Rows)
            numbers = (
                stablehlo.GatherDimensionNumbers(attribute(op, "dimension_numbers"))
                if node.kind == kinds.GATHER
                else stablehlo.ScatterDimensionNumbers(attribute(op, "scatter_dimension_numbers"))
            )
            with ir.InsertionPoint(op):
                op.operands[1] = loop_ops.local_positions(
                    op.operands[1], numbers.index_vector_dim, column, rows.run, count
                )
