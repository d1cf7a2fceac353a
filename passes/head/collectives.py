"""Keeping the collectives of the head's weight out of the loop.

Under FSDP, each chunk would gather the weight and reduce its gradient, and XLA's GPU compiler
hoists neither. So a constraint gathers the weight before the loop, and each device adds up the
gradient of its own tokens, in an accumulator that has a dimension for the devices:

    dw += einsum("td,tv->dv", h, dl)    ->    parts += einsum("ntd,ntv->ndv", h, dl)
                                              dw = parts.sum(0)           after the loop

The step then sends what it sent before, however many chunks there are.
"""

from tenzr_mlir.factors.axes import all_axes, num_shards
from tenzr_mlir.graph.editing import operand_of, set_operand
from tenzr_mlir.graph.graph import Op, Use, Value
from tenzr_mlir.ir.bindings import SsaValue, ir, stablehlo
from tenzr_mlir.ir.locations import name_of
from tenzr_mlir.ir.op_kinds import ADD, BARRIER, UPDATE_SLICE
from tenzr_mlir.ir.ops import attribute, blocks, bypass, loop_body, terminator
from tenzr_mlir.ir.values import defining_op, element_type, shape_of, users_of
from tenzr_mlir.passes.head.layout import LogitsLayout
from tenzr_mlir.passes.microbatching import loop_ops
from tenzr_mlir.passes.microbatching.labels import Labeling
from tenzr_mlir.passes.microbatching.local_sums import DOT, DOT_NUMBERS, keep_shards_apart
from tenzr_mlir.structure.dimensions import Dimensions
from tenzr_mlir.structure.head import Head


class Collectives:
    """Edits the matmuls of one loop. New ops go at the current location."""

    def __init__(self, head: Head, dimensions: Dimensions, layout: LogitsLayout) -> None:
        self._dimensions, self._layout = dimensions, layout
        self._axes = dict(zip(dimensions.of(head.logits), layout.sharding, strict=True))
        of_weight = dimensions.of(head.reads[0].view)
        self._token_axes = all_axes(a for d, a in self._axes.items() if d not in of_weight)
        self._is_scattered = not set(self._token_axes).isdisjoint(layout.of_weight)

    def gather_weights(self, ops: list[Op], labeling: Labeling) -> None:
        """Constrains each weight at the current insertion point, which is before the loop."""
        if not self._token_axes:
            return
        inside, gathered = set(ops), dict[Value, SsaValue]()
        for use in (use for op in ops if op.flops for use in op.operand_uses):
            if use not in labeling.wanted and inside.isdisjoint(use.value.producers[:1]):
                if use.value not in gathered:
                    gathered[use.value] = self._gathered(use)
                set_operand(use, gathered[use.value])

    def defer_reductions(self, ops: list[Op], labeling: Labeling, loop: ir.Operation) -> None:
        """Rewrites each matmul that sums over the tokens, once the loop is built."""
        for op in ops:
            is_summed = op.kind == DOT and labeling.is_partial(op.results[0])
            if is_summed and (position := _accumulator_of(op.node.op.result, loop)):
                # A report then shows the reduction in the matmul's own scope and phase.
                with ir.Location.name(name_of(op.node.op.location).rpartition("/")[0]):
                    self._defer(op, loop, position)

    def _gathered(self, use: Use) -> SsaValue:
        """The width stays open, since an axis that splits no tokens may as well stay on it."""
        dims = [self._axes.get(dimension) for dimension in self._dimensions.of(use.value)]
        return loop_ops.constrain(operand_of(use), self._layout.attribute(dims, self._token_axes))

    def _defer(self, op: Op, loop: ir.Operation, position: int) -> None:
        dot, gradient = op.node.op, op.results[0]
        numbers = stablehlo.DotDimensionNumbers(attribute(dot, DOT_NUMBERS))
        of_lhs, shape = self._dimensions.of(op.operands[0]), shape_of(dot.operands[0])
        contracted = zip(
            numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions, strict=True
        )
        split = {pair: axes for pair in contracted if (axes := self._axes.get(of_lhs[pair[0]]))}
        if not split or any(shape[lhs] % num_shards(axes) for (lhs, _), axes in split.items()):
            return
        keep_shards_apart(dot, {pair: num_shards(axes) for pair, axes in split.items()})
        others = [self._axes.get(dimension) for dimension in self._dimensions.of(gradient)]
        sharding = self._layout.attribute([*split.values(), *others])
        total = _retype_accumulator(loop, position, dot.result, sharding)
        readers = [(use.owner, use.operand_number) for use in total.uses]
        # Each device's part of a bf16 gradient is rounded before it is sent, as in the source.
        is_rounded = gradient.dtype == "bf16"
        with ir.InsertionPoint.after(loop):
            parts = loop_ops.convert(total, gradient.element_type) if is_rounded else total
            # What shrinks the accumulator comes first. An all-reduce stays free to overlap.
            if self._is_scattered:
                summed = _before_the_rest(loop_ops.reduce(parts, ADD, len(split)), loop)
            else:
                parts = _before_the_rest(parts, loop) if is_rounded else parts
                summed = loop_ops.reduce(parts, ADD, len(split))
        for reader, number in readers:
            reader.operands[number] = summed
            if is_rounded:
                bypass(reader.operation)  # it is the cast to bf16


def _before_the_rest(value: SsaValue, loop: ir.Operation) -> SsaValue:
    """Makes the rest of the backward pass wait for the value, with a barrier.

    Otherwise XLA keeps the accumulator that it is made from until the optimizer needs it.
    """
    updates = terminator(loop_body(loop)).operands
    pairs = zip(loop.results, updates, strict=True)
    collected = [result for result, update in pairs if defining_op(update, UPDATE_SLICE)]
    operands = [value, *collected]
    barrier = loop_ops.create(BARRIER, [operand.type for operand in operands], operands)
    value, *passed_on = barrier.results
    for result, passed in zip(collected, passed_on, strict=True):
        result.replace_all_uses_except(passed, barrier)
    return value


def _accumulator_of(part: SsaValue, loop: ir.Operation) -> int | None:
    """Returns the position of the carry that the value is added to, if nothing else reads it."""
    users = users_of(part)
    if len(users) != 1 or users[0].name != ADD:
        return None
    carries = list(loop_body(loop).arguments)
    other = users[0].operands[1]
    return carries.index(other) if other in carries else None


def _retype_accumulator(
    loop: ir.Operation, position: int, part: SsaValue, sharding: ir.Attribute
) -> SsaValue:
    """Gives the carry the type of the part that is added to it. Returns the loop's result."""
    (add,), old_zeros = users_of(part), loop.operands[position].owner
    arguments = [block.arguments[position] for block in blocks(loop)]
    for value in (*arguments, add.result, loop.results[position]):
        value.set_type(part.type)
    with ir.InsertionPoint(add):
        add.operands[0] = loop_ops.constrain(part, sharding)
    with ir.InsertionPoint(loop):
        zeros = loop_ops.filled(shape_of(part), element_type(part), 0)
        loop.operands[position] = loop_ops.constrain(zeros, sharding)
    old_zeros.erase()
    total: SsaValue = loop.results[position]
    return total
