"""Estimates a prepared module, and makes a report of its figures, their rules and findings."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tenzr_mlir.analysis import tables
from tenzr_mlir.analysis.budget import replicated_share, weights_among
from tenzr_mlir.analysis.excerpts import with_excerpts
from tenzr_mlir.analysis.findings import Evidence, find_problems
from tenzr_mlir.analysis.hlo_provenance import trace_collectives
from tenzr_mlir.analysis.pipeline_account import pipeline_account, useful_share
from tenzr_mlir.analysis.provenance import Provenance
from tenzr_mlir.analysis.remat_account import remat_accounts
from tenzr_mlir.analysis.schema import Explanation, HostMemory, RematAccount, ScopeMemory
from tenzr_mlir.analysis.temporaries import temporaries_by_layer
from tenzr_mlir.analysis.throughput import per_second, step_size
from tenzr_mlir.cost.compiler_model import CompilerModel
from tenzr_mlir.cost.estimate import Estimate, estimate
from tenzr_mlir.cost.machine import Machine
from tenzr_mlir.cost.memory import MemoryEstimate, estimate_memory
from tenzr_mlir.cost.ragged_dots import model_ragged_dots, routes_tokens
from tenzr_mlir.cost.source_order import in_source_order
from tenzr_mlir.cost.time import StepTime, step_time
from tenzr_mlir.factors.axes import Sharding, replicated
from tenzr_mlir.graph.graph import OpGraph, Value, assume_trip_counts
from tenzr_mlir.graph.importer import import_graph
from tenzr_mlir.graph.prepare import PreparedModule, inline_module, propagate
from tenzr_mlir.ir.bindings import ir
from tenzr_mlir.model.compiler_options import describe_options
from tenzr_mlir.plan.resolution import Resolution
from tenzr_mlir.structure.structure import Structure
from tenzr_mlir.xla.backend import CompiledModule


class EstimatedModule(NamedTuple):
    prepared: PreparedModule
    graph: OpGraph
    costs: Estimate
    footprint: MemoryEstimate
    propagated: ir.Module  # it owns the graph's ops, which would be freed with it


def estimate_module(
    prepared: PreparedModule, compiler: CompilerModel, unknown_trips: int | None = None
) -> EstimatedModule:
    """`unknown_trips` stands in for the length of each loop that depends on the data."""
    inlined = inline_module(prepared)
    propagate(inlined)
    graph = in_source_order(import_graph(inlined.operation, prepared.mesh, prepared.sites))
    if unknown_trips:
        assume_trip_counts(graph, unknown_trips)
    model_ragged_dots(graph, compiler.expands_ragged_dots)
    costs = estimate(graph, prepared.mesh, compiler, prepared.signature)
    footprint = estimate_memory(costs, prepared.signature)
    return EstimatedModule(prepared, graph, costs, footprint, inlined)


def build_explanation(
    estimated: EstimatedModule,
    name: str,
    resolution: Resolution | None,
    machine: Machine,
    memory_limit: int | None,
    compiled: CompiledModule | None,
) -> Explanation:
    """Explains a module by the estimate, or by its compile if that is given.

    The estimate is needed in either case, because scopes, source lines and rules come from it.
    """
    prepared, graph, costs, footprint, _ = estimated
    mesh, signature = prepared.mesh, prepared.signature
    memory, host = footprint.memory, footprint.host
    kernels = tuple(tables.kernel_calls(graph, costs, compiled))
    if compiled:
        uncounted = sum(kernel.flops or 0 for kernel in kernels if kernel.is_estimated)
        collectives = trace_collectives(compiled, graph, costs)
        costs = replace(costs, collectives=collectives, flops=compiled.flops + uncounted)
        memory, host = compiled.apart_from(host).memory, compiled.host or host
    # Overlap needs each collective's place among the kernels, which the CPU's compile cannot give.
    timed = estimated.costs if machine.overlaps else costs
    time = step_time(machine, timed, compiled and compiled.schedule)
    if compiled:
        _adopt_shardings(graph.arguments, compiled.argument_shardings)
        _adopt_shardings(graph.results, compiled.result_shardings)

    provenance, structure = Provenance(prepared, graph, resolution), Structure(graph, signature)
    rows = tuple(
        tables.collective_row(counted, machine, provenance) for counted in costs.collectives
    )
    arguments = tuple(
        tables.final_sharding(slot, origin, graph.arguments, mesh, structure.caches)
        for slot, origin in zip(signature.arguments, provenance.arguments, strict=True)
    )
    results = tuple(
        tables.final_sharding(slot, origin, graph.results, mesh, structure.caches)
        for slot, origin in zip(signature.results, provenance.results, strict=True)
    )
    on_host = HostMemory(
        **vars(host), transfer_bytes=costs.host_bytes, transfer_seconds=time.host_transfers
    )
    size = step_size(structure, provenance.plan)
    pipeline = pipeline_account(estimated.costs)
    # A pipeline's residuals are in rings, which its own account has.
    remat = (
        ()
        if pipeline
        else _remat_accounts(structure, estimated.costs, machine, None if compiled else time)
    )
    network_bytes = sum(row.network_bytes or 0 for row in rows)
    explanation = Explanation(
        mode="compiled" if compiled else "estimate",
        name=name,
        mesh=prepared.stated_mesh,
        hardware=machine.hardware,
        memory_limit=memory_limit,
        memory=memory,
        memory_by_scope=tuple(ScopeMemory(*scope) for scope in footprint.by_scope.most_common()),
        replicated_share=replicated_share(weights_among(arguments)),
        collectives=rows,
        wire_bytes=sum(row.wire_bytes for row in rows),
        wire_bytes_uncredited=sum(
            round(counted.wire_bytes(with_credit=False)) for counted in costs.collectives
        ),
        flops=costs.flops,
        compute_seconds=time.compute,
        wire_seconds=time.communication,
        step_seconds=time.total,
        arguments=arguments,
        results=results,
        findings=(),
        compiler=compiled and compiled.compiler,
        kernels=kernels,
        time_by_scope=tables.time_by_scope(time.spent, prepared.sites),
        share_of_peak_flops=costs.flops
        * useful_share(costs)
        / machine.chip.flops
        / (time.total or 1),
        host=on_host if host.peak or costs.host_bytes else None,
        values=tables.value_layouts(graph, mesh),
        compiler_options=describe_options(prepared.compiler_options),
        counts_memory_time=machine.counts_memory_time,
        remat=remat,
        pipeline=pipeline,
        memory_by_layer=temporaries_by_layer(structure, footprint.by_owner),
        network_bytes=network_bytes if machine.hardware.node_size else None,
        examples_per_second=per_second(size.examples, time.total),
        tokens_per_second=per_second(size.tokens, time.total),
        routes_tokens=routes_tokens(graph, prepared.source.operation),
    )
    sites, rematerialized = prepared.sites.values(), compiled.rematerialized if compiled else 0
    margin = (compiled or footprint).margin
    evidence = Evidence(
        explanation,
        mesh,
        graph,
        costs,
        provenance,
        sites,
        rematerialized,
        structure,
        margin,
        footprint.by_value,
        prepared.source.operation,
    )
    return replace(explanation, findings=with_excerpts(find_problems(evidence), provenance.plan))


def _remat_accounts(
    structure: Structure, costs: Estimate, machine: Machine, time: StepTime | None
) -> tuple[RematAccount, ...]:
    """It takes the estimate's `time`, since a compile fuses recomputed ops with others."""
    if not structure.residuals:
        return ()
    return tuple(
        remat_accounts(structure, costs.fusions, (time or step_time(machine, costs)).spent)
    )


def _adopt_shardings(values: Sequence[Value], shardings: Sequence[Sharding | None]) -> None:
    """Gives arguments or results the shardings that XLA chose, should those differ from ours."""
    if len(values) != len(shardings):  # one device has none, and a tuple one for each element
        return
    for value, sharding in zip(values, shardings, strict=True):
        if sharding is not None:
            value.sharding = sharding or replicated(len(value.shape))
