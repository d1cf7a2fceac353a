"""The options that the named strategies give for one step."""

import math
from collections.abc import Iterator, Sequence, Set
from dataclasses import replace
from functools import cached_property, partial

from tenzr_mlir.cost.breakdown import Breakdown, Moment, Prices
from tenzr_mlir.cost.compiler_model import CompilerModel
from tenzr_mlir.cost.hardware import Hardware, chip_of
from tenzr_mlir.cost.memory import Memory
from tenzr_mlir.factors.axes import all_axes, num_shards
from tenzr_mlir.passes.pipeline.rewrite import Pipeline
from tenzr_mlir.passes.read_structure import StepGraph
from tenzr_mlir.plan.plan import Plan, revised
from tenzr_mlir.planner.degrees import StepSizes, strategies_for
from tenzr_mlir.planner.offloading import with_offloading
from tenzr_mlir.planner.options import Deferred, Option
from tenzr_mlir.planner.placement import Placement, on_given_mesh, on_new_mesh
from tenzr_mlir.planner.quick_cost import QuickCost
from tenzr_mlir.planner.signature_layout import SignatureLayout
from tenzr_mlir.planner.stages import HeldWeights
from tenzr_mlir.planner.strategy import PinnedDegrees, Strategy, describe_pins
from tenzr_mlir.planner.workload import Workload
from tenzr_mlir.sharding import Mesh
from tenzr_mlir.sharding.mesh import describe_mesh
from tenzr_mlir.support.errors import TenzrError, quote
from tenzr_mlir.support.grouping import grouped


class NamedStrategies:
    """Analyses the step once, for any number of devices.

    Args:
        start: The plan so far. Its rules, options and rewrites stay.
        arguments_only: Write no [activations] table.
        batch_args: The pattern by which the user has named the batch.
    """

    def __init__(
        self,
        step: StepGraph,
        start: Plan,
        hardware: Hardware,
        compiler: CompilerModel,
        arguments_only: bool,
        batch_args: str | None,
    ) -> None:
        self._step, self._start, self._arguments_only = step, start, arguments_only
        self._hardware, self._compiler, self._batch_args = hardware, compiler, batch_args
        self.sizes = StepSizes.of(step)

    @property
    def has_layers(self) -> bool:
        """Whether the step is layers on a residual stream, which these strategies were made for."""
        structure = self._step.structure
        repeats = bool(structure.attention or structure.stacks)
        return repeats and self.sizes.features > 1 and structure.sizes.width is not None

    def suffice(self, devices: Mesh | int) -> bool:
        """Whether they leave the solver nothing to find, as they do for training with layers."""
        sizes = self.sizes
        if self._start.pipeline:  # the solver does not plan one
            return True
        if not self.has_layers or sizes.trains:
            return self.has_layers
        count = devices if isinstance(devices, int) else devices.size
        if not sizes.has_cache:  # a forward pass needs tokens to share out, and more than one block
            return bool(self._step.structure.stacks) and sizes.batch * sizes.sequence % count == 0
        # Decoding wants tensor parallelism on a whole node or axis, and a KV head for each device.
        in_node = math.gcd(count, chip_of(self._hardware).node_size)
        return sizes.kv_heads % (in_node if isinstance(devices, int) else max(devices.shape)) == 0

    def options(self, devices: Mesh | int, pins: PinnedDegrees) -> Iterator[Option | Deferred]:
        """Lists the usual recipes at once, and the rest in the order of their least time."""
        if not self._step.kinds.layers:
            if pins:
                raise TenzrError(
                    "The step has no matmul that applies a weight to data, so no named strategy "
                    "applies to it. If it has one, name the data's arguments with --batch-args."
                )
            return
        count = devices if isinstance(devices, int) else devices.size
        if pipeline := self._start.pipeline:
            pins = _with_pinned_pipeline(pins, pipeline, self._start.mesh)
        strategies = strategies_for(self.sizes, count, pins)
        if self._arguments_only:
            if pins.get("stages", 1) > 1 or pins.get("interleave", 1) > 1:
                raise TenzrError("A pipeline rewrites the step, so it needs more than arguments.")
            if pins.get("sequence_parallel"):
                raise TenzrError("sequence_parallel=1 needs constraints, and not arguments only.")
            strategies = [strategy for strategy in strategies if not strategy.sequence_parallel]
            strategies = [strategy for strategy in strategies if strategy.stages == 1]
        if pins and not any(self._placements(strategies, devices, pins)):
            raise _no_placement(devices, pins)
        if table := self._start.activations:  # store the arguments as that table's strategy does
            placements = self._placements(strategies, devices, pins)
            matching = [p.strategy for p in placements if p.table == table]
            strategies = matching or strategies
        unsplit = next(self._placements([Strategy(spare=count)], devices, {}))
        on_one_device = self._quick.compute_seconds(unsplit)
        recipes = [recipe for recipe in _usual_recipes(count) if recipe in strategies]
        for placement in self._placements(recipes, devices, pins):
            yield from self._options_of(placement)
        others = (strategy for strategy in strategies if strategy not in recipes)
        for spare, alike in grouped(others, lambda strategy: strategy.spare).items():
            expand = partial(self._deferred, alike, devices, pins)
            yield Deferred(on_one_device * spare / count, expand)

    def pipelines_if_scanned(self, devices: Mesh | int) -> Iterator[Deferred]:
        """Lists the strategies with stages, as if the step's unrolled layers were scanned."""
        if self.sizes.why_no_stages and self.sizes.trains and not self._arguments_only:
            count = devices if isinstance(devices, int) else devices.size
            strategies = strategies_for(self.sizes._replace(why_no_stages=""), count, {})
            yield from self._deferred([s for s in strategies if s.stages > 1], devices, {})

    def offloaded(self, entry: Option | Deferred, numbers: Set[int]) -> Option | Deferred:
        """Returns it at its cost with the arguments of these numbers in host memory."""
        if isinstance(entry, Deferred):
            return entry._replace(
                expand=lambda: map(partial(self.offloaded, numbers=numbers), entry.expand())
            )
        assert entry.placement is not None
        slots, stored = self._step.structure.slots, self._layouts[0].stored
        shards, freed = [], 0.0
        for value in self._step.graph.arguments:
            if slots[value].number in numbers:
                pieces = num_shards(all_axes(stored[value].as_stored(entry.placement)))
                shards.append(value.nbytes / pieces)
                freed += shards[-1] * (1 if slots[value].is_donated else 2)
        return replace(entry, cost=with_offloading(entry.cost, shards, freed, self._hardware))

    def like_data_parallel(
        self, mesh: Mesh, seconds: float, memory: Memory
    ) -> tuple[Breakdown, Prices]:
        """Breaks down the estimate of a solver's plan, so that rewrites can be priced on it.

        Its parts are taken to be in the proportions of data parallelism.
        """
        fsdp = Strategy(fsdp=mesh.size)
        # What the source has sharded by hand, as in a shard_map, names the axes of its own mesh.
        on_own_mesh = next(on_given_mesh(fsdp, self.sizes, mesh), None)
        placement = on_own_mesh or next(on_new_mesh(fsdp, self.sizes))
        moments: tuple[Moment, ...] = (Moment(activations=memory.temporaries),)
        if self.sizes.trains and (quick := self._quick.breakdown(placement)).temporaries:
            scale = memory.temporaries / quick.temporaries
            moments = tuple(Moment(*(scale * part for part in m)) for m in quick.moments)
        cost = Breakdown(seconds, memory.peak - memory.temporaries, moments)
        return cost, self._quick.prices(placement)

    @cached_property
    def _layouts(self) -> list[SignatureLayout]:
        by_width = (False, True) if self._arguments_only else (False,)
        return [SignatureLayout(self._step, self._start, choice) for choice in by_width]

    @cached_property
    def _quick(self) -> QuickCost:
        return QuickCost(Workload(self._step, self._layouts[0], self._compiler), self._hardware)

    @cached_property
    def _held(self) -> HeldWeights:
        return HeldWeights(self._step, self._layouts[0])

    def _placements(
        self, strategies: Sequence[Strategy], devices: Mesh | int, pins: PinnedDegrees
    ) -> Iterator[Placement]:
        for strategy in strategies:
            if isinstance(devices, int):
                yield from on_new_mesh(strategy, self.sizes)
                continue
            placements = list(on_given_mesh(strategy, self.sizes, devices))
            # With tensor=4 pinned, an axis that is called tensor is meant for that.
            as_named = [p for p in placements if p.misnamed_axes.isdisjoint(pins)]
            yield from as_named or placements

    def _deferred(
        self, strategies: Sequence[Strategy], devices: Mesh | int, pins: PinnedDegrees
    ) -> Iterator[Deferred]:
        for placement in self._placements(strategies, devices, pins):
            least_seconds = self._quick.least_seconds(placement)
            yield Deferred(least_seconds, partial(self._priced, placement))

    def _priced(self, placement: Placement) -> Iterator[Deferred]:
        """With the weights' traffic, most turn out too slow for their rewrites to be priced."""
        options = list(self._options_of(placement))
        cost, share = options[0].cost, placement.least_share
        others = cost.seconds - cost.on_batch
        if options[0].stages:  # every stage has a microbatch at least
            others = (
                cost.update
                + (cost.per_pass + cost.accumulation) * share * placement.strategy.stages
            )
        yield Deferred(cost.on_batch * share, options.copy, others)

    def _options_of(self, placement: Placement) -> Iterator[Option]:
        strategy, cost = placement.strategy, self._quick.breakdown(placement)
        prices, stages = self._quick.prices(placement), None
        if strategy.stages > 1:
            cost, stages = self._held.in_stages(
                cost, placement, self._quick.machine(placement.mesh)
            )
        of_model = strategy._replace(data=1, fsdp=1, zero=False)
        for layout in self._layouts:
            # Without constraints, what propagation does to FSDP is nothing like what it does else.
            family = (of_model, strategy.fsdp > 1, layout) if self._arguments_only else of_model
            write = partial(self._write, placement, layout)
            shards = strategy.batch_shards
            yield Option(strategy.name, cost, prices, shards, write, placement, family, {}, stages)

    def _write(self, placement: Placement, layout: SignatureLayout) -> Plan:
        plan, table = layout.write(placement), placement.table
        has_pins = bool(self._start.args or self._start.values)
        is_wanted = (placement.needs_table or has_pins) and not self._arguments_only
        if table is None or not is_wanted or self._start.activations:
            return plan
        return revised(plan, activations=replace(table, batch_args=self._batch_args))


def _usual_recipes(devices: int) -> list[Strategy]:
    data = Strategy(data=devices)
    others = (Strategy(fsdp=devices), Strategy(tensor=devices), Strategy(context=devices))
    return list(dict.fromkeys([data, data._replace(zero=True), *others]))


def _with_pinned_pipeline(pins: PinnedDegrees, pipeline: Pipeline, mesh: Mesh) -> PinnedDegrees:
    if not mesh.has_axis(pipeline.axis):
        raise TenzrError(f"[pipeline]: The mesh has no axis {quote(pipeline.axis)}.")
    of_table = {"stages": mesh.axis_size(pipeline.axis), "interleave": pipeline.interleave}
    if any(pins.get(name, value) != value for name, value in of_table.items()):
        raise TenzrError(
            f"The pinned plan has {describe_pins(of_table)}. Give only one of the two."
        )
    return {**pins, **of_table}


def _no_placement(devices: Mesh | int, pins: PinnedDegrees) -> TenzrError:
    assert isinstance(devices, Mesh)
    return TenzrError(
        f"The degrees {describe_pins(pins)} cannot be laid out on the mesh "
        f"{describe_mesh(devices)}. The weights would be split along only a part of an axis, which "
        f"a signature cannot hold. Give each degree an axis, or just the {devices.size} devices."
    )
