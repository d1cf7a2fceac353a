"""Replacing a layer's conditionals by selects, where stages would take different branches.

XLA's partitioner puts collectives into a branch, and a collective permute waits for every device.
So `cond(layer % 2, local, global)` would hang as soon as two stages disagree.
"""

from collections.abc import Iterator

from tenzr_mlir.ir.bindings import SsaValue, ir
from tenzr_mlir.ir.op_kinds import BRANCHES, WHILE
from tenzr_mlir.ir.ops import blocks, bypass, nested_ops
from tenzr_mlir.passes.pipeline import ops
from tenzr_mlir.passes.pipeline.cloning import inputs_of
from tenzr_mlir.support.reachable import reachable


def select_in_place_of_branches(scan: ir.Operation) -> int:
    """Runs all branches of each conditional that may depend on the layer. Returns how many did."""
    conditionals = [op for op in nested_ops(scan) if op.name in BRANCHES]
    varying = [op for op in conditionals if _may_vary(op.operands[0])]
    for conditional in reversed(varying):  # inner ones first
        results = []
        for block in list(blocks(conditional)):
            *inner, end = (view.operation for view in block)
            for op in inner:
                op.move_before(conditional)
            results.append(list(end.operands))
        # An index that is out of range takes the last branch, as a false predicate does.
        choice, chosen = conditional.operands[0], results.pop()
        with ir.InsertionPoint(conditional):
            for number, values in enumerate(results):
                is_taken = (
                    choice if conditional.name == "stablehlo.if" else ops.equals(choice, number)
                )
                chosen = [ops.select(is_taken, *pair) for pair in zip(values, chosen, strict=True)]
        bypass(conditional, chosen)
    return len(varying)


def _may_vary(predicate: SsaValue) -> bool:
    def sources(value: SsaValue) -> Iterator[SsaValue]:
        if isinstance(value, ir.OpResult):
            yield from inputs_of(value.owner.operation)

    owners = (value.owner for value in reachable([predicate], sources))
    return any(isinstance(block, ir.Block) and block.owner.name == WHILE for block in owners)
