"""Moving a step's ops into a loop, as the analyses have decided.

    %zeros = broadcast 0.0
    %loop:2 = while(%m = 0, %sum = %zeros) m < count {
      %slice = reshape(dynamic_slice(reshape(%x), 0, %m, 0))
      %g = ...                                  // the step's own ops, with smaller types
      return %m + 1, %g + %sum
    }

The body reads weights and full arguments from outside. A value that is used after the loop becomes
a carry: an accumulator if it is partial, a buffer that collects its slices if it is sliced, and
otherwise the last iteration's copy.
"""

from fractions import Fraction
from typing import NamedTuple

from tenzr_mlir.graph.constants import is_uninitialized, is_zero, splat_of
from tenzr_mlir.graph.editing import EditableStep, defined_values, operand_of, set_operand
from tenzr_mlir.graph.graph import Op, Use, Value
from tenzr_mlir.graph.op_table import CONTRACTIONS
from tenzr_mlir.graph.ops.attributes import IDEMPOTENT_COMBINERS, gather_numbers, scatter_numbers
from tenzr_mlir.ir.bindings import SsaValue, ir, sdy
from tenzr_mlir.ir.op_kinds import ADD, CONSTANT, CONSTRAINT, GATHER, IOTA, MANUAL, WHILE
from tenzr_mlir.ir.ops import attribute, attribute_value, loop_body
from tenzr_mlir.ir.values import element_type
from tenzr_mlir.model.call_graph import Node
from tenzr_mlir.model.microbatch_records import (
    BATCH_DIMS,
    ELEMENT_TYPES,
    HAS_ROUNDED_PARTS,
    LOOP_COUNT,
    ORDER,
)
from tenzr_mlir.passes.microbatching import loop_ops, padding
from tenzr_mlir.passes.microbatching.iteration_index import IterationIndex
from tenzr_mlir.passes.microbatching.labels import Labeling, Partial, Sliced
from tenzr_mlir.passes.microbatching.placement import Placement
from tenzr_mlir.passes.microbatching.precision import is_narrow, skipped_rounding, values_to_widen
from tenzr_mlir.passes.microbatching.resize import scale_dim, set_element_types, update_attributes
from tenzr_mlir.support.grouping import grouped


def build_loop(step: EditableStep, labeling: Labeling, placement: Placement) -> ir.Operation:
    """Rewrites the step, and returns the loop. The step's graph is stale afterwards."""
    with step.terminator.context, ir.Location.name(labeling.kind.scope):
        return _LoopBuilder(step, labeling, placement).build()


class _Output(NamedTuple):
    """A result of a statement in the loop that is used after it."""

    value: Value
    node: Node
    position: int
    uses: list[Use]


class _Change(NamedTuple):
    """How an op's first result was resized, as `update_attributes` takes it."""

    dim: int | None
    scale: Fraction


class _LoopBuilder:
    def __init__(self, step: EditableStep, labeling: Labeling, placement: Placement) -> None:
        self._step, self._labeling, self._placement = step, labeling, placement
        self._ops = [op for statement in placement.loop for op in statement.ops]
        self._inside = set(self._ops)
        self._labels, self._count = labeling.labels, labeling.count
        self._widened = values_to_widen(labeling)
        self._i32, self._f32 = ir.IntegerType.get_signless(32), ir.F32Type.get()

    def build(self) -> ir.Operation:
        placement = self._placement
        end, outputs = placement.end, self._outputs()
        if self._labeling.kind.is_reversible:
            numbered = (s.node.op for s in self._step.statements if s.node.kind != CONSTANT)
            for number, op in enumerate(numbered):
                op.attributes[ORDER] = ir.IntegerAttr.get(self._i32, number)
        with ir.InsertionPoint(end):
            self._pad_inputs()
            loop, body_end = self._empty_loop([self._initial(output.value) for output in outputs])
            for output, result in zip(outputs, list(loop.results)[1:], strict=True):
                final = self._final(output.value, result)
                for use in output.uses:
                    set_operand(use, final)
        for statement in placement.after:
            statement.node.op.move_before(end)
        body = loop_body(loop)
        counter, *carries = body.arguments
        increment = body.operations[0].operation
        for statement in placement.loop:
            statement.node.op.move_before(increment)
        self._split_ops(IterationIndex(counter, self._labeling))
        for position, (output, carry) in enumerate(zip(outputs, carries, strict=True), start=1):
            # Next to the op, a gradient can be freed before the next one is made.
            with ir.InsertionPoint.after(output.node.op):
                body_end.operands[position] = self._updated(output, carry, counter)
        return loop

    def _pad_inputs(self) -> None:
        """Pads values before the loop, since XLA's GPU compiler hoists nothing."""
        padded: dict[object, SsaValue] = {}
        for use, label in self._labeling.wanted.items():
            if isinstance(label, Sliced) and label.window and self._is_input(use):
                if (key := (use.value, label)) not in padded:
                    padded[key] = padding.pad(operand_of(use), label)
                set_operand(use, padded[key])

    def _is_input(self, use: Use) -> bool:
        return self._inside.isdisjoint(use.value.producers[:1])

    def _outputs(self) -> list[_Output]:
        outputs = []
        for statement in self._placement.loop:
            for position, value in enumerate(self._step.results_of(statement)):
                uses = [use for use in value.uses if use.op not in self._inside]
                if uses:
                    outputs.append(_Output(value, statement.node, position, uses))
        return outputs

    def _empty_loop(self, initial: list[SsaValue]) -> tuple[ir.Operation, ir.Operation]:
        """Returns a loop that only counts, and its body's terminator."""
        operands = [loop_ops.filled((), self._i32, 0), *initial]
        types = [operand.type for operand in operands]
        loop = loop_ops.create(WHILE, types, operands, regions=2)
        if self._labeling.kind.is_reversible:
            loop.attributes[LOOP_COUNT] = ir.IntegerAttr.get(self._i32, self._count)
        condition, body = (region.blocks.append(*types) for region in loop.regions)
        with ir.InsertionPoint(condition):
            goes_on = loop_ops.compare("LT", condition.arguments[0], self._count)
            loop_ops.create("stablehlo.return", [], [goes_on])
        with ir.InsertionPoint(body):
            counter, *carries = body.arguments
            following = loop_ops.binary(ADD, counter, loop_ops.filled((), self._i32, 1))
            return loop, loop_ops.create("stablehlo.return", [], [following, *carries])

    def _initial(self, value: Value) -> SsaValue:
        label, shape, element = self._labels.get(value), value.shape, value.element_type
        if isinstance(label, Partial):
            accumulated = self._f32 if is_narrow(value) else element
            return loop_ops.identity(label.combiner, shape, accumulated)
        if isinstance(label, Sliced):
            shape = padding.padded_shape(shape, label)
            shape = loop_ops.by_microbatch(shape, label, self._count, self._count)
        return loop_ops.filled(shape, element, 0)

    def _updated(self, output: _Output, carry: SsaValue, counter: SsaValue) -> SsaValue:
        label, op = self._labels.get(output.value), output.node.op
        made: SsaValue = op.results[output.position]
        if isinstance(label, Sliced):
            return loop_ops.put_slice(carry, made, label, counter)
        if not isinstance(label, Partial):
            return made
        part = loop_ops.convert(made, element_type(carry))
        total = loop_ops.binary(label.combiner, part, carry)
        if output.node.kind != CONSTRAINT:
            return total
        sharding = attribute(op, "sharding")  # an accumulator is sharded as its parts are
        if sdy.TensorShardingAttr(sharding).unreduced_axes:  # XLA has added those up by now
            return total
        return loop_ops.constrain(total, sharding)

    def _final(self, value: Value, result: SsaValue) -> SsaValue:
        if isinstance(label := self._labels.get(value), Sliced):
            return padding.unpad(result, value.shape, label)
        if self._labeling.is_partial(value) and (parts := skipped_rounding(value, self._labeling)):
            result = loop_ops.convert(result, parts[0].element_type)
            if self._widened.isdisjoint(parts):
                ir.OpResult(result).owner.attributes[HAS_ROUNDED_PARTS] = ir.UnitAttr.get()
        return loop_ops.convert(result, value.element_type)

    def _split_ops(self, index: IterationIndex) -> None:
        """Gives the ops their new types, and each operand the form in which its op reads it."""
        ops = self._ops
        by_node = grouped(ops, lambda op: op.node)
        changes = {node: self._retype(node, parts) for node, parts in by_node.items()}
        shares: dict[object, SsaValue] = {}
        for op in ops:
            for use in op.operand_uses:
                label = self._labeling.wanted.get(use)
                if label and use.value not in self._labels:
                    key = (use.value, label, op.node.op.block)
                    if key not in shares:
                        shares[key] = self._share_of(use, label, index)
                    set_operand(use, shares[key])
            padding.ignore_padding(op, self._labeling, index)
            self._widen_operands(op)
        for node, change in changes.items():
            if change is not None:
                update_attributes(node.op, change.dim, change.scale, self._step.functions)
        for op in ops:
            self._correct_indices(op, index)

    def _retype(self, node: Node, ops: list[Op]) -> _Change | None:
        """Resizes and widens one MLIR op, and leaves `merge` a record of it."""
        defined = defined_values(node.op, self._step.functions)
        values = list(map(self._step.value_of, defined))
        labels = [self._labels.get(value) if value else None for value in values]
        dims = [label.dim if isinstance(label, Sliced) else -1 for label in labels]
        reads_a_slice = any(map(self._labeling.reads_a_slice, ops))
        is_resized = bool(defined) and (reads_a_slice or max(dims) >= 0)
        is_recorded, change = self._labeling.kind.is_reversible, None
        if is_resized:
            scales = [
                (f if isinstance(f, Sliced) else Sliced(-1)).scale(self._count) for f in labels
            ]
            for ssa, dim, scale in zip(defined, dims, scales, strict=True):
                scale_dim(ssa, dim, scale)
            change = _Change(dims[0], scales[0])
            if is_recorded:
                node.op.attributes[BATCH_DIMS] = ir.DenseI64ArrayAttr.get(dims)
        if self._widened.isdisjoint(values):
            return change
        old = list(map(element_type, defined))
        if is_recorded:
            node.op.attributes[ELEMENT_TYPES] = ir.ArrayAttr.get(list(map(ir.TypeAttr.get, old)))
        # The arguments of a combiner's region have no value in the graph.
        is_wide = (value is None or value in self._widened for value in values)
        new = [self._f32 if wide else type for wide, type in zip(is_wide, old, strict=True)]
        set_element_types(node.op, defined, new)
        return change or _Change(None, Fraction(1))

    def _widen_operands(self, op: Op) -> None:
        """Casts the other operands of a widened op. A matmul of slices needs none cast."""
        if op.kind == MANUAL or self._widened.isdisjoint((*op.operands, *op.results)):
            return
        if op.kind in CONTRACTIONS and self._labeling.reads_a_slice(op):
            return
        for use in op.operand_uses:
            if is_narrow(use.value):
                with ir.InsertionPoint(op.node.op):
                    set_operand(use, loop_ops.convert(operand_of(use), self._f32))

    def _share_of(self, use: Use, label: Sliced | Partial, index: IterationIndex) -> SsaValue:
        """Returns the microbatch's share of a value that is the same in all of them."""
        value = use.value
        if isinstance(label, Partial):
            adds_nothing = is_uninitialized(value) or (label.combiner == ADD and is_zero(value))
            if adds_nothing or label.combiner in IDEMPOTENT_COMBINERS:
                return operand_of(use)
        # All slices of a splat are alike, which spares a decomposition the need for the counter.
        is_splat = isinstance(label, Sliced) and splat_of(value) is not None
        with ir.InsertionPoint(use.op.node.op):
            counter = loop_ops.filled((), self._i32, 0) if is_splat else index.seen_by(use.op)
            if isinstance(label, Sliced):
                full = (
                    operand_of(use) if self._is_input(use) else padding.pad(operand_of(use), label)
                )
                return loop_ops.take_slice(full, label, self._count, counter)
            return loop_ops.only_first(operand_of(use), label.combiner, counter)

    def _correct_indices(self, op: Op, index: IterationIndex) -> None:
        """An iota must still count over the full batch, and an index into a slice must not."""
        count = self._count
        if op.kind == IOTA:
            label = self._labels.get(op.results[0])
            dim = attribute_value(op.node.op, "iota_dimension")
            if isinstance(label, Sliced) and label.dim == dim:
                counter = index.seen_by(op)
                with ir.InsertionPoint.after(op.node.op):
                    indices = loop_ops.batch_indices(op.node.op.result, label.block, count, counter)
                for use in op.results[0].uses:
                    set_operand(use, indices)
        elif (column := self._labeling.index_columns.get(op)) is not None:
            use = Use(op, 1)
            label = self._labeling.wanted[use]
            assert isinstance(label, Sliced)
            numbers = (gather_numbers if op.kind == GATHER else scatter_numbers)(op.node.op)
            with ir.InsertionPoint(op.node.op):
                indices, vector_dim = operand_of(use), numbers.index_vector_dim
                if label.window:
                    indices = padding.own_rows(indices, vector_dim, column, label.dim)
                else:
                    indices = loop_ops.slice_indices(
                        indices, vector_dim, column, label.block, count
                    )
            set_operand(use, indices)
