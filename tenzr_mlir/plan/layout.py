"""What an [activations] table means for one tensor.

Take a query of [8, 4096, 32, 128], under

    batch = "fsdp"
    sequence = ["context", "tensor"]
    features = "tensor"
    heads = ["tensor", "context"]

It is made as [fsdp, context, tensor, -], since features have the first claim on "tensor". On its
way into attention, an all-to-all turns it into [fsdp, -, (tensor, context), -]. The residual stream
has no features, and is [fsdp, (context, tensor), -].

A dimension takes as many of its axes as divide it. So if there are fewer KV heads than devices,
several devices hold a copy of the same one.
"""

from collections.abc import Iterator, Mapping
from enum import Enum, auto
from functools import cache
from itertools import groupby, pairwise

from tenzr_mlir.factors.axes import (
    Axes,
    Sharding,
    all_axes,
    num_shards,
    prime_axes,
    without,
)
from tenzr_mlir.plan.activations import DIMENSIONS, Activations
from tenzr_mlir.sharding import Mesh
from tenzr_mlir.structure.boundaries import Crossing
from tenzr_mlir.structure.kinds import Kind, KindedPart, KindedShape

# With so many features to a device, padding costs next to nothing. So a vocabulary of 50,257 is
# split unevenly, which XLA allows inside a program.
_PADDED_SHARD = 256


class Zone(Enum):
    """Where in a layer a tensor is."""

    OUTSIDE = auto()
    GATHERED = auto()
    """Before a matmul that tensor parallelism splits, which needs all of the sequence."""
    HALFWAY = auto()
    """Before a gather. With 2 KV heads and context=8, a key is [-, 4 ways, 2 ways, -]."""
    ATTENTION = auto()
    UNROUTED = auto()
    """Tokens that are sorted by expert, but are still with their examples."""
    STORED = auto()
    """A weight whose features have only a part of an axis, which a signature cannot say."""
    PERMUTED = auto()
    """The same with that part first, so that an all-gather along the rest leaves just it."""
    LOOKUP = auto()
    """At an embedding. The devices that share its width look up each other's tokens too."""


_ZONES = {
    # An all-reduce and a slice become a reduce-scatter. Left to find that, XLA may not.
    Crossing.LAYER: (Zone.GATHERED, Zone.OUTSIDE),
    Crossing.WEIGHT: (Zone.STORED, Zone.PERMUTED, Zone.OUTSIDE),
    Crossing.GRADIENT: (Zone.PERMUTED, Zone.STORED),
    Crossing.TABLE: (),
    Crossing.LOOKED_UP: (Zone.GATHERED, Zone.OUTSIDE),
    Crossing.SCATTERED: (Zone.OUTSIDE, Zone.GATHERED),
    Crossing.GATHER: (Zone.OUTSIDE, Zone.GATHERED),
    Crossing.ATTEND: (Zone.OUTSIDE, Zone.HALFWAY, Zone.ATTENTION),
    Crossing.ATTENDED: (Zone.ATTENTION, Zone.HALFWAY, Zone.OUTSIDE),
    Crossing.DISPATCH: (Zone.UNROUTED, Zone.OUTSIDE),
    Crossing.COMBINE: (Zone.OUTSIDE, Zone.UNROUTED),
}
# Under FSDP, a weight and the batch want the same axis. If the mesh has a spare axis, XLA settles
# that by moving one of them there, across what may be the slowest links. So these spell out what
# it does on a mesh without one.
_BESIDE_A_SPARE_AXIS = {
    Crossing.WEIGHT: (Zone.OUTSIDE,),
    Crossing.GRADIENT: (Zone.OUTSIDE,),
    Crossing.TABLE: (Zone.LOOKUP,),
    Crossing.LOOKED_UP: (Zone.LOOKUP, Zone.GATHERED, Zone.OUTSIDE),
    Crossing.SCATTERED: (Zone.OUTSIDE, Zone.GATHERED, Zone.LOOKUP),
}


class Layout:
    """The sharding of any activation. Without a table, nothing is split."""

    def __init__(
        self, table: Activations | None, mesh: Mesh, of_embedding: Axes = (), stages: int = 1
    ) -> None:
        """The table names no logical axes. `of_embedding` are those that split its width."""
        given = table.axes if table else {}
        batch, sequence, features, heads, experts = (
            prime_axes(mesh, given.get(name, ())) for name in DIMENSIONS
        )
        # The order is that of their claims on an axis.
        self.axes: Mapping[Kind, Axes] = {
            Kind.EXPERT: experts,
            Kind.FEATURE: features,
            Kind.BATCH: batch,
            Kind.SEQUENCE: sequence,
        }
        self._whole_features = prime_axes(mesh, dict.fromkeys(axis.name for axis in features))
        # A pipeline gathers the weights before the step, and its stages are no spare devices.
        self._of_embedding = without(of_embedding, features) if stages == 1 else ()
        outside = dict(self.axes)
        gathered = outside | {Kind.SEQUENCE: without(sequence, features)}
        halfway = gathered | {Kind.FEATURE: heads or features}
        features_first = features + without(self._whole_features, features)
        self._zones = {
            Zone.OUTSIDE: outside,
            Zone.GATHERED: gathered,
            Zone.HALFWAY: halfway,
            Zone.ATTENTION: halfway | {Kind.SEQUENCE: without(sequence, features + heads)},
            Zone.UNROUTED: outside | {Kind.EXPERT: ()},
            Zone.STORED: {Kind.EXPERT: experts, Kind.FEATURE: self._whole_features},
            Zone.PERMUTED: {Kind.EXPERT: experts, Kind.FEATURE: features_first},
            Zone.LOOKUP: {
                kind: without(axes, self._of_embedding) for kind, axes in gathered.items()
            },
        }
        of_tokens = without(batch + sequence, features)
        spare = mesh.size // stages // num_shards({*batch, *sequence, *features, *experts})
        self._spelled_out = dict(_BESIDE_A_SPARE_AXIS) if spare > 1 and of_tokens else {}
        # XLA reduces a gradient along the spare axis if that can stand in for the devices of the
        # sum. Otherwise it finds a reduce-scatter by itself. With replicas of the weights it
        # all-reduces in any case, which the estimate sees only if it is spelled out.
        has_replicas = 0 < len(self._of_embedding) < len(of_tokens)
        if spare % num_shards(of_tokens) and not has_replicas:
            self._spelled_out.pop(Crossing.GRADIENT, None)
        self.sharding = cache(self._sharding)

    def across(self, crossing: Crossing, shape: KindedShape) -> tuple[Sharding, ...]:
        """Returns the shardings that a tensor takes in turn, or none if it needs no constraint."""
        zones = self._spelled_out.get(crossing, _ZONES[crossing])
        if Zone.STORED in zones:
            stored = all_axes(self.sharding(shape, Zone.STORED))
            if not set(stored).issuperset(self._whole_features):
                return ()  # those axes do not divide its features, so it is stored in another way
        passed = [self.sharding(shape, zone) for zone in zones]
        stops = tuple(sharding for sharding, _ in groupby(_one_dimension_at_a_time(passed)))
        is_fixed = crossing in (Crossing.LAYER, Crossing.LOOKED_UP, *self._spelled_out)
        return stops if is_fixed or len(stops) > 1 else ()

    def _sharding(self, shape: KindedShape, zone: Zone = Zone.OUTSIDE) -> Sharding:
        axes_of = self._zones[zone]
        taken: list[list[Axes]] = [[()] * len(parts) for parts in shape]
        used: Axes = ()
        present = {part.kind for parts in shape for part in parts}
        for kind, axes in axes_of.items():
            if not axes or kind not in present:
                continue
            # If only some of the features' axes divide them, the rest stay off the sequence too.
            if kind is Kind.SEQUENCE and set(used).intersection(self.axes[Kind.FEATURE]):
                axes = without(axes, self.axes[Kind.FEATURE])
            for parts, of_parts in zip(shape, taken, strict=True):
                for index, part in enumerate(parts):
                    if part.kind is kind:
                        of_parts[index] = _dividing(without(axes, used), part)
                        used += of_parts[index]
        if zone is Zone.LOOKUP and shape and shape[-1] and shape[-1][0].kind is None:
            taken[-1][0] = _dividing(self._of_embedding, shape[-1][0])
        return tuple(map(all_axes, taken))


def _one_dimension_at_a_time(stops: list[Sharding]) -> Iterator[Sharding]:
    """Adds a stop where the axes of one dimension go to two, which XLA would do by a gather.

    [xy, -, -] to [-, x, y] goes through [x, -, y], and so does the way back.
    """
    yield from stops[:1]
    for source, target in pairwise(stops):
        for joined, apart in ((source, target), (target, source)):
            fewer = [n for n, axes in enumerate(apart) if len(axes) < len(joined[n])]
            more = [n for n, axes in enumerate(apart) if len(axes) > len(joined[n])]
            if len(fewer) == 1 and len(more) > 1:
                between = list(joined)
                between[more[-1]] = apart[more[-1]]
                between[fewer[0]] = without(joined[fewer[0]], apart[more[-1]])
                yield tuple(between)
        yield target


def _dividing(axes: Axes, part: KindedPart) -> Axes:
    """Returns the longest prefix of the axes that divides the part, or nearly does."""
    size = part.size
    if part.kind is Kind.FEATURE and size >= _PADDED_SHARD * num_shards(axes):
        return axes
    for count, axis in enumerate(axes):
        if size % axis.size:
            return axes[:count]
        size //= axis.size
    return axes
