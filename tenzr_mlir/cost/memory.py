"""One device's peak memory: its arguments and results, and the temporaries at their peak.

`buffers` lists the temporaries and says when each is live. This module sizes them under the graph's
shardings, and finds their peak with `liveness.peak_of`. The planner does the same with the same
buffers, but keeps each size as a function of its choices.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tenzr_mlir.cost import buffers
from tenzr_mlir.cost.donation import aliased_results, rearranged_results, rebuilt_carries
from tenzr_mlir.cost.estimate import Estimate
from tenzr_mlir.cost.fusion import is_loop_fusible
from tenzr_mlir.cost.layout_copies import ArgumentCopy, argument_copies, transposed_operands
from tenzr_mlir.cost.liveness import Liveness, LiveRange, peak_of, placed_in_outputs
from tenzr_mlir.cost.margin import Margin, estimate_margin
from tenzr_mlir.cost.overlap.schedule import Timing, order_for_memory, xla_schedule
from tenzr_mlir.graph.graph import Op, OpGraph, Use, Value
from tenzr_mlir.model.compiler_options import SCHEDULED_SHARE
from tenzr_mlir.model.tensors import Signature
from tenzr_mlir.model.types import tensor_bytes
from tenzr_mlir.support.grouping import grouped


@dataclass(frozen=True)
class Memory:
    """The bytes of one device: peak = arguments + outputs - aliased + temporaries.

    `arguments` and `outputs` are its shards of the arguments and the results. `aliased` are the
    outputs that reuse the buffer of a donated argument, and `temporaries` the most that is live at
    once of all else, constants apart.
    """

    arguments: int
    outputs: int
    aliased: int
    temporaries: int
    peak: int


class MemoryEstimate(NamedTuple):
    memory: Memory
    by_value: Counter[Value | None]
    """The temporaries at the peak, by the value of which they hold some form."""
    by_scope: Counter[str]
    """The temporaries that each scope holds at the peak."""
    host: Memory
    """The device's share of its host's memory, which is no part of `memory`."""
    margin: Margin
    by_owner: Counter[tuple[Op, Value | None]]
    """The same as `by_value`, apart for each op that a buffer is made by, or made for."""


class _Temporary(NamedTuple):
    live: LiveRange
    nbytes: int
    owner: Op
    value: Value | None
    is_on_host: bool = False
    is_copy: bool = False


def total_memory(arguments: int, outputs: int, aliased: int, temporaries: int) -> Memory:
    peak = arguments + outputs - aliased + temporaries
    return Memory(arguments, outputs, aliased, temporaries, peak)


def with_margin(memory: Memory, margin: Margin) -> Memory:
    return _with_temporaries(memory, memory.temporaries + margin.nbytes)


def estimate_memory(costs: Estimate, signature: Signature) -> MemoryEstimate:
    estimated = _as_scheduled(costs, signature)
    memory, cache_copies = estimated.memory, estimated.margin.cache_copies
    margin = estimate_margin(
        costs, memory.temporaries, memory.peak, cache_copies, estimated.by_value
    )
    return estimated._replace(margin=margin)


def _with_temporaries(memory: Memory, temporaries: int) -> Memory:
    return total_memory(memory.arguments, memory.outputs, memory.aliased, temporaries)


def _as_scheduled(costs: Estimate, signature: Signature) -> MemoryEstimate:
    """XLA's GPU scheduler spends memory on overlap, but only up to its limit."""
    device_memory = costs.compiler.overlaps_within
    if device_memory is None or not costs.collectives:
        return _in_order(costs, signature, costs.graph)
    overlapped = _in_order(costs, signature, *order_for_memory(costs))
    resident = overlapped.memory.peak - overlapped.memory.temporaries
    limit = round((device_memory * SCHEDULED_SHARE - resident) * costs.compiler.slop_factor)
    if overlapped.memory.temporaries <= limit:
        return overlapped
    without_overlap = _in_order(costs, signature, costs.graph)
    if without_overlap.memory.temporaries >= limit:
        return without_overlap
    return overlapped._replace(memory=_with_temporaries(overlapped.memory, limit))


def _in_order(
    costs: Estimate, signature: Signature, graph: OpGraph, timing: Timing | None = None
) -> MemoryEstimate:
    """Returns the memory if the ops run in the graph's order. Its margin has only the caches."""
    liveness = Liveness(graph, costs.fusions)
    temporaries = list(_sized_buffers(graph, costs, liveness, timing))
    for carry, loop in rebuilt_carries(graph, signature):
        live, owner = liveness.range_of(loop), carry.producers[0]
        temporaries.append(_Temporary(live, carry.local_bytes(), owner, carry, carry.is_on_host))
    copies = argument_copies(costs)
    temporaries += _copy_buffers(copies, liveness)
    temporaries += _pipelined_carries(costs, liveness)
    rearranged = list(rearranged_results(graph, signature, costs.fusions))
    first_writes = liveness.first_writes() if rearranged else {}
    for result in rearranged:
        live = LiveRange(first_writes[result], first_writes[result])
        owner = result.producers[0]
        temporaries.append(_Temporary(live, result.local_bytes(), owner, result, is_copy=True))

    aliased = aliased_results(graph, signature, Value.local_bytes)
    memory, at_peak = _peak_in(graph, liveness, temporaries, aliased, on_host=False)
    host, _ = _peak_in(graph, liveness, temporaries, aliased, on_host=True)
    by_scope: Counter[str] = Counter()
    by_value: Counter[Value | None] = Counter()
    by_owner: Counter[tuple[Op, Value | None]] = Counter()
    for buffer in at_peak:
        by_owner[buffer.owner, buffer.value] += buffer.nbytes
        by_value[buffer.value] += buffer.nbytes
        by_scope[buffer.owner.scope] += buffer.nbytes

    caches = [*{copy.cache for copy in copies if copy.cache}]
    caches += rearranged
    copies_at_peak = sum(buffer.nbytes for buffer in at_peak if buffer.is_copy)
    margin = Margin(cache_copies=max(_local_bytes(caches) - copies_at_peak, 0))
    return MemoryEstimate(memory, by_value, by_scope, host, margin, by_owner)


def _sized_buffers(
    graph: OpGraph, costs: Estimate, liveness: Liveness, timing: Timing | None
) -> Iterator[_Temporary]:
    compiler, invariants, needed = costs.compiler, costs.invariants, costs.fusions.resharded_uses
    # A loop fusion makes only the slice of its result that is stored, and needs no other buffer.
    results = (
        (op, position)
        for op in costs.optimized
        for position, value in enumerate(op.results)
        if value in costs.fusions.made_by_collectives or not is_loop_fusible(op)
    )
    copies = grouped(needed, lambda use: (use.value, needed[use], invariants.loop_of_reshard(use)))
    for buffer in buffers.temporary_buffers(
        graph, liveness, invariants, compiler, results, copies.values(), timing
    ):
        match buffer:
            case buffers.ValueBuffer(live, value):
                owner = value.producers[0]
                yield _Temporary(live, value.local_bytes(), owner, value, value.is_on_host)
            case buffers.ResultBuffer(live, op, position, is_partial):
                value = op.results[position]
                fixed = value.shape, value.element_bytes, compiler, position, is_partial
                nbytes = buffers.result_bytes(*fixed, costs.optimized[op], value.sharding)
                yield _Temporary(live, nbytes, op, value)
            case buffers.ReshardBuffer(live, [use, *_], is_scratch):  # its uses need one sharding
                tensor = use.value.shape, use.value.element_bytes, compiler, is_scratch
                nbytes = buffers.reshard_bytes(*tensor, use.value.sharding, needed[use])
                yield _Temporary(live, nbytes, use.op, use.value)
    if compiler.needs_row_major:
        for op, time in liveness.time.items():
            for use in transposed_operands(op):
                nbytes = use.value.local_bytes(costs.optimized[op].operands[use.position])
                yield _Temporary(LiveRange(time, time), nbytes, op, use.value)


def _copy_buffers(copies: list[ArgumentCopy], liveness: Liveness) -> list[_Temporary]:
    """A copy lives for its matmul or, if a loop carries it, for all of that loop."""
    by_owner: dict[Value | Use, _Temporary] = {}
    for use, nbytes, carry, *_ in copies:
        live = LiveRange(liveness.time[use.op] - 1, liveness.time[use.op])
        if carry and (loop := carry.producers[1].loop):
            live = liveness.range_of(loop)
        by_owner[carry or use] = _Temporary(live, nbytes, use.op, use.value, is_copy=True)
    return list(by_owner.values())


def _pipelined_carries(costs: Estimate, liveness: Liveness) -> Iterator[_Temporary]:
    """A pipelined collective hands its array from one iteration to the next, all through a loop."""
    if not costs.compiler.pipelines_collectives:
        return
    for loop, body in xla_schedule(costs).items():
        for counted in body.pipelined.carried:
            nbytes = tensor_bytes(counted.collective.shape, counted.element_bytes)
            if loop and counted.op:
                yield _Temporary(liveness.range_of(loop), nbytes, counted.op, counted.value)


def _peak_in(
    graph: OpGraph,
    liveness: Liveness,
    temporaries: list[_Temporary],
    aliased: set[Value],
    on_host: bool,
) -> tuple[Memory, list[_Temporary]]:
    """Returns the device's memory or the host's, and its peak's buffers."""
    arguments = [value for value in graph.arguments if value.is_on_host == on_host]
    outputs = [value for value in graph.results if value.is_on_host == on_host]
    reused = [value for value in aliased if value.is_on_host == on_host]
    fresh = [value for value in outputs if value not in aliased]
    here = [buffer for buffer in temporaries if buffer.nbytes and buffer.is_on_host == on_host]
    written_at = liveness.first_writes()
    unwritten = [(value.local_bytes(), written_at[value]) for value in fresh]
    placed = placed_in_outputs([(buffer.live, buffer.nbytes) for buffer in here], unwritten)
    rest = [buffer for index, buffer in enumerate(here) if index not in placed]
    peak = peak_of(((buffer.live, buffer.nbytes) for buffer in rest), liveness.duration)
    sizes = _local_bytes(arguments), _local_bytes(outputs), _local_bytes(reused)
    at_peak = [buffer for buffer in rest if buffer.live.covers(peak.time)]
    return total_memory(*sizes, peak.nbytes), at_peak


def _local_bytes(values: list[Value]) -> int:
    return sum(value.local_bytes() for value in values)
