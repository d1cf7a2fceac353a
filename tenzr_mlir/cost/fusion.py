"""Which values XLA never writes to memory, because it computes them inside the ops that use them.

In `tanh(x @ w + b) @ v`, the broadcast of b and the sum are *fused* into the tanh, and only the
first matmul and the tanh write buffers. The CPU's rules are `CpuInstructionFusion::ShouldFuse`:

- A loop-fusible op (`CanBeLoopFused`) is fused into users that are loop-fusible or reductions.
- With several users it would be computed once for each, which is done for data movement only.
- An expensive op (`IsExpensive`) is not fused into a user that reads each of its elements several
  times (`ReusesOperandElements`).
- A transpose of a dot's operand is folded into the dot (`TransposeFolding`).

The GPU's `PriorityFusion` goes by the bytes that are read and written instead. It computes any op
once for each user if that is cheaper. Its Triton matmuls (`GemmFusion`) also take in a slice of
their operand, and a convert that widens it. Those of cuBLAS take in nothing.

Nothing is fused across a collective, which reads one buffer and writes another.
"""

import math
from collections.abc import Callable, Container, Iterator, Mapping, Set
from functools import cache
from itertools import islice

from tenzr_mlir.cost.compiler_model import CompilerModel
from tenzr_mlir.factors.axes import Sharding, local_shape
from tenzr_mlir.factors.op_strategy import OpStrategy
from tenzr_mlir.factors.sharding_rule import factors_in
from tenzr_mlir.graph.graph import Op, OpGraph, Use, Value, is_unchanged_carry
from tenzr_mlir.graph.host_memory import is_transfer, placement_of
from tenzr_mlir.graph.op_table import CONTRACTIONS, IDENTITIES
from tenzr_mlir.ir import op_kinds as kinds
from tenzr_mlir.ir.ops import attribute
from tenzr_mlir.spmd.reshard import is_local_slice

Strategies = Mapping[Op, OpStrategy]

MAX_INPUTS = 96
"""The most buffers that one GPU kernel reads, as in XLA's `FusionFitsInBudget`."""
ALIASES = IDENTITIES - {kinds.DATA_FLOW_EDGE} | {kinds.RESHAPE}
"""These run no kernel, and only give their operand's buffer another name or shape."""
IN_PLACE = frozenset((kinds.UPDATE_SLICE, kinds.SCATTER, kinds.SORT))
"""Like elementwise ops, these can write into an operand's buffer."""
_MERGED_BYTES = 64 * 2**20  # XLA's default, for a dot's result and its other operand together


def _stablehlo(names: str) -> frozenset[str]:
    return frozenset(f"stablehlo.{name}" for name in names.split())


# These run as kernels of their own, whose operands and results are all in memory.
_STANDALONE = CONTRACTIONS | _stablehlo(
    "cholesky custom_call fft reduce_window rng_bit_generator scatter select_and_scatter sort "
    "triangular_solve"
)
_ALWAYS_WRITTEN = (kinds.UPDATE_SLICE, kinds.REDUCE)  # but their operands may be fused into them
_EXPENSIVE = _stablehlo(
    "atan2 cbrt divide exponential exponential_minus_one gather log log_plus_one logistic power "
    "remainder rsqrt sqrt tanh"
)
_CHEAP_TO_REPEAT = (kinds.BROADCAST, kinds.CONVERT, kinds.IOTA, kinds.SLICE, kinds.TRANSPOSE)
_REUSES_ELEMENTS = (kinds.BROADCAST, kinds.GATHER)
_MOVES_ELEMENTS = (kinds.CONCATENATE, kinds.PAD, kinds.REVERSE, kinds.SLICE, kinds.TRANSPOSE)


class Fusions:
    """Says of each value whether a kernel writes it, it is fused, or it aliases another buffer.

    The `strategies` show where the collectives are. The planner knows of none in advance.
    """

    def __init__(
        self,
        graph: OpGraph,
        compiler: CompilerModel,
        strategies: Strategies | None = None,
    ) -> None:
        self.resharded_uses: dict[Use, Sharding] = {}  # a collective brings the operand into this
        self.made_by_collectives: set[Value] = set()
        for op, strategy in (strategies or {}).items():
            for use, needed in zip(op.operand_uses, strategy.operands, strict=True):
                if not is_local_slice(use.value.sharding, needed):
                    self.resharded_uses[use] = needed
            for value, made in zip(op.results, strategy.results, strict=True):
                if strategy.partial or not is_local_slice(made, value.sharding):
                    self.made_by_collectives.add(value)
        self.is_fused, self.is_alias = cache(self._is_fused), cache(self._is_alias)
        self.is_written = cache(self._is_written)
        self._compiler = compiler
        self._inputs: dict[Op, set[Value]] = {}
        if compiler.repeats_fused_ops:
            for op in graph.ops:
                self._inputs[op] = set(islice(self.buffers_read_by(op), MAX_INPUTS + 1))

    def buffers_read_by(self, op: Op) -> Iterator[Value]:
        """Yields what the op reads with the ops fused into it. Only for `repeats_fused_ops`."""
        for value in op.operands:
            if value.producers and not self.is_written(value):
                yield from self._inputs[value.producers[0]]
            else:
                yield value

    def can_be_overwritten(self, value: Value) -> bool:
        is_matmuls = value.producers[0].kind in kinds.DOTS and value not in self.made_by_collectives
        return self._compiler.overwrites_matmuls or not is_matmuls

    def copies_carry(self, op: Op) -> bool:
        """Returns whether the op is a loop's back edge at which XLA's `CopyInsertion` copies.

        A kernel that reads other elements of a carry than the one that it writes, as a stencil
        does, cannot update it in place. It writes a new buffer, which is copied over the carry.
        """
        if op.kind != kinds.DATA_FLOW_EDGE or op.loop is None or op.results[0].producers[0] is op:
            return False
        carry, update = op.results[0], self._buffer_of(op.operands[0])
        return self._swaps_carries(op) or any(
            carry in self.read_out_of_place(kernel, lambda op: op.kind in _MOVES_ELEMENTS)
            for kernel in update.producers
            if kernel.loop is op.loop and is_loop_fusible(kernel) and kernel.kind not in IN_PLACE
        )

    def copies_of_carry(self, op: Op) -> int:
        """Returns how many copies an iteration makes at a back edge that `copies_carry`."""
        # At O1, XLA runs two iterations at a time, and the second writes where the first read.
        copies = 0 if self._compiler.pipelines_collectives else 1
        if not self._swaps_carries(op):
            return copies
        # If a kernel overwrites the moving carry directly, that is first copied aside.
        new_value = look_through(self._buffer_of(op.operands[0]).producers[1].operands[0])
        is_updated_last = any(last.kind == kinds.UPDATE_SLICE for last in new_value.producers)
        return copies if is_updated_last else copies + 1

    def _swaps_carries(self, op: Op) -> bool:
        """Returns whether a back edge moves one carry into another, as in leapfrog integration."""
        source = self._buffer_of(op.operands[0])
        loops = [edge.loop is op.loop for edge in source.producers]
        return source is not op.results[0] and loops == [False, True]

    def _buffer_of(self, value: Value) -> Value:
        """Looks through aliases and updates in place, to the value whose buffer this one is in."""
        while value.producers and (
            self.is_alias(value) or value.producers[0].kind == kinds.UPDATE_SLICE
        ):
            value = value.producers[0].operands[0]
        return value

    def read_out_of_place(self, kernel: Op, moves_elements: Callable[[Op], bool]) -> set[Value]:
        """Returns what a kernel reads through an op that moves elements, itself or a fused one."""
        found: set[Value] = set()
        pending, seen = [(kernel, False)], set()
        while pending:
            op, has_moved = pending.pop()
            has_moved |= moves_elements(op)
            if (op, has_moved) in seen:
                continue
            seen.add((op, has_moved))
            if has_moved:
                found.update(op.operands)
            for value in op.operands:
                if value.producers and not self.is_written(value):
                    pending.append((value.producers[0], has_moved))
        return found

    def _is_written(self, value: Value) -> bool:
        return not (self.is_alias(value) or self.is_fused(value))

    def _is_alias(self, value: Value) -> bool:
        if value in self.made_by_collectives:
            return False
        if value.producers[0].kind == kinds.DATA_FLOW_EDGE:
            return len(value.producers) == 1 or is_unchanged_carry(value)
        if placement_of(value.producers[0]):  # JAX states where each result is, moved or not
            return not is_transfer(value.producers[0])
        return value.producers[0].kind in ALIASES or self._is_added_by_matmul(value.producers[0])

    def _is_added_by_matmul(self, op: Op) -> bool:
        """Returns whether the op is `x @ y + carry`, as the loops of our rewrites accumulate.

        The GPU's `GemmRewriter::FuseMatrixBiasAdd` has the matmul add to the carry in place. It
        adds to a batched matmul's result likewise, as in the gradient of a grouped matmul.
        """
        if op.kind != kinds.ADD or not self._compiler.repeats_fused_ops:
            return False
        part, total = op.operands
        is_carry = [edge.loop is op.loop for edge in total.producers] == [False, True]
        is_product = len(total.uses) == 1 and _is_batched_matmul(total)
        if not ((is_carry and not is_unchanged_carry(total)) or is_product):
            return False
        while part.producer and len(part.uses) == 1 and part.uses[0] not in self.resharded_uses:
            if part in self.made_by_collectives or part.producer.kind not in ALIASES:
                return part not in self.made_by_collectives and part.producer.kind in kinds.DOTS
            part = part.producer.operands[0]
        return False

    def _is_fused(self, value: Value) -> bool:
        if value in self.made_by_collectives or self.is_alias(value):
            return False
        users: set[Op] = set()
        pending = list(value.uses)
        while pending:
            use = pending.pop()
            if use in self.resharded_uses:
                return False
            is_view = use.op.kind in ALIASES or _crosses_a_manual_computation(use.op)
            if is_view and self.is_alias(use.op.results[0]):
                pending += use.op.results[0].uses
            else:
                users.add(use.op)
        return self._fuses_into(value.producers[0], users)

    def _fuses_into(self, producer: Op, users: Set[Op]) -> bool:
        """Returns whether the op is fused into all of its users."""
        if any(look_through(target) in producer.results for target in _update_targets(users)):
            return False  # an update in place needs the whole of its target in a buffer
        if any(user.loop is not producer.loop for user in users):
            # XLA sinks a constant into the loops that use it.
            return _is_splat(producer) and all(map(is_loop_fusible, users))
        if producer.kind == kinds.TRANSPOSE and all(user.kind in kinds.DOTS for user in users):
            return True
        if not is_loop_fusible(producer) or producer.kind in _ALWAYS_WRITTEN:
            return False
        if not all(is_loop_fusible(user) or self._enters_matmul(producer, user) for user in users):
            return False
        if producer.kind in _EXPENSIVE and any(user.kind in _REUSES_ELEMENTS for user in users):
            return False
        if len(users) > 1 and self._compiler.repeats_fused_ops:
            inputs, written = self._inputs[producer], producer.results[0].nbytes
            read = sum(value.nbytes for value in inputs)
            bytes_if_fused = len(users) * read
            bytes_if_written = read + written + len(users) * written
            return len(inputs) <= MAX_INPUTS and bytes_if_fused <= bytes_if_written
        return len(users) == 1 or producer.kind in _CHEAP_TO_REPEAT

    def _enters_matmul(self, producer: Op, user: Op) -> bool:
        is_matmul = self._compiler.repeats_fused_ops and user.kind in kinds.DOTS
        if not is_matmul or producer.kind not in self._compiler.fused_into_matmuls:
            return False
        widens = producer.results[0].element_bytes > producer.operands[0].element_bytes
        return widens or producer.kind != kinds.CONVERT


def _crosses_a_manual_computation(op: Op) -> bool:
    """XLA inlines a manual computation before it fuses."""
    return op.kind == kinds.DATA_FLOW_EDGE and op.node.kind in (kinds.MANUAL, "sdy.return")


def _is_batched_matmul(value: Value) -> bool:
    op = value.producer
    return (
        op is not None
        and op.kind in kinds.DOTS
        and op.rule is not None
        and bool(
            factors_in(op.rule.operands[:1]) & factors_in(op.rule.operands[1:]) - op.rule.reduction
        )
    )


def _is_splat(op: Op) -> bool:
    is_constant = op.kind.endswith(".constant")
    return is_constant and getattr(attribute(op.node.op, "value"), "is_splat", False)


def _update_targets(ops: Set[Op]) -> Iterator[Value]:
    return (op.operands[0] for op in ops if op.kind == kinds.UPDATE_SLICE)


def shareable_operands(dot: Op, strategy: OpStrategy) -> Iterator[tuple[Value, int, int]]:
    """Yields a key for each operand. The GPU's `DotMerger` merges dots with a key in common.

    So the dots for a query, a key and a value become one, with their weights concatenated.
    """
    result, made = dot.results[0], strategy.results[0]
    contracted_size = strategy.flops // 2 // (math.prod(local_shape(result.shape, made)) or 1)
    for shared, other in ((0, 1), (1, 0)):
        other_bytes = dot.operands[other].local_bytes(strategy.operands[other])
        if other_bytes + result.local_bytes(made) <= _MERGED_BYTES:
            value = dot.operands[shared]
            elements = math.prod(local_shape(value.shape, strategy.operands[shared]))
            yield look_through(value, ALIASES | {kinds.TRANSPOSE}), elements, contracted_size


def look_through(value: Value, passed: Container[str] = ALIASES) -> Value:
    """Follows first operands back through ops of these kinds, and returns where that ends."""
    while value.producer and value.producer.kind in passed:
        value = value.producer.operands[0]
    return value


def is_loop_fusible(op: Op) -> bool:
    is_plain = op.kind.startswith(("stablehlo.", "sdy.")) and op.kind not in _STANDALONE
    return is_plain and op.rule is not None


def is_elementwise(op: Op) -> bool:
    """Returns whether each element of the result depends on the same one of each large operand.

    Unlike `op_table.ELEMENTWISE`, this includes constraints and broadcasts of scalars.
    """
    if op.rule is None or not is_loop_fusible(op) or len(op.results) != 1 or op.rule.permutation:
        return False
    return all(mapping in ((), op.rule.results[0]) for mapping in op.rule.operands)
