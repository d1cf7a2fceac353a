"""Finding the ops behind a total that the microbatches need, if those are cheap enough to go first.

The number of unmasked tokens comes from the labels alone, so it can be counted on the whole batch
before the loop. A batch norm's mean cannot, since that would run the model on the whole batch.
"""

import math
from collections.abc import Mapping, Set
from typing import NamedTuple

from tenzr_mlir.ir.bindings import ir
from tenzr_mlir.kernels.targets import is_kernel
from tenzr_mlir.model.call_graph import WHILE
from tenzr_mlir.model.dataflow import BARRIER
from tenzr_mlir.model.microbatch_records import COPIED_RESULTS, LOOP_OP
from tenzr_mlir.passes.microbatching import op_kinds as kinds
from tenzr_mlir.passes.microbatching.loop_fission import LoopPart, part_for
from tenzr_mlir.passes.microbatching.op_tree import COMPOSITE, Block, Node, Use, Value
from tenzr_mlir.passes.microbatching.trip_labels import Label, Rows

# XLA fuses these into a reduction, so their results take no memory however large they are.
_FUSED = kinds.ELEMENTWISE | kinds.IDENTITIES | {kinds.BROADCAST, kinds.IOTA, kinds.RESHAPE}


class CheapOps(NamedTuple):
    nodes: set[Node]
    """The top-level ops to run on the whole batch."""
    past_barriers: list[tuple[Use, Value]]
    """Their uses that must read a barrier's operand, since its others are not cheap. Remat puts one
    barrier on all the inputs of a loss, both its activations and its labels."""
    loop_parts: list[LoopPart]
    """What they need of loops whose other parts are not cheap."""


def cheap_ops_behind(
    total: Value, labels: Mapping[Value, Label], whole: Set[Value], size: int
) -> CheapOps | None:
    """Returns the ops between the batch and the total, or None if one of them is not cheap.

    Args:
        total: A top-level value that is reduced over the batch.
        labels: What the forward analysis has found so far.
        whole: The values with rows that already exist for the whole batch.
        size: The elements of the largest batch argument.
    """

    def is_cheap(node: Node) -> bool:
        """An op is cheap if it applies no weights, and makes nothing larger than the batch."""
        has_rows = [isinstance(labels.get(each), Rows) for each in node.operands]
        if not any(has_rows) or node.kind in _FUSED:
            return True
        if node.kind in kinds.CONTRACTIONS:
            return all(has_rows) and not node.results[0].shape
        is_small = all(math.prod(each.shape) <= size for each in node.results)
        return is_small and not is_kernel(node.op)

    found, pending, seen = CheapOps(set(), [], []), [total], set()
    while pending:
        node = (value := pending.pop()).producer
        if node is None or value in seen or value not in labels or value in whole:
            continue
        seen.add(value)
        if node.kind == WHILE and len((part := part_for(value, node)).carries) < len(node.results):
            inner = [each for own in part.nodes for each in own.walk()]
            if not all(is_cheap(each) and each.kind != COMPOSITE for each in inner):
                return None
            found.loop_parts.append(part)
            pending += part.inputs
        elif all(map(is_cheap, node.walk())):
            found.nodes.add(node)
            for use in (u for each in node.walk() for u in each.uses if u.value in node.inputs):
                has_rows = isinstance(labels.get(use.value), Rows)
                pending.append(source := _before_barriers(use.value) if has_rows else use.value)
                if source is not use.value:
                    found.past_barriers.append((use, source))
        else:
            return None
    return found


def _before_barriers(value: Value) -> Value:
    while value.edge and value.producer and value.producer.kind == BARRIER:
        value = value.edge.sources[0].value
    return value


def copy_shared_ops(step: Block, cheap: Set[Node], size: int) -> bool:
    """Gives the cheap ops their own copy of each large value that others read too.

    One-hot labels may be both summed and multiplied by the logits. The sum's copy is fused into it,
    whereas a shared value would be stored for the whole batch. Returns whether any was copied.
    """
    first, copies = set(cheap), dict[Node, ir.Operation]()
    for node in reversed(step.nodes):
        if node.kind not in _FUSED or node.blocks or math.prod(node.results[0].shape) <= size:
            continue
        uses = node.results[0].uses
        if not (own := [use for use in uses if use.node in first]):
            continue
        first.add(node)
        if any(use.node not in first or use.node in copies for use in uses):
            context = node.op.context
            copy = copies[node] = node.op.clone(ip=ir.InsertionPoint.after(node.op)).operation
            copy.attributes[LOOP_OP] = ir.UnitAttr.get(context)
            copy.attributes[COPIED_RESULTS] = ir.DenseI64ArrayAttr.get([0], context)
            for use in own:
                copies.get(use.node, use.node.op).operands[use.position] = copy.result
    return bool(copies)
