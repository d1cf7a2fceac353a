"""The tables of a report: collectives, arguments and results, kernels, scopes and values."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from functools import cache

from tenzr_mlir.analysis.provenance import Origin, Provenance, op_to_blame
from tenzr_mlir.analysis.schema import Collective, FinalSharding, KernelCall, ScopeTime, ValueLayout
from tenzr_mlir.cost.estimate import CountedCollective, Estimate
from tenzr_mlir.cost.machine import Machine
from tenzr_mlir.cost.time import Activity, Spent
from tenzr_mlir.cost.topology import network_share
from tenzr_mlir.factors.axes import Shape, Sharding, to_spec
from tenzr_mlir.graph.graph import OpGraph, Value
from tenzr_mlir.graph.op_ids import OpPath
from tenzr_mlir.ir.op_kinds import DATA_FLOW_EDGE, RAGGED_DOT, RESHARD
from tenzr_mlir.model.call_graph import Site
from tenzr_mlir.model.tensors import Slot, closed_spec
from tenzr_mlir.model.types import tensor_bytes
from tenzr_mlir.sharding import Mesh
from tenzr_mlir.spmd.collective import REDUCE_SCATTER
from tenzr_mlir.structure.dataflow import descendants
from tenzr_mlir.xla.backend import CompiledModule


def collective_row(
    counted: CountedCollective, machine: Machine, provenance: Provenance
) -> Collective:
    collective, op = counted.collective, counted.op and op_to_blame(counted.op)
    is_credited = collective.scattered_into > 1
    share = network_share(machine.chip, machine.mesh, collective)
    return Collective(
        kind=REDUCE_SCATTER if is_credited else collective.kind,
        axes=tuple(axis for axis in machine.mesh.axis_names if axis in collective.axes),
        group_size=collective.group_size,
        shape=collective.shape,
        dtype=counted.dtype,
        bytes=tensor_bytes(collective.shape, counted.element_bytes / collective.scattered_into),
        count=counted.executions,
        wire_bytes=round(counted.wire_bytes()),
        credited=is_credited,
        seconds=counted.seconds(machine),
        scope=op.scope if op else "",
        op=op.name if op else "",
        phase=op.phase if op else "forward",
        source=op.source if op else "",
        rules=provenance.rules_behind(counted),
        network_bytes=round(counted.wire_bytes() * share) if machine.hardware.node_size else None,
    )


def final_sharding(
    slot: Slot, origin: Origin, values: Sequence[Value], mesh: Mesh, caches: Set[Value]
) -> FinalSharding:
    """`values` are the graph's arguments, or its results."""
    value = None if slot.position is None else values[slot.position]
    if value is None:  # JAX dropped it as unused
        shape = tuple(size if isinstance(size, int) else 0 for size in slot.type.shape)
        nbytes, local_bytes, spec = slot.type.nbytes or 0, 0, closed_spec(slot)
    else:
        rank = len(slot.type.shape)  # a PRNG key has one more dimension in the module
        shape, spec = value.shape[:rank], to_spec(mesh, value.sharding[:rank])
        nbytes, local_bytes = value.nbytes, value.local_bytes()
    return FinalSharding(
        path=slot.path,
        index=slot.number,
        shape=shape,
        dtype=slot.type.dtype,
        nbytes=nbytes,
        bytes_per_device=local_bytes,
        spec=spec,
        origin=origin.kind,
        rule=origin.rule,
        used=value is not None,
        donated=slot.is_donated,
        is_cache=value in caches,
        memory_kind=slot.memory_kind,
    )


def kernel_calls(
    graph: OpGraph, costs: Estimate, compiled: CompiledModule | None
) -> Iterator[KernelCall]:
    """Yields each call of a kernel. A compiler cannot count its flops, so those are estimated."""
    for op in graph.ops:
        is_estimated = compiled is None or (op.target or op.name) in compiled.uncounted_targets
        # The GPU's compiler makes plain dots of a ragged one, and counts them as it does others.
        if op.kernel is None and not (op.kind == RAGGED_DOT and is_estimated):
            continue
        strategy, count = costs.strategies[op], costs.invariants.executions(op)
        shardings = strategy.operands + strategy.results
        accessed = sum(map(Value.local_bytes, (*op.operands, *op.results), shardings))
        yield KernelCall(
            name=op.name,
            count=count,
            flops=None if op.kernel and op.kernel.flops is None else costs.flops_of(op),
            bytes=count * ((op.kernel and op.kernel.bytes_accessed) or accessed),
            is_estimated=is_estimated,
            scope=op.scope,
            phase=op.phase,
            source=op.source,
        )


def time_by_scope(spent: Spent, sites: Mapping[OpPath, Site]) -> tuple[ScopeTime, ...]:
    """Returns the scopes that take any time, the slowest first."""
    by_last_id = {path[-1:]: site for path, site in sites.items()}  # XLA may drop a name's calls
    totals: dict[str, dict[Activity, float]] = defaultdict(lambda: dict.fromkeys(Activity, 0.0))
    for (path, activity), seconds in spent.items():
        if seconds:
            site = sites.get(path) or by_last_id.get(path[-1:])
            totals["/".join(site.stack.scope) if site else ""][activity] += seconds
    ordered = sorted(totals, key=lambda scope: -sum(totals[scope].values()))
    return tuple(ScopeTime(scope, *totals[scope].values()) for scope in ordered)


def value_layouts(graph: OpGraph, mesh: Mesh) -> tuple[ValueLayout, ...]:
    """Returns the shardings of the values inside, by names that outlive an edit of the source.

    Scalars are left out, and so are constants, of which Shardy makes a copy for each use.
    """
    groups: dict[tuple[str, str, str, Shape, str], list[Sharding]] = defaultdict(list)
    variable = descendants(graph.arguments)
    for op in graph.ops:
        if not op.site or op.kind in (DATA_FLOW_EDGE, RESHARD) or op.manual_axes:
            continue
        for value in op.results:
            if value.shape and value in variable:
                groups[op.scope, op.name, op.phase, value.shape, value.dtype].append(value.sharding)
    spec = cache(lambda sharding: to_spec(mesh, sharding))
    return tuple(
        ValueLayout(*key, tuple(map(spec, found if len(set(found)) > 1 else found[:1])))
        for key, found in groups.items()
    )
