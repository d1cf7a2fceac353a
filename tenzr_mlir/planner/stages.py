"""The part of a strategy's quick cost that a pipeline changes: what happens to the weights.

Under FSDP alone, each pass gathers every layer and reduces its gradient. With stages, a device
gathers its own layers before the step, and holds them and their gradients until it ends.
"""

import math
from collections import Counter
from functools import cache
from typing import NamedTuple

from tenzr_mlir.cost.breakdown import Breakdown, Moment, Stages
from tenzr_mlir.cost.machine import Machine
from tenzr_mlir.factors.axes import Axes, all_axes, num_shards, without
from tenzr_mlir.passes.pipeline.cost import staged_step
from tenzr_mlir.passes.read_structure import StepGraph
from tenzr_mlir.planner.placement import Placement
from tenzr_mlir.planner.signature_layout import SignatureLayout, Tensor
from tenzr_mlir.spmd.collective import ALL_GATHER, ALL_REDUCE, PERMUTE, REDUCE_SCATTER, CollectiveOp
from tenzr_mlir.structure.roles import Role
from tenzr_mlir.support.grouping import grouped

_ACCUMULATOR_BYTES = 4


class _Weight(NamedTuple):
    tensor: Tensor
    element_bytes: float
    """In the type in which matmuls read it."""
    is_in_layers: bool
    is_trained: bool


class HeldWeights:
    def __init__(self, step: StepGraph, layout: SignatureLayout) -> None:
        structure, self._staged = step.structure, staged_step(step)
        self._passes = 2 if structure.backward else 1
        reads = grouped(structure.weight_reads.values(), lambda read: read.argument)
        self._weights = Counter(
            _Weight(
                layout.stored[argument],
                min(read.view.element_bytes for read in its_reads),
                argument in self._staged.weights,
                bool(structure.backward) and structure.roles.of_arguments[argument] is Role.WEIGHT,
            )
            for argument, its_reads in reads.items()
            if argument in layout.stored
        )

    def in_stages(
        self, cost: Breakdown, placement: Placement, machine: Machine
    ) -> tuple[Breakdown, Stages]:
        """Returns the cost of one pass through all the layers, and what sharing them out costs."""
        stage, count = placement.axes["stages"], placement.strategy.stages
        of_tokens = all_axes(placement.axes[job] for job in ("data", "fsdp", "context"))

        def seconds(kind: str, axes: Axes, nbytes: float) -> float:
            collective = CollectiveOp.over(kind, axes, (math.ceil(nbytes),))
            return machine.collective_seconds(collective, 1) if axes else 0

        memory = once = copied = exchanged = 0.0
        for weight, alike in self._weights.items():
            stored = all_axes(weight.tensor.as_stored(placement))
            shared = of_tokens if weight.is_in_layers else of_tokens + stage
            held = weight.tensor.elements * alike / num_shards(without(stored, of_tokens + stage))
            if weight.is_in_layers:
                # cuBLAS needs each layer's row copied out, and its gradient is added to a total.
                per_element = 2 * self._passes * weight.element_bytes
                per_element += weight.is_trained * (weight.element_bytes + 2 * _ACCUMULATOR_BYTES)
                copied += held * per_element
                held /= count
            nbytes, gathered = held * weight.element_bytes, tuple(a for a in shared if a in stored)
            once += seconds(ALL_GATHER, gathered, nbytes)
            memory += nbytes
            if weight.is_trained:
                optimizers = weight.tensor._replace(is_optimizers=True).as_stored(placement)
                replicas = without(shared, all_axes(optimizers))
                shard = nbytes / num_shards(without(shared, replicas))
                once += seconds(REDUCE_SCATTER, without(shared, replicas), shard)
                once += seconds(ALL_REDUCE, replicas, shard)
                memory += held * _ACCUMULATOR_BYTES
            if weight.is_in_layers:
                exchanged += nbytes / num_shards(gathered) * (1 + weight.is_trained)
        exchange = seconds(PERMUTE, stage, exchanged)
        if self._staged.layers % count:  # the stacks are then stored along another dimension
            once += exchange

        def holding(moment: Moment) -> Moment:
            return moment._replace(saved_weights=0, others=memory)

        cost = cost.with_moments(holding)._replace(
            gradient_bytes=0,
            accumulation=machine.memory_seconds(copied),
            update=cost.update + once,
        )
        send = cache(lambda nbytes: seconds(PERMUTE, stage, nbytes))
        strategy = placement.strategy
        ways = strategy.tensor if strategy.sequence_parallel else 1
        return cost, Stages(stage[0].name, count, strategy.interleave, ways, send, exchange)
