"""What is wrong with a sharding, in plain words, each with its fix.

A check is a function from the `Evidence` to its findings.
"""

from tenzr_mlir.analysis.findings import of_compute, of_experts, of_memory, of_stages, of_traffic
from tenzr_mlir.analysis.findings.evidence import Evidence
from tenzr_mlir.analysis.schema import Finding

__all__ = ["Evidence", "find_problems"]

_CHECKS = (
    of_memory.over_limit,
    of_memory.near_limit,
    of_memory.unmodelled_options,
    of_memory.rematerialization,
    of_compute.unknown_trip_counts,
    of_compute.unknown_kernels,
    of_experts.dense_ragged_dots,
)
_CHECKS_FOR_SEVERAL_DEVICES = (
    of_compute.unused_axes,
    of_compute.repeated_work,
    of_experts.global_routing,
    of_memory.replicated_signature,
    of_memory.replicated_values,
    of_memory.baked_weights,
    of_memory.gathered_weights,
    of_stages.split_layers,
    of_traffic.unpartitioned_ops,
    of_traffic.conflicting_rules,
    of_traffic.gathers_in_loops,
)


def find_problems(evidence: Evidence) -> tuple[Finding, ...]:
    """Returns the findings, the worst first."""
    checks = _CHECKS + (_CHECKS_FOR_SEVERAL_DEVICES if evidence.mesh.size > 1 else ())
    findings = (finding for check in checks for finding in check(evidence))
    return tuple(sorted(findings, key=lambda finding: -finding.impact))
