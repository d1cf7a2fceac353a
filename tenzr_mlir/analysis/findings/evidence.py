"""What every check is given, and how findings name places in the model."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import PureWindowsPath
from typing import NamedTuple

from tenzr_mlir.analysis.provenance import Provenance
from tenzr_mlir.analysis.schema import Explanation
from tenzr_mlir.cost.estimate import Estimate
from tenzr_mlir.cost.margin import Margin
from tenzr_mlir.graph.graph import Op, OpGraph, Value
from tenzr_mlir.ir.bindings import ir
from tenzr_mlir.model.call_graph import Site
from tenzr_mlir.plan.folding import fold
from tenzr_mlir.sharding import Mesh
from tenzr_mlir.structure.structure import Structure
from tenzr_mlir.support.errors import some


class Evidence(NamedTuple):
    report: Explanation  # it lacks only its findings
    mesh: Mesh
    graph: OpGraph
    costs: Estimate  # its collectives are the report's, in the same order
    provenance: Provenance
    sites: Iterable[Site]  # the ops of the module as the user gave it
    rematerialized: int  # how many instructions the compiler added to save memory
    structure: Structure
    margin: Margin  # by how much the real peak may exceed the report's
    at_peak: Mapping[Value | None, int]  # the estimate's temporaries there
    module: ir.Operation  # as the user gave it


def folded(names: Iterable[str]) -> list[str]:
    """Returns the distinct names, with repeated layers as one pattern: block_{0..11}/mlp."""
    return [text for text, _ in fold(dict.fromkeys(filter(None, names)), str, lambda _: None)]


def scopes_of(ops: Iterable[Op]) -> tuple[str, ...]:
    """Returns the ops' scopes for a finding's `about`, in an order that no cost affects."""
    return tuple(folded(sorted(op.scope for op in ops)))


def where(ops: Sequence[Op]) -> str:
    """Returns " in SCOPES", or " at FILE:LINE" for ops with no scope, or else nothing."""
    scopes = folded(op.scope for op in ops)
    if scopes:
        return f" in {some(scopes, limit=2)}"
    source = ops[0].source if ops else ""
    # A Windows path takes both kinds of separator, and the module may come from either system.
    return source and f" at {PureWindowsPath(source).name}"
