"""How a strategy stores the step's arguments and results, and the plan that says so.

An activation, such as the tokens or a cache, is stored as the step uses it. *State* is the weights
and all that has their shapes. It is split along its features and experts, and then along one more
dimension for FSDP. With fsdp=8 and tensor=4, a stack of an MLP's matrices is

    [layers, width, hidden]     stored as [-, fsdp, tensor], and used as [-, -, tensor]
"""

import math
from functools import partial
from typing import NamedTuple

from tenzr_mlir.cost.donation import donated_pairs
from tenzr_mlir.factors.axes import (
    Axes,
    Shape,
    Sharding,
    all_axes,
    axis_names,
    from_spec,
    num_shards,
    prime_axes,
    replicated,
    to_spec,
)
from tenzr_mlir.graph.graph import Value
from tenzr_mlir.passes.pipeline.cost import staged_step
from tenzr_mlir.passes.read_structure import StepGraph
from tenzr_mlir.plan.layout import Zone
from tenzr_mlir.plan.match.signature_rules import Placer
from tenzr_mlir.plan.plan import Plan, revised
from tenzr_mlir.plan.synthesize import Wanted
from tenzr_mlir.plan.synthesize.path_rules import path_rules
from tenzr_mlir.planner.placement import Placement
from tenzr_mlir.sharding import Mesh
from tenzr_mlir.structure.boundaries import is_scores
from tenzr_mlir.structure.kinds import Kind, KindedPart, KindedShape, has_kind
from tenzr_mlir.structure.roles import Role


class Tensor(NamedTuple):
    """All that a value's sharding depends on. Most values of a step share one with many others."""

    shape: Shape
    kinds: KindedShape
    zone: Zone = Zone.OUTSIDE
    is_state: bool = False
    is_optimizers: bool = False
    free: tuple[int, ...] = ()
    """The dimensions that may take an axis only to store the tensor, the best first."""
    pinned: Sharding | None = None
    layers: int | None = None
    """For a stack that a pipeline would share out, the dimension of its layers."""

    @property
    def elements(self) -> int:
        return math.prod(self.shape) or 1

    def as_used(self, placement: Placement) -> Sharding:
        return placement.layout.sharding(self.kinds, self.zone)

    def as_stored(self, placement: Placement) -> Sharding:
        """Returns a sharding with no sub-axes, which a signature can hold."""
        if self.pinned is not None:
            return self.pinned
        mesh, used = placement.mesh, self.as_used(placement)
        storing = placement.weight_axes
        stored = tuple(map(partial(_storable, mesh), used, self.shape))
        # An axis of which the step uses only a part goes on that dimension whole, if it can.
        for position, axes in enumerate(used if stored != used else ()):
            for name in sorted(axis_names(axes) - axis_names(all_axes(stored))):
                stored = self._split(stored, prime_axes(mesh, [name]), (position,))
        if self.layers is not None:
            stored = self._split(stored, placement.axes["stages"], (self.layers,))
        storing += placement.axes["stages"]  # the embedding and the head are on no one stage
        storing += placement.optimizer_axes if self.is_optimizers else ()
        taken = axis_names(all_axes(stored))
        names = dict.fromkeys(a.name for a in storing if self.is_state and a.name not in taken)
        unsplit_first = tuple(sorted(self.free, key=lambda position: bool(stored[position])))
        together = self._split(stored, prime_axes(mesh, names), unsplit_first)
        if together != stored:
            return together
        for name in names:
            stored = self._split(stored, prime_axes(mesh, [name]), unsplit_first)
        return stored

    def _split(self, sharding: Sharding, axes: Axes, positions: tuple[int, ...]) -> Sharding:
        """Adds the axes to the first of these dimensions that they divide, if there is one."""
        for position in positions:
            joined = sharding[position] + axes
            if self.shape[position] % num_shards(joined) == 0:
                return (*sharding[:position], joined, *sharding[position + 1 :])
        return sharding


def _storable(mesh: Mesh, axes: Axes, size: int) -> Axes:
    """Returns the longest prefix that divides the size, and has no part of an axis."""
    while axes and (
        size % num_shards(axes) or axes != prime_axes(mesh, dict.fromkeys(a.name for a in axes))
    ):
        axes = axes[:-1]
    return axes


class SignatureLayout:
    """The tensors of one step.

    Args:
        start: The plan so far, whose rules stay.
        by_width: Store the weights along the width. That propagates differently, which matters
            only if nothing is constrained.
    """

    def __init__(self, step: StepGraph, start: Plan, by_width: bool = False) -> None:
        self._step, self._start, self._by_width = step, start, by_width
        self._structure = structure = step.structure
        self._looked_up = {part.dimension for part in structure.sizes.looked_up}
        self._placed = Placer(step.signature, start).settle()
        self.stored = {value: self._of_argument(value) for value in step.graph.arguments}
        for read in structure.weight_reads.values():
            if read.reads_one_row and read.argument in self.stored:
                self._split_along_width(read.argument)
        self._pin_arguments()
        sources = {**structure.roles.updates, **structure.roles.gradients}
        sources |= {new: old for old, new in donated_pairs(step.graph, step.prepared.signature)}
        for result in step.graph.results:
            source = sources.get(result, result)
            is_alike = source in self.stored and source.shape == result.shape
            self.stored[result] = self.stored[source] if is_alike else self._of_argument(result)

    def tensor(self, value: Value) -> Tensor:
        structure, kinds = self._structure, self._step.kinds.of(value)
        if has_kind(kinds, Kind.BATCH, Kind.SEQUENCE):
            zone = Zone.ATTENTION if is_scores(structure, value) else Zone.OUTSIDE
            return Tensor(value.shape, kinds, zone)
        dimensions = structure.dimensions.of(value)

        def drawbacks(position: int) -> tuple[bool, bool]:
            is_not_width = self._by_width and dimensions[position] != structure.sizes.commonest
            return dimensions[position] in self._looked_up, is_not_width

        sizes = enumerate(value.shape)
        free = [n for n, size in sizes if size > 1 and dimensions[n] not in structure.scanned]
        # A vector is not worth a collective. Otherwise the first dimension needs no transpose.
        ranked = tuple(sorted(free, key=drawbacks)) if len(free) > 1 else ()
        return Tensor(value.shape, kinds, is_state=True, free=ranked)

    def write(self, placement: Placement) -> Plan:
        """Returns the start with rules for all that it leaves open, on the placement's mesh."""
        slots, mesh = self._step.signature, placement.mesh
        wanted: list[dict[int, Wanted]] = [{}, {}]
        for side, of_side in enumerate(wanted):
            for slot, placed in zip(slots[side], self._placed[side], strict=True):
                if placed.rule is None and placed.origin != "source":
                    rank = len(slot.type.shape)  # a PRNG key's value has one more dimension
                    value = self._value(side, slot.number)
                    stored = self.stored[value].as_stored(placement) if value else replicated(rank)
                    of_side[slot.number] = Wanted((placed.spec or to_spec(mesh, stored[:rank]),))
        arguments = path_rules(slots.arguments, wanted[0])
        results = path_rules(slots.results, wanted[1], (slots.arguments, wanted[0]))
        start = self._start
        return revised(
            start, mesh=mesh, args={**start.args, **arguments}, results={**start.results, **results}
        )

    def _value(self, side: int, number: int) -> Value | None:
        """Returns None for an argument that the step does not use."""
        position = self._step.prepared.signature[side][number].position
        graph = self._step.graph
        return None if position is None else (graph.arguments, graph.results)[side][position]

    def _of_argument(self, value: Value) -> Tensor:
        tensor, role = self.tensor(value), self._structure.roles.of_arguments.get(value)
        dimensions, stacked = (
            self._structure.dimensions.of(value),
            staged_step(self._step).dimensions,
        )
        layers = (position for position, each in enumerate(dimensions) if each in stacked)
        tensor = tensor._replace(layers=next(layers, None))
        if not tensor.is_state:
            zone = Zone.GATHERED if tensor.zone is Zone.OUTSIDE else tensor.zone
            return tensor._replace(zone=zone)
        if role in (Role.DATA, Role.CACHE, None):  # such as that of a single example
            return tensor._replace(is_state=False, free=())
        return tensor._replace(is_optimizers=role is Role.OPTIMIZER_STATE)

    def _split_along_width(self, table: Value) -> None:
        """To look up one token in a table that is split by row, XLA gathers all of the table."""
        kinds = [(KindedPart(None, size),) for size in table.shape]
        kinds[-1] = (KindedPart(Kind.FEATURE, table.shape[-1]),)
        self.stored[table] = self.stored[table]._replace(kinds=tuple(kinds))

    def _pin_arguments(self) -> None:
        """The optimizer's state follows a pinned weight, unless it has a pin of its own."""
        pins = {}
        for placed in self._placed[0]:
            value = self._value(0, placed.index)
            if value is not None and placed.spec is not None:
                given = from_spec(self._start.mesh, placed.spec)
                pins[value] = given + replicated(len(value.shape) - len(given))
        dimensions_of = self._structure.dimensions.of
        alike = {(dimensions_of(value), value.shape): pin for value, pin in pins.items()}
        for value, tensor in self.stored.items():
            of_weight = alike.get((dimensions_of(value), value.shape))
            pin = pins.get(value, of_weight if tensor.is_optimizers else None)
            self.stored[value] = tensor._replace(pinned=pin)
