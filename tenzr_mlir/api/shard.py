"""Applying a plan to a model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tenzr_mlir.api.artifact import Artifact
from tenzr_mlir.api.load import open_source
from tenzr_mlir.api.program import Program
from tenzr_mlir.ir.bindings import ir
from tenzr_mlir.ir.ops import nested_ops
from tenzr_mlir.ir.serialization import read_unverified
from tenzr_mlir.model.process_bound import process_bound_note
from tenzr_mlir.model.tensors import DEVICE
from tenzr_mlir.passes.offload.records import OFFLOAD
from tenzr_mlir.passes.shard import apply_plan
from tenzr_mlir.plan.match.decide import Surroundings
from tenzr_mlir.plan.plan import Plan, as_plan
from tenzr_mlir.plan.resolution import Resolution
from tenzr_mlir.sharding import NamedSharding
from tenzr_mlir.support.errors import located, warn
from tenzr_mlir.support.gc_pause import collector_paused

if TYPE_CHECKING:
    from jax.export import Exported

    from tenzr_mlir.model.export_metadata import ExportMetadata
    from tenzr_mlir.plan.match.activations import Anchor


def resolve(source: Any, plan: Plan) -> Resolution:
    """Returns what each rule wins, as plain data, or refuses the plan as `shard` would."""
    with collector_paused():
        return apply_to_copy(open_source(source), as_plan(plan))[1]


def shard(source: Any, plan: Plan) -> Program:
    """Shards a model as a plan says, and returns a new program with the same signature.

    `source` is anything that `load` takes, and is not changed. A rule that matches nothing, or does
    not fit what it matches, is refused. So is a model that cannot move to the plan's mesh.
    """
    with collector_paused():
        sharded = shard_artifact(open_source(source), as_plan(plan))
    assert sharded.resolution is not None
    for note in sharded.resolution.notes:
        warn(note)
    return Program(sharded)


def apply_to_copy(
    artifact: Artifact,
    plan: Plan,
    anchors: Sequence[Anchor] | None = None,
    keeps_experts: bool = False,
) -> tuple[ir.Module, Resolution]:
    """Returns a sharded copy of the artifact's module, and what each rule won.

    A caller who has found the `anchors` for [activations] saves the time to find them again. One
    who writes rules for the copy's ops `keeps_experts`, since rules match those of the source.
    """

    def wins_in_vjp() -> Sequence[int]:
        from tenzr_mlir.api.vjp import count_wins  # it imports JAX

        return count_wins(artifact, plan)

    if artifact.metadata:
        from tenzr_mlir.model.export_metadata import check_effects

        with located(artifact.name):
            check_effects(artifact.metadata, plan.mesh.size)
    has_vjp = artifact.metadata is not None and artifact.metadata.vjp is not None
    wins = wins_in_vjp if has_vjp else None
    around = Surroundings(
        artifact.name, wins, artifact.code, artifact.platforms, anchors, keeps_experts
    )
    with located(artifact.name):
        module = read_unverified(artifact.code)
    try:
        return module, apply_plan(module.operation, plan, artifact.export_signature, around)
    except Exception:
        artifact.parse()  # if the source itself is not valid, this raises an error that says so
        raise


def shard_artifact(artifact: Artifact, plan: Plan) -> Artifact:
    module, resolution = apply_to_copy(artifact, plan)
    if artifact.may_be_process_bound and (note := process_bound_note(nested_ops(module.operation))):
        resolution = replace(resolution, notes=(*resolution.notes, note))
    metadata = artifact.metadata and _sharded_metadata(
        artifact, artifact.metadata, plan, resolution
    )
    return Artifact(artifact.serialize_alike(module), metadata, artifact.name, resolution)


def _sharded_metadata(
    source: Artifact, metadata: ExportMetadata, plan: Plan, resolution: Resolution
) -> ExportMetadata:
    """Returns the export's metadata after the plan, with a VJP that is sharded on demand."""

    def vjp(primal: Exported) -> Exported:
        from tenzr_mlir.api.vjp import shard_vjp, vjp_of

        return shard_vjp(vjp_of(source), plan, primal).exported

    # Only the metadata can remember the shardings of arguments that are not in the module.
    arguments = list(metadata.export_signature.arguments)
    for placement in resolution.arguments:
        if not placement.used:
            sharding = None if placement.spec is None else NamedSharding(plan.mesh, placement.spec)
            arguments[placement.index] = arguments[placement.index]._replace(sharding=sharding)
    if any(moved := _moved_tensors(source, resolution)):
        from tenzr_mlir.model.export_metadata import with_memory_kinds

        metadata = with_memory_kinds(metadata, moved)
    needs_vjp = any(rule.count_in_vjp for rule in resolution.rules)
    return replace(
        metadata,
        export_signature=metadata.export_signature._replace(arguments=arguments),
        is_current=False,
        vjp=metadata.vjp and vjp,
        vjp_order=max(metadata.vjp_order, needs_vjp),
    )


def _moved_tensors(source: Artifact, resolution: Resolution) -> list[dict[int, str]]:
    """Returns the new memory kind of each argument, and of each result, that the plan moves."""
    sides = resolution.arguments, resolution.results
    is_on_device = all(placement.memory_kind == DEVICE for side in sides for placement in side)
    if is_on_device and OFFLOAD.encode() not in source.code:  # most plans need no second parse
        return []
    return [
        {
            new.index: new.memory_kind
            for old, new in zip(*pair, strict=True)
            if old.memory_kind != new.memory_kind
        }
        for pair in zip((source.signature.arguments, source.signature.results), sides, strict=True)
    ]
