"""Deciding which of a step's top-level ops run before the loop, in it, and after it.

An op that reads or makes rows is in the loop, and so is whatever lies between two such ops. Two
more kinds of op could be on either side, and go in because that takes less memory:

- A linear op on partial results, if it makes nothing larger. The gradients of a tied embedding
  then share one accumulator, and a gradient is resharded before it is accumulated.
- A cast, a view or another elementwise op that only the loop reads. Outside, it would keep a second
  copy of a weight for the whole step, and with FSDP a gathered one.
"""

from typing import NamedTuple

from tenzr_mlir.passes.microbatching import op_kinds as kinds
from tenzr_mlir.passes.microbatching.op_kinds import stablehlo_ops
from tenzr_mlir.passes.microbatching.op_tree import Block, Node, Value
from tenzr_mlir.passes.microbatching.refusals import repeats_effect
from tenzr_mlir.passes.microbatching.trip_labels import Labeling, Partial, Rows
from tenzr_mlir.support.errors import TenzrError

_VIEWS = kinds.IDENTITIES | stablehlo_ops("reshape slice transpose")
_BEFORE_ACCUMULATING = _VIEWS | stablehlo_ops("add convert reduce subtract")
_RECOMPUTED = _VIEWS | kinds.ELEMENTWISE | {kinds.BROADCAST, kinds.IOTA, kinds.UNINITIALIZED}


class Placement(NamedTuple):
    """Each part is in program order."""

    before: list[Node]
    loop: list[Node]
    after: list[Node]


def place_ops(step: Block, labeling: Labeling) -> Placement:
    """Places the step's ops, and takes the labels off those that are outside the loop.

    Raises:
        TenzrError: The loop would be empty, or would repeat an effect.
    """
    nodes = step.nodes[:-1]
    loop = {use.node.top for use, label in labeling.wanted.items() if isinstance(label, Rows)}
    loop |= {node for node in nodes if any(_has_rows(v, labeling) for v in _inside(node))}
    if not loop:
        raise TenzrError("The step cannot run in microbatches: no op reads the batch.")
    needed = _ancestors(nodes, loop)
    for node in nodes:
        if node in needed:
            is_partial = any(isinstance(labeling.labels.get(v), Partial) for v in node.results)
            is_inside = is_partial or any(each.producer in loop for each in node.inputs)
        else:
            is_inside = _shrinks_accumulators(node, loop, labeling)
        if is_inside:
            loop.add(node)
    needed = _ancestors(nodes, loop)
    for node in reversed(nodes):
        if node in needed and node.kind in _RECOMPUTED and _only_read_in(node, loop):
            loop.add(node)
    for node in nodes:
        if node not in loop:
            labeling.forget(node)
        elif effect := next(filter(kinds.has_effect, node.walk()), None):
            raise repeats_effect(effect)
    return Placement(
        [node for node in nodes if node in needed and node not in loop],
        [node for node in nodes if node in loop],
        [node for node in nodes if node not in needed and node not in loop],
    )


def _inside(top: Node) -> list[Value]:
    return [value for node in top.walk() for value in node.defined] if top.blocks else top.results


def _has_rows(value: Value, labeling: Labeling) -> bool:
    return isinstance(labeling.labels.get(value), Rows)


def _ancestors(nodes: list[Node], of: set[Node]) -> set[Node]:
    found = set(of)
    for node in reversed(nodes):
        if node in found:
            found.update(each.producer for each in node.inputs if each.producer)
    return found


def _only_read_in(node: Node, loop: set[Node]) -> bool:
    return all(use.node.top in loop for result in node.results for use in result.uses)


def _shrinks_accumulators(node: Node, loop: set[Node], labeling: Labeling) -> bool:
    if node.kind not in _BEFORE_ACCUMULATING:
        return False
    if not isinstance(labeling.labels.get(node.results[0]), Partial):
        return False
    if node.kind == kinds.CONVERT and node.results[0].element.width < 32:
        return False
    # The other inputs must be ready before the loop, and a reduction's are constants.
    partial, others = node.inputs[:1], node.inputs[1:]
    if node.kind != "stablehlo.reduce":
        partial, others = node.inputs, []
    return not any(each.producer and each.producer.inputs for each in others) and all(
        each.producer in loop
        and isinstance(labeling.labels.get(each), Partial)
        and len(each.uses) == 1
        for each in partial
    )
