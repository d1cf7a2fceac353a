"""Copying out the part of a loop that makes one of its results.

A loss that is computed in chunks may count its tokens in the scan that also applies the weights:

    total, count = scan(lambda sums, chunk: sums + (loss(chunk), sum(chunk.labels > 0)))

The gradient divides by the count, so that must be known before the first microbatch. It is cheap,
but its loop is not. So it gets a loop of its own, with only the carries and ops that it needs.
"""

from typing import NamedTuple

from tenzr_mlir.ir.bindings import SsaValue, ir
from tenzr_mlir.ir.ops import nested_ops
from tenzr_mlir.model.call_graph import WHILE
from tenzr_mlir.model.microbatch_records import COPIED_RESULTS, LOOP_OP
from tenzr_mlir.passes.microbatching.op_tree import Node, Value


class LoopPart(NamedTuple):
    loop: Node
    result: Value
    carries: list[int]
    nodes: set[Node]
    """The ops directly in the loop's blocks that the result needs."""
    inputs: list[Value]
    """What those carries and ops read from outside the loop."""


def part_for(result: Value, loop: Node) -> LoopPart:
    """Returns the part of a top-level loop that one of its results and its condition need."""
    carry_of = {v: n for n, edge in enumerate(loop.edges or ()) for v in edge.targets}
    condition, body = (block.nodes[-1] for block in loop.blocks)
    carries, nodes, inputs = set[int](), set[Node](), []
    pending = [result, *condition.operands]
    while pending:
        value = pending.pop()
        if (carry := carry_of.get(value)) is not None:
            if carry not in carries:
                carries.add(carry)
                pending += (loop.operands[carry], body.operands[carry])
        elif value in loop.inputs:
            inputs.append(value)
        elif (node := value.producer) and node.parent is loop and node not in nodes:
            nodes.add(node)
            pending += (each for inner in node.walk() for each in inner.operands)
    return LoopPart(loop, result, sorted(carries), nodes, inputs)


def copy_part(part: LoopPart) -> None:
    """Puts a copy of the part right after its loop, and has the result's users read that."""
    loop = part.loop
    context, operands = loop.op.context, [loop.operands[n].ssa for n in part.carries]
    types, at = [each.type for each in operands], ir.InsertionPoint.after(loop.op)
    attributes: dict[str, ir.Attribute] = {
        COPIED_RESULTS: ir.DenseI64ArrayAttr.get(part.carries, context)
    }
    with context, loop.op.location:
        copy = ir.Operation.create(WHILE, types, operands, attributes, regions=2, ip=at)
        for block, region in zip(loop.blocks, copy.regions, strict=True):
            own = region.blocks.append(*types)
            arguments = (block.arguments[n].ssa for n in part.carries)
            copies: dict[SsaValue, SsaValue] = dict(zip(arguments, own.arguments, strict=True))
            for node in (each for each in block.nodes if each in part.nodes):
                clone = node.op.clone(ip=ir.InsertionPoint(own)).operation
                for op in nested_ops(clone):
                    for position, operand in enumerate(op.operands):
                        op.operands[position] = copies.get(operand, operand)
                copies.update(zip(node.op.results, clone.results, strict=True))
            returned = [each.ssa for each in block.nodes[-1].operands]
            if block is loop.blocks[1]:
                returned = [returned[n] for n in part.carries]
            returned = [copies.get(each, each) for each in returned]
            ir.Operation.create("stablehlo.return", operands=returned, ip=ir.InsertionPoint(own))
    for op in nested_ops(copy):
        op.attributes[LOOP_OP] = ir.UnitAttr.get(context)
    position = part.carries.index(loop.results.index(part.result))
    part.result.ssa.replace_all_uses_with(copy.results[position])
