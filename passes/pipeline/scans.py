"""Finding the scan over a step's layers, and the scan that is its backward pass."""

from collections.abc import Sequence
from typing import NamedTuple

from tenzr_mlir.graph.graph import Loop, Op, Region, Value, enclosing_regions, executions_in
from tenzr_mlir.ir.op_kinds import DYNAMIC_SLICE, WHILE
from tenzr_mlir.passes.microbatching.refusals import describe
from tenzr_mlir.structure.dataflow import INDEX_DTYPES
from tenzr_mlir.structure.residuals.numbering import Numbering
from tenzr_mlir.structure.residuals.scans import Scan, find_blocks, find_scans, pair_scans
from tenzr_mlir.support.errors import TenzrError

FAILURE = "The step cannot run in stages"
_HOW_TO_SCAN = """Stack each weight of the layers along a first dimension, and scan over that:
    layers = jax.tree.map(lambda *weights: jnp.stack(weights), *layers)    # once, before the step
    x, _ = jax.lax.scan(lambda x, weights: (layer(x, weights), None), x, layers)
  Flax has nn.scan and nnx.scan for this."""


class LayerScans(NamedTuple):
    forward: Scan
    backward: Scan | None
    reads: list[Op]
    """The slices by which either one reads its layer's row of a stack."""
    writes: dict[Value, Op]
    """The stacks in which either one writes its layer's row, each with the op that does so."""
    others: list[Scan]
    """The other scans that have matmuls, such as an encoder's."""

    @property
    def layers(self) -> int:
        return self.forward.loop.trip_count or 0

    @property
    def scans(self) -> list[Scan]:
        return [self.forward, self.backward] if self.backward else [self.forward]

    @property
    def ops(self) -> list[Op]:
        return [op for scan in self.scans for op in scan.statement.ops]


def find_layers(ops: Sequence[Op], home: Region | None) -> LayerScans:
    """Returns the scans in that region which have the most flops, or says why there are none."""
    scans = find_scans(find_blocks(ops))
    beside = [scan for scan in scans.values() if scan.loop.outer is home]
    countable = [scan for scan in beside if scan.counters and scan.loop.trip_count]
    found = []
    for position, forward in enumerate(countable):
        later = countable[position + 1 :]
        pairs = pair_scans([forward, *later], {carry for scan in later for carry in scan.carries})
        tried = [_read_pair(forward, backward, scans) for backward in pairs]
        layers = max(tried or [_read_pair(forward, None, scans)], key=lambda pair: len(pair.reads))
        if any(_is_weight(read) and read.loop is forward.loop for read in layers.reads):
            found.append(layers)
    if not found:
        inside = [scan for scan in scans.values() if home in (None, *enclosing_regions(scan.loop))]
        raise _no_layers([scan for scan in inside if scan.loop is not home], beside)
    layers = max(found, key=lambda layers: _flops(layers.ops))
    for op in layers.ops:
        if op.kind == WHILE and op.loop and op.loop.trip_count is None:
            raise TenzrError(
                f"{FAILURE}: {describe(op)} is in a layer, and its trip count is not a constant. "
                "It might never end on a stage that is idle."
            )
    rivals = (pair.forward for pair in found if pair.forward not in layers.scans)
    return layers._replace(others=[scan for scan in rivals if _flops(scan.statement.ops)])


def _read_pair(forward: Scan, backward: Scan | None, scans: dict[Loop, Scan]) -> LayerScans:
    pair = LayerScans(forward, backward, [], {}, [])
    numbering = Numbering(pair.ops, scans, {backward: forward} if backward else {})

    def is_own_row(op: Op, row: Value, index: int) -> bool:
        stack = op.operands[0]
        is_row = stack.shape[:1] == (pair.layers,) and row.shape == (1, *stack.shape[1:])
        return is_row and numbering.is_iteration_of(forward, op.operand_uses[index])

    for scan in pair.scans:
        slices = (op for op in scan.statement.ops if op.kind == DYNAMIC_SLICE)
        at_top = (op for op in slices if op.region is scan.loop)
        pair.reads.extend(op for op in at_top if is_own_row(op, op.results[0], 1))
        for stack, write in scan.stacks.items():
            if write.region is scan.loop and is_own_row(write, write.operands[1], 2):
                pair.writes[stack] = write
    if backward and not any(read.loop is backward.loop for read in pair.reads):
        return _read_pair(forward, None, scans)  # it runs through the layers in the same direction
    return pair


def _is_weight(read: Op) -> bool:
    return len(read.results[0].shape) > 1 and read.results[0].dtype not in INDEX_DTYPES


def _flops(ops: Sequence[Op]) -> int:
    return sum(op.flops * executions_in(op.loop) for op in ops)


def _no_layers(scans: list[Scan], at_top: list[Scan]) -> TenzrError:
    scan = max(scans, key=lambda scan: _flops(scan.statement.ops), default=None)
    if scan is None or not _flops(scan.statement.ops):
        problem = "its layers are unrolled, so each weight is an argument that all stages share"
        return TenzrError(f"{FAILURE}: {problem}.\n  {_HOW_TO_SCAN}")
    advice = ""
    if scan not in at_top:
        problem = "is inside a conditional or a shard_map, and stages need it at the top level"
    elif scan.loop.trip_count is None:
        problem = "has a trip count that is not a constant"
    elif any(other.loop.parent is scan.loop and _flops(other.statement.ops) for other in scans):
        problem = "is around the layers. If it accumulates gradients, leave that to [microbatches]"
    else:
        problem = "does not scan over a stack of weights from its first row to its last"
        advice = f"\n  {_HOW_TO_SCAN}"
    return TenzrError(f"{FAILURE}: {describe(scan.statement.ops[0])} {problem}.{advice}")
