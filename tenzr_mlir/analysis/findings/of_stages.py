"""The finding about a plan that looks like a pipeline, and is none."""

from collections.abc import Iterator

from tenzr_mlir.analysis.findings.evidence import Evidence, folded
from tenzr_mlir.analysis.provenance import distinct_rules
from tenzr_mlir.analysis.schema import Finding
from tenzr_mlir.factors.axes import axis_names
from tenzr_mlir.graph.graph import Value
from tenzr_mlir.support.errors import quote, some


def split_layers(evidence: Evidence) -> Iterator[Finding]:
    """Finds weights that are split along the dimension that a scan steps through."""
    report, structure = evidence.report, evidence.structure
    if report.pipeline:
        return
    by_axis: dict[str, list[Value]] = {}
    for weight in dict.fromkeys(read.argument for read in structure.weight_reads.values()):
        for dimension, axes in zip(structure.dimensions.of(weight), weight.sharding, strict=True):
            if dimension in structure.scanned and weight in structure.slots:
                for axis in sorted(axis_names(axes)):
                    by_axis.setdefault(axis, []).append(weight)
    for axis, weights in by_axis.items():
        seconds = sum(row.seconds for row in report.collectives if axis in row.axes)
        paths = some(folded(structure.slots[weight].path for weight in weights), limit=2)
        yield Finding(
            kind="split-layers",
            impact=min(seconds / (report.step_seconds or 1), 1),
            message=f"The layers of {paths} are split along {quote(axis)}, but every device still "
            "runs every layer, and so has to fetch the others' weights.",
            fix=f"To run them as stages, add a [pipeline] table with axis = {quote(axis)}, and "
            "[microbatches]. Otherwise split another dimension of those weights.",
            rules=distinct_rules(map(evidence.provenance.rule_on, weights)),
            about=(axis,),
        )
