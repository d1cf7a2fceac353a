"""The cost of a strategy in a few milliseconds, which is good enough to rank hundreds.

It takes every tensor to be sharded as the strategy means, so it runs no propagation, and it
replaces the schedule by the formula in `Breakdown`. Kernels and collectives are priced by the same
`Machine` as in the estimate.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache, lru_cache, partial
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from tenzr_mlir.cost.breakdown import Breakdown, Moment
from tenzr_mlir.cost.hardware import Hardware, chip_of, platform_of
from tenzr_mlir.cost.machine import Machine
from tenzr_mlir.cost.overlap.xla_durations import NIC_BANDWIDTH
from tenzr_mlir.factors.axes import (
    Axes,
    Sharding,
    all_axes,
    local_shape,
    num_shards,
    prime_axes,
    replicated,
    without,
)
from tenzr_mlir.factors.op_strategy import strategy_for
from tenzr_mlir.graph.graph import Op, Value
from tenzr_mlir.plan.layout import Zone
from tenzr_mlir.planner.expert_work import Routed
from tenzr_mlir.planner.placement import Placement
from tenzr_mlir.planner.signature_layout import Tensor
from tenzr_mlir.planner.workload import (
    Buffer,
    Crossed,
    Launch,
    Matmul,
    Moved,
    Pinned,
    Shared,
    Summed,
    Task,
    WeightUse,
    Workload,
)
from tenzr_mlir.spmd.collective import ALL_REDUCE, REDUCE_SCATTER, CollectiveOp
from tenzr_mlir.spmd.reshard import reshard
from tenzr_mlir.structure.kinds import Kind

_Stored = Callable[[Tensor], Sharding]
# Rewrites scale the parts of a `Moment`. The peak is looked for under each of these columns.
_SCALES = np.array(list(product((0, 1, 10), (0, 1), (0, 1), (0, 1), (1,)))).T


class _Traffic(NamedTuple):
    collective: CollectiveOp
    element_bytes: float
    executions: int


class _OnBatch(NamedTuple):
    compute: float = 0
    communication: float = 0
    fixed: float = 0
    """The launches and latencies, which a smaller batch would take too. The others lack them."""


class _Prices:
    """The `Prices` of the strategies that lay out the activations alike."""

    def __init__(self, workload: Workload, placement: Placement, machine: Machine) -> None:
        self._work, self._placement, self._machine = workload, placement, machine
        self._price, self.seconds = cache(self._find_price), cache(self._seconds)
        self.nbytes = cache(self._nbytes)
        self.total = self._sum(workload.tasks)

    def memory_seconds(self, nbytes: float) -> float:
        return self._machine.memory_seconds(nbytes)

    def _seconds(self, ops: frozenset[Op]) -> float:
        return sum(self._sum(self._work.tasks_of(ops)))

    def _nbytes(self, values: frozenset[Value]) -> float:
        tensors = self._work.tensors_of(values).items()
        return sum(nbytes / _shards(tensor.as_used(self._placement)) for tensor, nbytes in tensors)

    def _sum(self, tasks: Mapping[Task, int]) -> _OnBatch:
        prices = np.array([self._price(task) for task in tasks], float).reshape(-1, 3)
        return _OnBatch(*(np.array(list(tasks.values()), float) @ prices).tolist())

    def _find_price(self, task: Task) -> _OnBatch:
        placement, machine = self._placement, self._machine
        match task:
            case Launch():
                return _OnBatch(fixed=machine.chip.efficiency.launch_seconds)
            case Tensor():
                return _OnBatch(machine.memory_seconds(1 / _shards(task.as_used(placement))))
            case Matmul(kernel, factors, zone):
                unsplit = replicated(len(kernel.rule.factor_sizes))
                has_factors = len(factors) == len(unsplit)
                choice = placement.layout.sharding(factors, zone) if has_factors else unsplit
                work = kernel.work_under(strategy_for(kernel.rule, choice))
                return _OnBatch(machine.kernel_seconds(work))
            case Routed():
                local = task.on_a_device(placement.layout)
                growing, fixed = local.seconds(machine)
                return _OnBatch(growing, fixed=fixed + local.trading_seconds(machine))
        moves = list(self._collectives(task))
        seconds = sum(machine.collective_seconds(op, task.moved.element_bytes) for op in moves)
        latency = sum(map(machine.latency_of, moves))
        return _OnBatch(communication=seconds - latency, fixed=latency)

    def _collectives(self, task: Crossed | Summed | Shared | Pinned) -> Iterator[CollectiveOp]:
        layout, moved = self._placement.layout, task.moved
        kept = layout.sharding(moved.kinds)
        if isinstance(task, Summed):
            yield from _reductions(local_shape(moved.shape, kept), layout.axes[Kind.FEATURE], kept)
            return
        sharing = layout.axes[Kind.FEATURE] + layout.axes[Kind.EXPERT]
        if isinstance(task, Shared) and task.is_sum:
            yield from _reductions(local_shape(moved.shape, kept), sharing, kept)
            return
        if isinstance(task, Shared):
            stops: tuple[Sharding, ...] = (kept, tuple(without(axes, sharing) for axes in kept))
        elif isinstance(task, Pinned):
            stops = (kept, task.sharding)
        else:
            stops = layout.across(task.crossing, moved.kinds)
        for source, target in pairwise(stops):
            yield from _reshard(self._placement, moved, source, target)


class QuickCost:
    def __init__(self, workload: Workload, hardware: Hardware) -> None:
        self._work = workload
        self.machine = cache(partial(Machine, hardware))
        self._as_expected = cache(partial(Machine, _as_xla_expects(hardware)))
        self._prices: dict[Hashable, _Prices] = {}

    def prices(self, placement: Placement) -> _Prices:
        key = _geometry(placement)
        if key not in self._prices:
            self._prices[key] = _Prices(self._work, placement, self.machine(placement.mesh))
        return self._prices[key]

    def least_seconds(self, placement: Placement) -> float:
        """Returns the time without the state's part, which many strategies have in common."""
        return sum(self.prices(placement).total) * placement.least_share

    def compute_seconds(self, placement: Placement) -> float:
        return self.prices(placement).total.compute

    def breakdown(self, placement: Placement) -> Breakdown:
        work, machine = self._work, self.machine(placement.mesh)
        compute, communication, fixed = self.prices(placement).total
        stored = cache(lambda tensor: tensor.as_stored(placement))

        def local_bytes(tensors: Mapping[Tensor, int]) -> float:
            return sum(nbytes / _shards(stored(tensor)) for tensor, nbytes in tensors.items())

        def less(*jobs: str) -> _Stored:
            axes = all_axes(placement.axes[job] for job in jobs)
            return lambda tensor: tuple(without(dim, axes) for dim in stored(tensor))

        # In microbatches, each replica adds up its own gradient. A stage holds its weights too.
        has_stages = placement.strategy.stages > 1
        jobs = ("stages", "data", "fsdp", "context") if has_stages else ("data",)
        held, replicas = less(*jobs), all_axes(placement.axes[job] for job in jobs)
        totals = work.gradient_totals.items()
        gradient_bytes = sum(nbytes / _shards(held(tensor)) for tensor, nbytes in totals)
        in_microbatches = list(self._weight_collectives(placement, held, replicas))
        in_each_pass = in_microbatches
        if replicas and not has_stages:
            in_each_pass = list(self._weight_collectives(placement, stored))
        traffic = _seconds(machine, in_each_pass)
        repeated = (
            traffic if in_each_pass is in_microbatches else _seconds(machine, in_microbatches)
        )
        return Breakdown(
            on_batch=compute + communication,
            resident=local_bytes(work.resident),
            moments=self._moments(placement, stored),
            gradient_bytes=gradient_bytes,
            per_pass=fixed + machine.memory_seconds(local_bytes(work.weight_bytes)),
            weight_traffic=traffic,
            between_replicas=max(traffic - repeated, 0),
            hideable=_seconds(self._as_expected(placement.mesh), in_each_pass),
            shared_gathers=_seconds(machine, _gathers(placement, work.shared_gathers, stored)),
            overlapping=compute if machine.overlaps else 0,
            accumulation=machine.memory_seconds(2 * gradient_bytes),
            update=machine.memory_seconds(local_bytes(work.update_bytes))
            + _seconds(machine, self._update_collectives(placement, stored)),
        )

    def _weight_collectives(
        self, placement: Placement, stored: _Stored, deferred: Axes = ()
    ) -> Iterator[_Traffic]:
        yield from _gathers(placement, self._work.gathers, stored)
        for (weight, nbytes), count in self._work.gradients.items():
            kept = stored(weight._replace(is_optimizers=True))
            moves = _gradient_reductions(placement, weight, kept, deferred)
            yield from (_Traffic(move, nbytes / weight.elements, count) for move in moves)

    def _update_collectives(self, placement: Placement, stored: _Stored) -> Iterator[_Traffic]:
        """Under ZeRO, each device updates its share of a weight, and the shares are gathered."""
        for total, nbytes in self._work.gradient_totals.items():
            weight = total._replace(is_optimizers=False)
            moves = _reshard(placement, weight, stored(total), stored(weight))
            yield from (_Traffic(move, nbytes / weight.elements, 1) for move in moves)

    def _moments(self, placement: Placement, stored: _Stored) -> tuple[Moment, ...]:
        def share(buffer: Buffer) -> float:
            tensor = buffer.tensor
            if buffer.routed:
                local = buffer.routed.on_a_device(placement.layout)
                return local.copy_bytes if buffer.is_gathered else local.tier_bytes
            kept = stored(tensor) if tensor.is_state else tensor.as_used(placement)
            if not buffer.is_gathered:
                return 1 / _shards(kept)
            gathered = placement.layout.sharding(tensor.kinds, Zone.GATHERED)
            return 0 if gathered == kept else 1 / _shards(gathered)

        shares = np.zeros((len(self._work.buffers), len(Moment._fields)))
        for row, buffer in zip(shares, self._work.buffers, strict=True):
            row[Moment._fields.index(buffer.part)] = share(buffer)
        if not len(timeline := self._work.live_bytes @ shares):
            return ()
        peaks = set((timeline @ _SCALES).argmax(axis=0).tolist())
        return tuple(Moment(*timeline[time].tolist()) for time in sorted(peaks))


def _as_xla_expects(hardware: Hardware) -> Hardware:
    is_slower = (
        platform_of(hardware) == "cuda" and chip_of(hardware).network_bandwidth < NIC_BANDWIDTH
    )
    return replace(hardware, network_bandwidth=NIC_BANDWIDTH) if is_slower else hardware


def _geometry(placement: Placement) -> Hashable:
    """The activations do not depend on which of the outer axes are for FSDP, nor on their names."""
    mesh, jobs = placement.mesh, ("spare", "stages", "experts", "context", "tensor")
    inner = tuple(placement.axes[job] for job in jobs)
    strides = tuple(math.prod(mesh.shape[mesh.axis_index(a.name) + 1 :]) for a in all_axes(inner))
    return inner, strides, placement.strategy.sequence_parallel


def _gathers(
    placement: Placement, uses: Mapping[WeightUse, int], stored: _Stored
) -> Iterator[_Traffic]:
    """Collectives are found for a whole weight, and scaled down to the part that is read."""
    for (weight, nbytes), count in uses.items():
        moves = _reshard(placement, weight, stored(weight), weight.as_used(placement))
        yield from (_Traffic(move, nbytes / weight.elements, count) for move in moves)


def _gradient_reductions(
    placement: Placement, weight: Tensor, kept: Sharding, deferred: Axes
) -> list[CollectiveOp]:
    """Each device has the gradient of its own tokens, for the part of the weight that it uses."""
    axes = placement.layout.axes
    of_tokens = without(axes[Kind.BATCH] + axes[Kind.SEQUENCE], axes[Kind.FEATURE])
    summed = without(of_tokens, all_axes(weight.as_used(placement)) + deferred)
    return _reductions(local_shape(weight.shape, kept), summed, kept)


def _reductions(shard: tuple[int, ...], summed: Axes, kept: Sharding) -> list[CollectiveOp]:
    """Returns the collectives that sum along some axes, and leave a shard as it is `kept`."""
    replicas = without(summed, all_axes(kept))
    steps = ((REDUCE_SCATTER, without(summed, replicas)), (ALL_REDUCE, replicas))
    return [CollectiveOp.over(kind, axes, shard) for kind, axes in steps if axes]


def _reshard(
    placement: Placement, tensor: Tensor | Moved, source: Sharding, target: Sharding
) -> Iterable[CollectiveOp]:
    mesh = placement.mesh
    return reshard(tensor.shape, source, target, prime_axes(mesh, mesh.axis_names))


def _seconds(machine: Machine, traffic: Iterable[_Traffic]) -> float:
    return sum(count * machine.collective_seconds(op, size) for op, size, count in traffic)


@lru_cache(maxsize=2**12)
def _shards(sharding: Sharding) -> int:
    return num_shards(all_axes(sharding))
