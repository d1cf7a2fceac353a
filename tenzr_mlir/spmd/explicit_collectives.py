"""Collectives that the model wrote itself, inside a shard_map, with their own lists of devices."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from tenzr_mlir.factors.axes import Axes, local_shape, prime_axes
from tenzr_mlir.graph.graph import Op, Value
from tenzr_mlir.ir.op_kinds import DYNAMIC_SLICE
from tenzr_mlir.model.collectives import DEVICE_LISTS, collective_of
from tenzr_mlir.sharding import Mesh
from tenzr_mlir.spmd.collective import ALL_GATHER, ALL_REDUCE, REDUCE_SCATTER, CollectiveOp

# The rarer collectives, and the one whose traffic each has. How much a ragged all-to-all sends
# depends on the data, so it is taken to spread the smaller of its input and its output evenly. The
# larger one has room for the worst routing.
_COUNTED_AS = {
    "ragged-all-to-all": "all-to-all",
    "send": "collective-permute",
    "cross-replica-sum": "all-reduce",
    "collective-reduce": "collective-broadcast",
}


def axes_spanned(mesh: Mesh, groups: Iterable[Sequence[int]]) -> Axes:
    """Returns the prime sub-axes along which the devices of some group differ."""
    primes = prime_axes(mesh, mesh.axis_names)
    positions = {device: position for position, device in enumerate(mesh.devices)}
    pairs = [(positions[group[0]], positions[device]) for group in groups for device in group]
    if not (primes and pairs):
        return ()
    coordinates = np.unravel_index(np.array(pairs), [axis.size for axis in primes])
    return tuple(
        axis for axis, along in zip(primes, coordinates, strict=True) if np.ptp(along, axis=1).any()
    )


def with_slices(collective: CollectiveOp, slices: Iterable[int]) -> CollectiveOp:
    """Records on an all-reduce into how many pieces each of its users slices it: 1 if it does not.

    A slice at a computed offset does not show which axes the offset follows. They are taken to be
    the all-reduce's own, as far as the sizes allow.
    """
    if collective.kind != ALL_REDUCE:
        return collective
    pieces = math.gcd(*slices) or 1
    return collective._replace(scattered_into=math.gcd(pieces, collective.group_size))


def explicit_collectives(op: Op, mesh: Mesh) -> Iterator[tuple[Value, CollectiveOp]]:
    """If the op is a collective between several devices, yields one for each tensor that it moves.

    The result of an asynchronous collective is only a handle, so there the operand stands in.
    """
    listed = collective_of(op.node.op)
    if listed is None or listed.kind == "recv":
        return
    kind, groups = _COUNTED_AS.get(listed.kind, listed.kind), listed.groups
    if not listed.has_pairs:
        groups = [[id for id in groups[0] if id >= 0] if groups else list(range(mesh.size))]
    axes = axes_spanned(mesh, groups)
    if not axes:
        return
    size = len(groups[0])
    tensors = [value for value in op.operands if value.element_bytes]  # not tokens
    if listed.kind == "ragged-all-to-all":  # the operands after these two are offsets and sizes
        tensors = [min(tensors[:2], key=lambda value: value.nbytes)]
    for position, operand in enumerate(tensors):
        moved = op.results[position] if op.kind in DEVICE_LISTS else operand
        shape = local_shape(moved.shape, moved.sharding)
        # For a stand-in, any shape will do that has as many elements as the result.
        if moved is operand and kind == REDUCE_SCATTER:
            shape = (math.prod(shape) // size,)
        elif moved is operand and kind == ALL_GATHER:
            shape = (size, *shape)
        slices = (_slices(use.op) for use in moved.uses)
        collective = CollectiveOp.over(kind, axes, shape)._replace(group_size=size)
        yield moved, with_slices(collective, slices)


def _slices(user: Op) -> int:
    """Returns how many times smaller the slice is that the op takes, or 1 if it takes none."""
    if user.kind != DYNAMIC_SLICE:
        return 1
    return round(user.operands[0].nbytes / (user.results[0].nbytes or 1)) or 1
