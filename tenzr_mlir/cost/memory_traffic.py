"""The work of each kernel that XLA will make: its flops, and the bytes that it reads and writes.

An op that is fused into its users is no kernel, and they read its operands instead. So the kernel
of `tanh(x + y)` reads x and y, and writes one result. An op that takes a part of a tensor reads
only that part, and one that updates a part writes only that.

Bytes are first counted as if nothing were split, and then divided by the op's strategy. So the
planner can ask for a kernel's work under any strategy.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from tenzr_mlir.cost.compiler_model import CompilerModel
from tenzr_mlir.cost.donation import rearranged_results
from tenzr_mlir.cost.estimate import Estimate
from tenzr_mlir.cost.fusion import MAX_INPUTS, Fusions, Strategies
from tenzr_mlir.cost.layout_copies import argument_copies
from tenzr_mlir.cost.machine import Work
from tenzr_mlir.cost.precision import Precision, precision_of
from tenzr_mlir.factors.axes import all_axes, num_shards
from tenzr_mlir.factors.op_strategy import OpStrategy, project
from tenzr_mlir.factors.sharding_rule import ShardingRule, factors_in
from tenzr_mlir.graph.graph import Op, OpGraph, Value
from tenzr_mlir.graph.host_memory import placement_of
from tenzr_mlir.ir import op_kinds as kinds
from tenzr_mlir.ir.op_kinds import MANUAL
from tenzr_mlir.kernels import scaled_matmul
from tenzr_mlir.support.weak_cache import weakly_cached

# A manual computation sees its shard of a tensor, or makes the whole from its shards.
_READS_A_PART = (MANUAL, kinds.SLICE, kinds.DYNAMIC_SLICE, kinds.GATHER)
_RUNS_NO_KERNEL = (".constant", kinds.DATA_FLOW_EDGE)
_UPDATE_OPERAND = {kinds.UPDATE_SLICE: 1, kinds.SCATTER: -1}  # it is written into the first
_Reads = dict[Value, int]  # the bytes that are read of each buffer


class KernelShape(NamedTuple):
    """A kernel before it is split."""

    rule: ShardingRule
    nbytes: tuple[int, ...]
    """What it moves for each operand, and then for each result."""
    is_matmul: bool = False
    precision: Precision = Precision()

    def work_under(self, strategy: OpStrategy) -> Work:
        tensors = zip(self.nbytes, (*strategy.operands, *strategy.results), strict=True)
        nbytes = sum(size // num_shards(all_axes(sharding)) for size, sharding in tensors)
        sides = _matmul_sides(self.rule, strategy) if self.is_matmul else ()
        return Work(strategy.flops, nbytes, sides, self.precision)


@weakly_cached
def work_of_kernels(costs: Estimate) -> dict[Op, Work]:
    """Returns what each kernel does on one device, in one execution."""
    fusions = costs.fusions
    if not costs.compiler.repeats_fused_ops:
        fusions = _accelerator_fusions(costs.graph, costs.compiler, costs.optimized)
    kernels = _kernels(costs.graph, fusions)
    work = {
        op: kernel.work_under(costs.optimized[op])
        for op, kernel in kernels.items()
        if not _only_adds_up_devices(op, costs.optimized[op], fusions)
    }
    for use, nbytes, carry, _, more_transposes in argument_copies(costs):
        if carry:  # it is read and written before the loop, and again after it
            work[carry.producers[0]] = Work(nbytes=4 * nbytes)
        elif matmul := work.get(use.op):
            copied = nbytes + more_transposes * use.value.local_bytes()
            work[use.op] = matmul._replace(nbytes=matmul.nbytes + 2 * copied)
    if costs.signature is not None:
        for result in rearranged_results(costs.graph, costs.signature, costs.fusions):
            work[result.producers[0]] = Work(nbytes=2 * result.local_bytes())
    return work


def _only_adds_up_devices(op: Op, strategy: OpStrategy, fusions: Fusions) -> bool:
    """Returns whether the op is a sum of which each device has one term, in a buffer already."""
    if op.kind != kinds.REDUCE or not strategy.partial:
        return False
    term = op.operands[0]
    if term.local_bytes(strategy.operands[0]) != op.results[0].local_bytes(strategy.results[0]):
        return False
    while term.producers and fusions.is_alias(term):
        term = term.producers[0].operands[0]
    return not term.producers or fusions.is_written(term)


def kernels_of(graph: OpGraph, compiler: CompilerModel) -> dict[Op, KernelShape]:
    """Returns the ops that are kernels, in a graph whose collectives are not known yet."""
    return _kernels(graph, _accelerator_fusions(graph, compiler, {}))


def _accelerator_fusions(
    graph: OpGraph, compiler: CompilerModel, strategies: Strategies
) -> Fusions:
    """Time is that of an accelerator, even where the CPU's compiler stands in for its own."""
    return Fusions(graph, replace(compiler, repeats_fused_ops=True), strategies)


def _kernels(graph: OpGraph, fusions: Fusions) -> dict[Op, KernelShape]:
    kernels: dict[Op, KernelShape] = {}
    # For each value that is not written, the bytes that computing it reads of each buffer.
    read_for: dict[Value, _Reads] = {}
    for op in graph.ops:
        reads, operand_bytes = _reads_of(op, read_for)
        if not any(map(fusions.is_written, op.results)):
            for value in op.results:
                read_for[value] = dict(islice(reads.items(), MAX_INPUTS))
        elif op.rule and fusions.copies_carry(op):
            copies = fusions.copies_of_carry(op)
            kernels[op] = KernelShape(op.rule, (copies * op.results[0].nbytes,) * 2)
        elif op.rule and not (op.kind.endswith(_RUNS_NO_KERNEL) or placement_of(op)):
            # In a manual computation, only the kernel's own rule still has a matmul's factors.
            scaled = op.kernel if op.name == scaled_matmul.TARGET else None
            kernels[op] = KernelShape(
                scaled.rule if scaled else op.rule,
                _bytes_by_tensor(op, operand_bytes),
                is_matmul=bool(op.flops) and (op.kernel is None or scaled is not None),
                precision=precision_of(op) if op.flops else Precision(),
            )
    return kernels


def _reads_of(op: Op, read_for: Mapping[Value, _Reads]) -> tuple[_Reads, list[int]]:
    """Returns the bytes that the op reads of each buffer, and for each of its operands.

    A buffer that several operands read counts with the first.
    """
    reads: _Reads = {}
    operand_bytes = [0] * len(op.operands)
    for position, value in enumerate(op.operands):
        share = _share_read(op, position)
        for buffer, size in read_for.get(value, {value: value.nbytes}).items():
            earlier = reads.get(buffer, 0)
            reads[buffer] = max(earlier, round(size * share))
            operand_bytes[position] += reads[buffer] - earlier
    return reads, operand_bytes


def _matmul_sides(rule: ShardingRule, strategy: OpStrategy) -> tuple[int, ...]:
    """Returns the m, n and k of one device's matmul."""
    sizes = list(rule.factor_sizes)
    for mapping, sharding in zip(rule.operands, strategy.operands, strict=True):
        for factor, axes in project(rule, mapping, sharding).items():
            sizes[factor] = -(-rule.factor_sizes[factor] // num_shards(axes))
    lhs, rhs, result = (factors_in([mapping]) for mapping in (*rule.operands[:2], rule.results[0]))
    sides = (result - rhs, result - lhs, (lhs | rhs) - result)
    return tuple(math.prod(sizes[factor] for factor in side) for side in sides)


def _share_read(op: Op, position: int) -> float:
    """Returns the share of an operand that the op reads."""
    if position == 0 and op.kind in _UPDATE_OPERAND:
        return 0
    if position == 0 and op.kind in _READS_A_PART:
        share = op.results[0].nbytes / (op.operands[0].nbytes or 1)
        # Only in a manual computation do the shapes show that a device reads a row many times.
        return min(share, 1) if op.kind == kinds.GATHER and op.manual_axes else share
    return 1


def _bytes_by_tensor(op: Op, read: list[int]) -> tuple[int, ...]:
    """A part of a tensor counts with the update or the result, since it is split as that is."""
    written = [value.nbytes for value in op.results]
    if op.kernel and op.kernel.bytes_accessed:  # such a kernel is never split
        return (0,) * (len(read) + len(written) - 1) + (op.kernel.bytes_accessed,)
    if op.kind in _UPDATE_OPERAND:
        update = _UPDATE_OPERAND[op.kind]
        read[update] += op.operands[update].nbytes
        written = [0] * len(written)
    elif op.kind in _READS_A_PART:
        written[0] += read[0]
        read[0] = 0
    return (*read, *written)
