"""The memory to leave free above a peak, for what the estimate or the compile may have missed."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass, field, fields
from typing import Any

from tenzr_mlir.cost.estimate import Estimate
from tenzr_mlir.cost.overlap.schedule import xla_schedule
from tenzr_mlir.factors.axes import local_shape
from tenzr_mlir.graph.graph import Op, OpGraph, Value, before_copies, enclosing_loops
from tenzr_mlir.ir.bindings import ir
from tenzr_mlir.ir.op_kinds import DYNAMIC_SLICE, SORT, TOP_K
from tenzr_mlir.model.constants import LARGE, weights
from tenzr_mlir.model.types import describe_bytes

# The most by which XLA's GPU compile has exceeded the estimate, rounded up: as a share of the
# temporaries and, where those are few, of the peak. `python -m gpu` in benchmarks/ checks both.
ERROR_IN_TEMPORARIES, _ERROR_IN_PEAK = 0.55, 0.03
# What a scan saves for its backward pass is a buffer of a known size, whatever XLA fuses.
_ERROR_IN_STACKS = 0.1


def _bytes_for(cause: str) -> Any:
    return field(default=0, metadata={"cause": cause})


@dataclass(frozen=True)
class Margin:
    """Bytes of one device, by their cause."""

    error: int = _bytes_for("the estimate's error")
    cache_copies: int = _bytes_for("a copy of a cache")
    """How many of its copies XLA holds at once differs between versions, up to all of them."""
    peeled_iterations: int = _bytes_for("the iterations that O1 takes out of a loop")
    sorts: int = _bytes_for("the scratch space of a sort")
    """`top_k` may run as one."""
    workspace: int = _bytes_for("cuDNN's workspace")
    """Only a real GPU can tell XLA this."""
    constants: int = _bytes_for("the weights that are baked in")
    """No peak has them, yet each device holds them."""

    @property
    def nbytes(self) -> int:
        return sum(astuple(self))

    def describe(self) -> str:
        causes = [part.metadata["cause"] for part in fields(self) if getattr(self, part.name)]
        return f"a margin of {describe_bytes(self.nbytes)} for {' and '.join(causes)}"


def estimate_margin(
    costs: Estimate, temporaries: int, peak: int, cache_copies: int, at_peak: Counter[Value | None]
) -> Margin:
    """Returns the margin above an estimated peak, which lacks the bytes of `cache_copies`."""
    saved = set(_saved_stacks(costs.graph))
    stacks = sum(min(at_peak[stack], stack.local_bytes()) for stack in saved)
    sorts = (op for op in costs.optimized if op.kind in (SORT, TOP_K))
    # Propagation renames and copies a constant, so each is read where the user wrote it.
    constants = {op.site.node.op for op in costs.graph.ops if op.site and not op.operands}
    error = (temporaries - stacks) * ERROR_IN_TEMPORARIES + stacks * _ERROR_IN_STACKS
    return Margin(
        error=round(max(error, peak * _ERROR_IN_PEAK)),
        cache_copies=cache_copies,
        peeled_iterations=temporaries * _extra_iterations(costs),
        sorts=max((_sort_bytes(op, costs) for op in sorts), default=0),
        constants=baked_bytes(constants),
    )


def baked_bytes(ops: Iterable[ir.Operation]) -> int:
    """Returns the bytes of the large constants among the ops."""
    return sum(tensor.nbytes or 0 for _, tensor in weights(ops, LARGE))


def _saved_stacks(graph: OpGraph) -> Iterator[Value]:
    """Yields the carries that one loop fills, and from which a later one takes slices."""
    for op in graph.ops:
        if op.loop and op.kind == DYNAMIC_SLICE:
            stack = before_copies(op.operands[0])
            filler = stack.producers[1].loop if len(stack.producers) == 2 else None
            if filler and filler not in enclosing_loops(op.loop):
                yield stack


def _extra_iterations(costs: Estimate) -> int:
    """Returns how many more iterations of an outer loop XLA may keep in memory at once.

    O1 peels an iteration off a loop. In a loop over microbatches, that is a whole forward and
    backward pass, which the scheduler may interleave with another. If an inner loop also runs
    early, it stands four times in the program: before the loop, twice in it, and after it.
    """
    if not costs.compiler.pipelines_collectives or not costs.collectives:
        return 0
    schedule = xla_schedule(costs)
    if any(task.loop for body in schedule.values() for task in body.pipelined.early):
        return 3
    return int(any(loop and loop.parent for loop in schedule))


def _sort_bytes(sort: Op, costs: Estimate) -> int:
    """A radix sort needs two more copies of the keys, which XLA widens, and of their indices."""
    keys = sort.operands[0]
    elements = math.prod(local_shape(keys.shape, costs.optimized[sort].operands[0]))
    return round(2 * elements * (max(keys.element_bytes, 4) + 4))
