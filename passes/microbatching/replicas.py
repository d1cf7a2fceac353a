"""Letting each data-parallel replica add up its own gradients, so that they are reduced only once.

If XLA partitions a loop over microbatches, every iteration all-reduces its gradients. So for 4
microbatches on 8 replicas, the loop is built for 32, and then goes into a manual computation:

    parts = manual_computation(x: ["data"], w) {
      for m in range(4):
          g += gradient(w, x[m])          x has the replica's own 4 of the 32
    }
    g = parts.sum(0)                      the step's only all-reduce

Any other axis stays automatic. `passes.pipeline` starts from the same loop of 32.
"""

from typing import NamedTuple

from tenzr_mlir.ir.bindings import SsaValue, ir
from tenzr_mlir.ir.op_kinds import CONSTANT, DYNAMIC_SLICE, RESHAPE, UPDATE_SLICE
from tenzr_mlir.ir.ops import (
    attribute,
    blocks,
    body_of,
    bypass,
    children,
    entries,
    loop_body,
    nested_ops,
    terminator,
)
from tenzr_mlir.ir.values import defining_op, element_type, shape_of, users_of
from tenzr_mlir.model.microbatch_records import (
    DATA_AXES,
    HAS_ROUNDED_PARTS,
    MICROBATCH_NUMBER,
    REPLICAS,
    WHOLE_SHARDINGS,
)
from tenzr_mlir.passes.microbatching import loop_ops
from tenzr_mlir.passes.microbatching.data_axes import Replicas
from tenzr_mlir.passes.microbatching.manual import ManualRegion, Split, drop_axes


class Output(NamedTuple):
    """A result of the loop. With no `combiner` and no `dim`, all microbatches make the same."""

    total: SsaValue
    part: SsaValue
    """What one microbatch gives to it."""
    combiner: str | None = None
    dim: int | None = None
    """For a result of each example, the dimension that numbers the microbatches."""

    def reduced(self, parts: SsaValue) -> SsaValue:
        """Combines the devices' totals. They travel in bf16 if the source's sums would."""
        assert self.combiner is not None
        for user in users_of(self.total):
            if HAS_ROUNDED_PARTS in user.attributes:
                parts = loop_ops.convert(parts, element_type(user.result))
        return loop_ops.reduce(
            parts, self.combiner, len(shape_of(parts)) - len(shape_of(self.total))
        )


def outputs_of(loop: ir.Operation) -> list[Output]:
    """Reads back how `loop_builder` updates each carry but the counter."""
    body, outputs = loop_body(loop), []
    carries = zip(loop.results, body.arguments, terminator(body).operands, strict=True)
    for total, carry, following in list(carries)[1:]:
        if not (users := users_of(carry)):
            outputs.append(Output(total, following))
        elif (update := users[0]).name == UPDATE_SLICE:
            dim = list(update.operands)[2:].index(body.arguments[0])
            outputs.append(Output(total, update.operands[1], dim=dim))
        else:
            outputs.append(Output(total, update.operands[0], combiner=update.name))
    return outputs


def inputs_by_microbatch(loop: ir.Operation, count: int) -> dict[SsaValue, int]:
    """Returns the values from which each iteration takes its slice, with the dimension of that.

    Afterwards the counter only indexes those and the outputs, so a replica can count from 0. Ops
    that need the microbatch's own number, as a dropout mask does, take it from one more such value.
    """
    body, inputs = loop_body(loop), dict[SsaValue, int]()
    counter, increment = body.arguments[0], terminator(body).operands[0].owner
    carries, others = list(body.arguments), []
    for user, position in [(use.owner.operation, use.operand_number) for use in counter.uses]:
        grouped = defining_op(user.operands[0], RESHAPE) if user.name == DYNAMIC_SLICE else None
        if grouped and not is_made_in(grouped.operands[0], loop):
            grouped.move_before(loop)
            inputs[grouped.result] = position - 1
        elif user != increment and not (user.name == UPDATE_SLICE and user.operands[0] in carries):
            others.append((user, position))
    if others:
        with ir.InsertionPoint(loop):
            numbers = loop_ops.iota(count)
        with ir.InsertionPoint.at_block_begin(body):
            number = loop_ops.reshape(loop_ops.dynamic_slice(numbers, {0: counter}, [1]), ())
        ir.OpResult(number).owner.attributes[MICROBATCH_NUMBER] = ir.UnitAttr.get()
        inputs[numbers] = 0
        for user, position in others:
            user.operands[position] = number
    return inputs


def is_made_in(value: SsaValue, op: ir.Operation) -> bool:
    """Returns whether the value is defined anywhere in the op's regions."""
    owner = value.owner
    around = owner.owner.operation if isinstance(owner, ir.Block) else owner.operation.parent
    while around is not None and around.operation != op:
        around = around.parent
    return around is not None


def assign_to_replicas(module: ir.Operation, loop: ir.Operation, replicas: Replicas) -> None:
    """Records the replicas, and takes their axes out of the shardings in the loop."""
    i32 = ir.IntegerType.get_signless(32)
    module.attributes[REPLICAS] = ir.IntegerAttr.get(i32, replicas.size)
    module.attributes[DATA_AXES] = ir.ArrayAttr.get(list(map(ir.StringAttr.get, replicas.axes)))
    for op in nested_ops(loop):
        if changed := drop_axes(op, replicas.axes, replicas.mesh):
            op.attributes[WHOLE_SHARDINGS] = ir.DictAttr.get(changed)


def run_on_replicas(loop: ir.Operation, count: int, replicas: Replicas) -> None:
    """Deals out the loop's iterations, so that each replica runs `count` of them."""
    axes = replicas.axes
    with ir.InsertionPoint(loop):
        region = ManualRegion(replicas.mesh, axes)
    outputs = outputs_of(loop)
    inputs = inputs_by_microbatch(loop, count * replicas.size)
    region.op.move_before(loop)
    condition = terminator(body_of(loop)).operands[0].owner
    with ir.InsertionPoint(condition):
        condition.operands[1] = loop_ops.filled((), element_type(condition.operands[1]), count)
    region.body.append(loop)
    with ir.InsertionPoint(loop):
        splits: dict[SsaValue, Split] = {value: {dim: axes} for value, dim in inputs.items()}
        _capture(region, loop, splits)
        for position, output in enumerate(outputs, start=1):
            if output.dim is not None:
                _shrink_buffer(loop, position, output.dim, count)
    readers = [[(use.owner, use.operand_number) for use in o.total.uses] for o in outputs]
    with ir.InsertionPoint(region.body):
        for total, _, combiner, dim in outputs:
            if combiner:
                region.give(loop_ops.reshape(total, (1, *shape_of(total))), {0: axes})
            else:
                region.give(total, {} if dim is None else {dim: axes})
    results = region.finish()
    with ir.InsertionPoint.after(region.op):
        totals = [o.reduced(r) if o.combiner else r for o, r in zip(outputs, results, strict=True)]
    for total, uses in zip(totals, readers, strict=True):
        for reader, position in uses:
            reader.operands[position] = total


def run_on_one_replica(manual: ir.Operation) -> None:
    """Undoes `run_on_replicas` as far as `merge` needs, which then mends the types."""
    body = body_of(manual)
    for argument, operand in zip(body.arguments, manual.operands, strict=True):
        argument.replace_all_uses_with(operand)
    for op in nested_ops(manual):
        if MICROBATCH_NUMBER in op.attributes:
            taken = ir.OpResult(op.operands[0]).owner
            op.result.replace_all_uses_with(taken.operands[1])
        if (stated := attribute(op, WHOLE_SHARDINGS)) is not None:
            del op.attributes[WHOLE_SHARDINGS]
            for name, sharding in entries(stated).items():
                op.attributes[name] = sharding
    *ops, end = children(manual)
    for op in ops:
        op.move_before(manual.block.operations[0] if op.name == CONSTANT else manual)
    bypass(manual, list(end.operands))


def _capture(region: ManualRegion, loop: ir.Operation, splits: dict[SsaValue, Split]) -> None:
    """Makes what the loop reads from outside an argument. Scalar constants are copied instead."""
    ops = nested_ops(loop)
    local: dict[SsaValue, SsaValue] = {value: value for op in ops for value in op.results}
    local |= {value: value for op in ops for block in blocks(op) for value in block.arguments}
    for op in ops:
        for position in range(len(op.operands)):
            value = op.operands[position]
            if value not in local:
                if not shape_of(value) and (constant := defining_op(value, CONSTANT)):
                    local[value] = constant.clone().result
                else:
                    local[value] = region.take(value, splits.get(value))
            op.operands[position] = local[value]


def _shrink_buffer(loop: ir.Operation, position: int, dim: int, count: int) -> None:
    """Gives a carry that collects each microbatch's results room for only `count` of them."""
    buffer = loop.results[position]
    shape = tuple(count if n == dim else size for n, size in enumerate(shape_of(buffer)))
    loop.operands[position] = empty = loop_ops.filled(shape, element_type(buffer), 0)
    body = loop_body(loop)
    arguments = (block.arguments[position] for block in blocks(loop))
    for value in (*arguments, terminator(body).operands[position], buffer):
        value.set_type(empty.type)
