"""Which layer each temporary at the peak belongs to, and what it is there for.

Flax NNX and PyTorch record no scopes, so a layer is known by its weights. Each value goes with the
next weight that it meets. In

    h = norm(x) @ up[3]
    y = x + gelu(h) @ down[3]
    z = norm(y) @ up[4]

x and h belong to layer 3, and y to layer 4, whose backward pass needs it. The gradient of a weight
belongs to the layer of the weight that it goes on to update.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import takewhile

from tenzr_mlir.analysis.schema import TemporaryMemory
from tenzr_mlir.graph.graph import Loop, Op, Value
from tenzr_mlir.ir.op_kinds import BROADCAST
from tenzr_mlir.structure.layers import Stack
from tenzr_mlir.structure.structure import Structure

_HEAD = "head"
_OTHER = "other values"


def temporaries_by_layer(
    structure: Structure, at_peak: Mapping[tuple[Op, Value | None], int]
) -> tuple[TemporaryMemory, ...]:
    """Returns the bytes of each scope, layer and role, the largest first."""
    layers = _layers_of_values(structure)
    totals = Counter[tuple[str, str, str]]()
    for (owner, value), nbytes in at_peak.items():
        layer = layers.get(value, "") if value else ""
        totals[owner.scope, layer, _role_of(structure, value)] += nbytes
    return tuple(TemporaryMemory(*key, nbytes) for key, nbytes in totals.most_common())


def temporaries_by_role(structure: Structure, at_peak: Mapping[Value | None, int]) -> Counter[str]:
    """Returns what the estimate's temporaries are at the peak, such as gradients of weights."""
    by_role = Counter[str]()
    for value, nbytes in at_peak.items():
        by_role[_role_of(structure, value)] += nbytes
    return by_role


def _role_of(structure: Structure, value: Value | None) -> str:
    if value is None:
        return _OTHER
    if value in structure.weight_views:
        return "copies of weights"
    if value.producer and value.producer.kind == BROADCAST:
        # Zeros say nothing by themselves, but a loop may start its stack of gradients from them.
        made = (result for use in value.uses for result in use.op.results)
        value = next((result for result in made if result.shape == value.shape), value)
    if any(value in head.values for head in structure.heads):
        return "logits"
    counts = Counter(structure.dimensions.of(value))
    if any(scores <= counts for scores in structure.score_dimensions):
        return "attention scores"
    dimensions = structure.dimensions.all_in(value)
    has_tokens = not structure.tokens.isdisjoint(dimensions)
    if value in structure.backward:
        return "gradients of activations" if has_tokens else "gradients of weights"
    if has_tokens:
        return "activations"
    # A scan stacks the casts of its weights for the backward pass. A stack is no view of them.
    weights = (read.argument for read in structure.weight_reads.values())
    is_copy = any(dimensions ^ structure.dimensions.all_in(w) <= structure.scanned for w in weights)
    return "copies of weights" if is_copy else _OTHER


def _layers_of_values(structure: Structure) -> dict[Value, str]:
    """Walks the ops from last to first, so that each value ends with its first user's layer."""
    of_weights = _layers_of_weights(structure)
    of_ops = {op: of_weights[read.argument] for op, read in structure.weight_reads.items()}
    # All of a scan's body is one layer, even what follows its last weight.
    scans = {
        loop: of_ops[stack.reads[0][0].op]
        for stack in structure.stacks
        for loop in _loops_over(structure, stack)
    }
    of_ops |= {op: scans[op.loop] for op in structure.ops if op.loop in scans}
    of_ops |= {op: _HEAD for head in structure.heads for op in head.ops}  # it may share a weight
    roles = structure.roles
    weight_of = {**roles.updates, **roles.gradients, **structure.weight_views}
    known = {value: of_weights[w] for value, w in weight_of.items() if w in of_weights}
    known |= {value: _HEAD for head in structure.heads for value in head.values}
    layers = dict(known)
    for op in reversed(structure.ops):
        # A scalar, such as the norm by which gradients are clipped, goes to every layer.
        of_results = (layers[value] for value in op.results if value.shape and value in layers)
        if layer := of_ops.get(op) or next(of_results, None):
            layers.update((value, layer) for value in op.operands if value not in known)
    return layers


def _loops_over(structure: Structure, stack: Stack) -> set[Loop]:
    """Returns a scan's loops in both passes. The backward one may read only copies of weights."""
    if stack.loop is None:
        return set()
    dimensions = structure.dimensions
    depth = dimensions.all_in(stack.reads[0][0].argument) & structure.scanned
    as_long = (op for op in structure.ops if op.loop and op.loop.trip_count == stack.layers)
    slicing = (op.loop for op in as_long if depth & dimensions.all_in(*op.operands))
    return {stack.loop, *filter(None, slicing)}


def _layers_of_weights(structure: Structure) -> dict[Value, str]:
    """Names a layer by the path that only its weights share, such as "params/layers/3".

    A weight outside the layers, such as an embedding, goes by its own path.
    """
    weights = {read.argument for read in structure.weight_reads.values()}
    paths = {w: structure.slots[w].path if w in structure.slots else "" for w in weights}
    names = dict(paths)
    for members, numbered in _layers(structure):
        columns = zip(*(paths[weight].split("/") for weight in members), strict=False)
        shared = [column[0] for column in takewhile(lambda names: len(set(names)) == 1, columns)]
        others = (paths[weight].split("/") for weight in weights - members)
        is_distinct = any(shared) and all(path[: len(shared)] != shared for path in others)
        names |= dict.fromkeys(members, "/".join(shared) if is_distinct else numbered)
    return names


def _layers(structure: Structure) -> Iterator[tuple[set[Value], str]]:
    """Yields the weights of each layer, with a name for one whose paths say nothing."""
    for number, stack in enumerate(structure.stacks):
        where = f"stack {number}, " if len(structure.stacks) > 1 else ""
        for index, reads in enumerate(stack.reads):
            name = f"{stack.layers} scanned layers" if stack.loop else f"layer {index}"
            yield {read.argument for read in reads}, where + name
