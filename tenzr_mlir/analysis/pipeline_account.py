"""The report's account of a pipeline: its bubble, what a stage holds, and what stages send."""

from collections import Counter

from tenzr_mlir.analysis.schema import PipelineAccount
from tenzr_mlir.cost.estimate import Estimate
from tenzr_mlir.graph.graph import Op, enclosing_regions
from tenzr_mlir.ir.op_kinds import MANUAL
from tenzr_mlir.ir.ops import attribute_value
from tenzr_mlir.passes.pipeline.record import GRADIENTS, RESIDUALS, recorded_pipeline


def useful_share(costs: Estimate) -> float:
    """Returns about the share of the flops that are not those of an idle stage."""
    manual = (op.node.op for op in costs.graph.ops if op.kind == MANUAL)
    record = next(filter(None, map(recorded_pipeline, manual)), None)
    return 1 - record.schedule.bubble if record else 1


def pipeline_account(costs: Estimate) -> PipelineAccount | None:
    """Returns None if the step has no pipeline."""
    ops = costs.graph.ops
    entries = [op for op in ops if op.kind == MANUAL and recorded_pipeline(op.node.op)]
    if not entries or (record := recorded_pipeline(entries[0].node.op)) is None:
        return None

    def is_inside(op: Op | None) -> bool:
        regions = enclosing_regions(op.region if op else None)
        return any(region.owner is entries[0].node for region in regions)

    def held(kind: str) -> int:
        updates = (op for op in ops if kind in op.node.op.attributes)
        buffers = {attribute_value(op.node.op, kind): op.results[0] for op in updates}
        return sum(buffer.local_bytes() for buffer in buffers.values())

    # An operand is resharded by one edge, which says its position, and then made local.
    edges = ((op, op.operands[0].producers[0]) for op in entries)
    stacks = (op for op, edge in edges if edge.node is op.node and edge.position < record.stacks)
    sent = Counter[bool]()
    for counted in costs.collectives:
        if record.axis in counted.collective.axes:
            sent[is_inside(counted.op)] += round(counted.wire_bytes())
    return PipelineAccount(
        record.axis,
        *record.schedule,
        trains=record.trains,
        bubble=record.schedule.bubble,
        weight_bytes=sum(op.results[0].local_bytes() for op in stacks),
        gradient_bytes=held(GRADIENTS),
        residual_bytes=held(RESIDUALS),
        activation_wire_bytes=sent[True],
        weight_wire_bytes=sent[False],
    )
