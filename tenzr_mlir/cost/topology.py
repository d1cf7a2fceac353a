"""The time of a collective over the links that its group really crosses.

Consecutive device ids share a node or a slice, and fill a slice's torus with its last axis fastest.
A group that spans several nodes runs inside them and between them at once, so the slower of the two
decides. Between nodes, the group has the NICs of all its members there. So on 4 nodes of 8 GPUs, an
all-gather over all 32 gets eight NICs of each node, and one over the 4 GPUs of equal rank gets one.
Where the groups do not line up with the nodes, as groups of 6 in nodes of 8, the slowest decides.
"""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from tenzr_mlir.cost.chips import NETWORK_LATENCY, TORUS_EFFICIENCY, Chip, NodeLinks, Torus
from tenzr_mlir.factors.axes import prime_axes, prime_factors
from tenzr_mlir.sharding import Mesh, SubAxis
from tenzr_mlir.sharding.mesh import custom_order
from tenzr_mlir.spmd.collective import ALL_TO_ALL, PERMUTE, CollectiveOp


class Path(NamedTuple):
    """A collective takes `latency` + its wire bytes / `rate`."""

    rate: float
    latency: float


def path_of(chip: Chip, mesh: Mesh, kind: str, axes: frozenset[SubAxis], group_size: int) -> Path:
    # A permute's groups are pairs, and some pair crosses each boundary along its axes.
    members = None if kind == PERMUTE else group_size
    paths = [
        _path_of_group(chip, mesh, kind, ids[:members])
        for ids in _groups(chip.node_size, mesh, axes)
    ]
    return Path(min(path.rate for path in paths), max(path.latency for path in paths))


@lru_cache(maxsize=256)
def _members_by_node(
    mesh: Mesh, node_size: int, axes: frozenset[SubAxis], group_size: int | None
) -> list[Counter[int]]:
    groups = _groups(node_size, mesh, axes)
    return [Counter(device // node_size for device in ids[:group_size]) for ids in groups]


def network_share(chip: Chip, mesh: Mesh, collective: CollectiveOp) -> float:
    """Returns the share of a device's wire bytes that leave its node, in the worst group."""
    axes = collective.sub_axes or frozenset(prime_axes(mesh, collective.axes))
    size = None if collective.kind == PERMUTE else collective.group_size
    groups = _members_by_node(mesh, chip.node_size, axes, size)
    return max(_network_share(chip, collective.kind, members) for members in groups)


@lru_cache(maxsize=256)
def members_in_node(mesh: Mesh, node_size: int, axes: frozenset[SubAxis]) -> int | None:
    """Returns the fewest devices that a group has in a node, or None if no group spans nodes."""
    by_node = _members_by_node(mesh, node_size, axes, None)
    return min((min(members.values()) for members in by_node if len(members) > 1), default=None)


def _path_of_group(chip: Chip, mesh: Mesh, kind: str, group: Sequence[int]) -> Path:
    members = Counter(device // chip.node_size for device in group)
    nodes, fullest = len(members), max(members, key=members.__getitem__)
    local = [device for device in group if device // chip.node_size == fullest]
    if len(local) == 1:
        inside = Path(math.inf, 0)
    elif isinstance(chip.links, NodeLinks):
        # Without a switch, a permute uses one link, and other kinds one to each peer.
        peers = 1 if chip.links.has_switch or kind == PERMUTE else len(local) - 1
        inside = Path(chip.links.rate * peers, chip.links.latency)
    else:
        inside = _in_slice(chip.links, min(mesh.size, chip.node_size), local, kind)
    if nodes == 1:
        return inside
    between = chip.network_bandwidth * chip.efficiency.network / _network_share(chip, kind, members)
    return Path(min(inside.rate, between), inside.latency + NETWORK_LATENCY * math.log2(nodes))


def _network_share(chip: Chip, kind: str, members: Counter[int]) -> float:
    """`members` has how many devices the group has in each node."""
    if len(members) == 1:
        return 0
    if kind == PERMUTE:
        return 1
    if kind != ALL_TO_ALL and isinstance(chip.links, NodeLinks):
        # NCCL runs rings through all the members, so all wire bytes cross each node's boundary.
        return 1 / min(members.values())
    # An all-to-all sends each piece itself, and a slice one copy for all its devices.
    nics = 1 if kind == ALL_TO_ALL else min(members.values())
    return (1 - 1 / len(members)) / (1 - 1 / members.total()) / nics


@cache
def slice_shape(links: Torus, devices: int) -> tuple[int, ...]:
    """Returns the axes of a slice's torus of chips, and then the devices of one chip.

    The torus is as near to a cube as can be.
    """
    per_chip = math.gcd(devices, links.devices_per_chip)
    shape = [1] * links.axes
    for prime in prime_factors(devices // per_chip):
        shape[shape.index(min(shape))] *= prime
    return (*sorted(shape), per_chip)


def _in_slice(links: Torus, devices: int, group: Sequence[int], kind: str) -> Path:
    """The devices of a chip share its links, as the GPUs of a node share its NICs."""
    *shape, per_chip = slice_shape(links, devices)
    members = Counter(device // per_chip for device in group)
    together = min(members.values())  # the devices of the group on one chip
    on_chip = links.on_chip_rate * TORUS_EFFICIENCY if together > 1 else math.inf
    if len(members) == 1:
        return Path(on_chip, links.latency)
    rate, latency = _on_torus(links, shape, list(members), kind)
    share = (1 if kind == ALL_TO_ALL else together) / per_chip
    if kind != PERMUTE:  # a part of the wire bytes stays on the chip
        share *= (1 - 1 / len(group)) / (1 - 1 / len(members))
    return Path(min(rate * share, on_chip), latency)


def _on_torus(links: Torus, shape: Sequence[int], chips: Sequence[int], kind: str) -> Path:
    """Each axis of the torus that the chips spread along adds its links."""
    # A cube wraps only if all its sides do.
    may_wrap = links.axes == 2 or all(side % links.wraps_at == 0 for side in shape)
    link_count, hops, longest = 0.0, 0.0, 1
    for dim, side in enumerate(shape):
        places = sorted({chip // math.prod(shape[dim + 1 :]) % side for chip in chips})
        if len(places) > 1:
            stride = places[1] - places[0]  # so many groups share each link
            is_ring = may_wrap and side % links.wraps_at == 0 and len(places) * stride == side
            link_count += (1 + is_ring) / stride
            hops += (places[-1] - places[0]) / (1 + is_ring)
            longest = max(longest, len(places))
    rate = links.rate * TORUS_EFFICIENCY
    if kind == PERMUTE:
        return Path(rate, links.latency)
    if kind == ALL_TO_ALL:  # a piece crosses a quarter of the longest axis on average
        return Path(rate * link_count / max(longest / 4, 1), links.latency * hops)
    return Path(rate * link_count, links.latency * hops)


@lru_cache(maxsize=16)  # each kind of collective asks for the same groups
def _groups(node_size: int, mesh: Mesh, axes: frozenset[SubAxis]) -> list[list[int]]:
    """Returns the ids of each group along the axes, or of only the first if all lie alike."""
    blocks = {name: math.prod(mesh.shape[dim:]) for dim, name in enumerate(mesh.axis_names)}
    boundaries = set(blocks.values())
    positions = np.arange(mesh.size)
    firsts = positions.copy()  # for each position in the mesh, the first one of its group
    for name, pre_size, size in axes:
        stride = blocks[name] // (pre_size * size)
        firsts -= positions // stride % size * stride
        boundaries.add(stride)
    lines_up = all(block % node_size == 0 or node_size % block == 0 for block in boundaries)
    lie_alike = max(mesh.devices) < node_size or (lines_up and custom_order(mesh) is None)
    devices = np.array(mesh.devices)
    chosen = [0] if lie_alike else np.unique(firsts)
    return [devices[firsts == first].tolist() for first in chosen]
