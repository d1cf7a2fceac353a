"""The work of a dropless mixture of experts, as `passes/experts/` will lay it out."""

from collections.abc import Iterator
from typing import NamedTuple

from tenzr_mlir.cost.expert_blocks import Blocks, blocks_for, trades_experts_for_slices
from tenzr_mlir.cost.machine import Machine, Work
from tenzr_mlir.cost.precision import Precision, precision_of
from tenzr_mlir.factors.axes import Axes, num_shards, without
from tenzr_mlir.graph.graph import Op, Value
from tenzr_mlir.graph.ops.grouped_dots import DotForm, sides_of
from tenzr_mlir.plan.layout import Layout, Zone
from tenzr_mlir.spmd.collective import ALL_TO_ALL, CollectiveOp
from tenzr_mlir.structure.experts import elements, expanded_from
from tenzr_mlir.structure.kinds import Kind, KindedShape, Kinds, has_kind

# Padding and copies grow with the root of the rows. So twice as many microbatches have 1.4 times
# as much of them, as if this share were the same for a batch of any size.
_FIXED_SHARE = 0.4


class Routed(NamedTuple):
    """An expert dot that becomes a grouped matmul."""

    sizes: tuple[int, ...]
    """Its rows, inputs, outputs and experts."""
    kinds: KindedShape
    """Those of the first three."""
    element_bytes: float
    precision: Precision
    is_gradient: bool

    @classmethod
    def of(cls, dot: Op, kinds: Kinds) -> "Routed":
        assert dot.rule is not None
        shape, form = (
            (*kinds.of(dot.operands[0]), kinds.of(sides_of(dot)[1])[1]),
            DotForm.of(dot.node.op),
        )
        width = dot.operands[0].element_bytes
        return cls(dot.rule.factor_sizes, shape, width, precision_of(dot), form.is_gradient)

    def on_a_device(self, layout: Layout) -> "LocalDot":
        rows, inputs, outputs, experts = self.sizes
        parallel = layout.axes[Kind.EXPERT]
        of_rows, of_inputs, of_outputs = layout.sharding(self.kinds, Zone.GATHERED)
        replicas = num_shards(without(of_rows, parallel))
        rows //= replicas
        sides = [-(-inputs // num_shards(of_inputs)), -(-outputs // num_shards(of_outputs))]
        hidden = next((n for n in (0, 1) if has_kind((self.kinds[1 + n],), Kind.FEATURE)), None)
        devices = num_shards(parallel)
        traded: Axes = ()
        can_trade = hidden is not None and sides[hidden] % devices == 0
        if hidden is not None and can_trade and trades_experts_for_slices(rows, experts, devices):
            sides[hidden], traded = sides[hidden] // devices, parallel
        else:
            experts = max(experts // devices, 1)
        blocks = blocks_for(rows, experts, sides[0] * sides[1])
        return LocalDot(self, rows, sides[0], sides[1], blocks, traded, replicas)


class LocalDot(NamedTuple):
    """One device's share of an expert dot."""

    dot: Routed
    rows: int
    inputs: int
    outputs: int
    blocks: Blocks
    traded: Axes
    """The axes along which experts are traded for slices."""
    replicas: int
    """How many devices have the same weights, and other rows."""

    @property
    def copy_bytes(self) -> float:
        """Those of the further blocks' matrices, or of their gradients."""
        return self.blocks.further * self.inputs * self.outputs * self.dot.element_bytes

    @property
    def tier_bytes(self) -> float:
        return self.blocks.rows * (self.inputs + self.outputs) * self.dot.element_bytes

    def seconds(self, machine: Machine) -> tuple[float, float]:
        """Returns the time that grows with the batch, and the time that does not."""
        blocks, matrix = self.blocks, self.inputs * self.outputs
        weights = (blocks.first + blocks.further) * matrix * self.dot.element_bytes
        sides = (blocks.size, self.outputs, self.inputs)
        work = Work(
            2 * blocks.rows * matrix, round(weights + self.tier_bytes), sides, self.dot.precision
        )
        # A copy is written and read for about every second dot. Half of the tiers are gathered.
        total = machine.kernel_seconds(work) + machine.memory_seconds(
            self.copy_bytes + self.tier_bytes
        )
        unpadded = machine.kernel_seconds(work._replace(flops=2 * self.rows * matrix, nbytes=0))
        fixed = _FIXED_SHARE * (total - unpadded)
        return total - fixed, fixed

    def trading_seconds(self, machine: Machine) -> float:
        """Three of the four dots on a weight need an all-to-all, of the part that FSDP stores."""
        if not self.traded:
            return 0
        stored = (self.blocks.first * self.inputs * self.outputs // self.replicas,)
        move = CollectiveOp.over(ALL_TO_ALL, self.traded, stored)
        return 0.75 * machine.collective_seconds(move, self.dot.element_bytes)


def choices_per_token(dot: Op) -> int:
    sources = expanded_from(dot.operands[0], dot.region)
    return elements(dot.operands[0]) // max(map(elements, sources), default=1)


def shared_rows(dot: Op, kinds: Kinds) -> Iterator[Value]:
    """Yields the dot's operands that come from the tokens, and its result if it returns to them."""
    return (rows for rows in sides_of(dot) if not has_kind(kinds.of(rows)[1:], Kind.FEATURE))
