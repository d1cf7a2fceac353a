"""Findings about mixtures of experts."""

from collections.abc import Iterator

from tenzr_mlir.analysis.findings.evidence import Evidence, scopes_of, where
from tenzr_mlir.analysis.schema import Finding
from tenzr_mlir.ir.op_kinds import RAGGED_DOT
from tenzr_mlir.ir.ops import attribute
from tenzr_mlir.model.expert_records import GLOBAL_ROUTING
from tenzr_mlir.support.errors import plural


def global_routing(evidence: Evidence) -> Iterator[Finding]:
    for reason in attribute(evidence.module, GLOBAL_ROUTING) or ():
        yield Finding(
            kind="global-routing",
            impact=0,
            message=f"{reason.value} So the sort stays, and each device sorts all the tokens.",
            fix="Between the sort by expert and its inverse, use only ops that treat each row on "
            "its own. Count the group sizes from the sort's keys, as `jnp.bincount` does.",
            rules=(),
            about=(reason.value.partition(" at ")[0],),
        )


def dense_ragged_dots(evidence: Evidence) -> Iterator[Finding]:
    costs = evidence.costs
    dots = [
        op for op in evidence.graph.ops if op.kind == RAGGED_DOT and op.operands[2].shape[-1] > 1
    ]
    if dots and costs.compiler.expands_ragged_dots:
        needless = sum(costs.flops_of(op) * (1 - 1 / op.operands[2].shape[-1]) for op in dots)
        share = needless / (sum(costs.flops_of(op) for op in costs.strategies) or 1)
        report = evidence.report
        yield Finding(
            kind="dense-ragged-dot",
            impact=share * report.compute_seconds / (report.step_seconds or 1),
            message=f"On a GPU, XLA runs {plural(len(dots), 'ragged dot')}{where(dots)} for every "
            f"row and every expert, which wastes {share:.0%} of the flops.",
            fix="Apply a plan to an export for the GPU, even a plan for one device. That makes a "
            "grouped matmul of each ragged dot that has a matrix of rows and no batch dimension.",
            rules=(),
            about=scopes_of(dots),
        )
