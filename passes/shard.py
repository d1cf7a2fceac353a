"""The whole pipeline: apply a plan."""

from dataclasses import dataclass, replace
from functools import partial

from tenzr_mlir.ir.bindings import ir
from tenzr_mlir.ir.op_index import OpIndex
from tenzr_mlir.ir.op_kinds import CUSTOM_CALL
from tenzr_mlir.ir.ops import attribute_value, top_level
from tenzr_mlir.ir.serialization import verify
from tenzr_mlir.kernels.targets import is_kernel
from tenzr_mlir.model.compiler_options import record_options, recorded_options
from tenzr_mlir.model.export_signature import ExportSignature, record_signature, recorded_signature
from tenzr_mlir.model.model import Model
from tenzr_mlir.model.propagated import propagated_signature
from tenzr_mlir.model.shardings import PLAN_RECORD
from tenzr_mlir.model.signature import read_signature
from tenzr_mlir.passes.annotate_signature import annotate_signature
from tenzr_mlir.passes.base import Pass
from tenzr_mlir.passes.experts.detection import may_have_experts
from tenzr_mlir.passes.guards.guard_xla_faults import find_guards, place_guards
from tenzr_mlir.passes.guards.long_dimensions import check_long_dimensions, may_overflow_offsets
from tenzr_mlir.passes.inject_constraints import inject_constraints
from tenzr_mlir.passes.kernels.split_kernels import split_kernels
from tenzr_mlir.passes.meshes.declare_mesh import declare_mesh
from tenzr_mlir.passes.normalize import normalize
from tenzr_mlir.passes.offload.offload import apply_offload, kinds_in_plan, offloads
from tenzr_mlir.passes.offload.records import OFFLOAD, MemoryKinds, requested_kinds
from tenzr_mlir.passes.options import PLAN, option
from tenzr_mlir.passes.rewrites import (
    apply_rewrites,
    can_undo_rewrites,
    recorded_rewrites,
    undo_warnings,
)
from tenzr_mlir.plan.activations import LABEL
from tenzr_mlir.plan.kernel_rule import declare_kernels
from tenzr_mlir.plan.match.decide import Surroundings, decide
from tenzr_mlir.plan.match.signature_rules import Placer
from tenzr_mlir.plan.plan import Plan, as_plan, file_of, physical_activations, revised, rewrites_of
from tenzr_mlir.plan.resolution import Resolution
from tenzr_mlir.support.errors import located


@dataclass(frozen=True)
class Shard(Pass):
    """Apply a plan: the pipeline that `tenzr shard` runs.

    It does what tenzr-normalize, tenzr-declare-mesh, tenzr-inject-constraints, the passes of the
    plan's rewrites, tenzr-route-experts, tenzr-offload, tenzr-guard-xla-faults,
    tenzr-annotate-signature and tenzr-split-kernels do, for all the plan's rules at once, and
    records the plan.

    Needs: one entry function.

    Leaves: a module for the plan's mesh. Running it again changes nothing.
    """

    name = "tenzr-shard"

    plan: Plan = option(PLAN, "A plan in TOML.")

    def __post_init__(self) -> None:
        super().__post_init__()
        as_plan(self.plan)

    def _rewrite(self, module: ir.Operation) -> tuple[str, ...]:
        return apply_plan(module, self.plan, None, Surroundings()).notes


def apply_plan(
    module: ir.Operation, plan: Plan, export_signature: ExportSignature | None, around: Surroundings
) -> Resolution:
    """Shards and rewrites the module in place, and returns what each rule won."""
    with located(around.name):
        # A module that was saved without its export lacks dropped arguments and the types of PRNG
        # keys. A plan that was written for the export needs them to match the same tensors.
        if export_signature is None and _has_same_keys(recorded_plan(module), plan):
            export_signature = recorded_signature(module)
        if not can_undo_rewrites(module) and _has_same_effect(recorded_plan(module), plan):
            return _already_applied(module, plan, export_signature)
        # Rules see the step as it was written, with only the shardings that stay.
        is_keeping = plan.existing == "keep"
        earlier_rewrites = recorded_rewrites(module)
        rewrites = (earlier_rewrites if is_keeping else {}) | rewrites_of(plan)
        options = {**(recorded_options(module) if is_keeping else {}), **plan.compiler_options}
        earlier_kinds: MemoryKinds = {}, {}
        if is_keeping and OFFLOAD in module.attributes:
            earlier_kinds = requested_kinds(module, read_signature(module, export_signature))
        op_index = OpIndex(module, around.bytecode)
        has_table = plan.activations is not None
        normalize(op_index, plan.mesh, replace=not is_keeping, undo=True, drops_table=has_table)
        mesh = declare_mesh(module, plan.mesh)
        model = Model(module, export_signature, op_index=op_index)
    with located(file_of(plan)):
        kernels = list(filter(is_kernel, op_index.of_kind(CUSTOM_CALL)))
        declare_kernels(kernels, plan.kernels)
        if has_table and around.anchors is None:
            from tenzr_mlir.passes.activations import find_anchors  # rules alone need no op graph

            with located(LABEL):
                anchors = find_anchors(model, export_signature, plan, len(around.platforms) or 1)
            around = around._replace(anchors=anchors)
        decisions = decide(model, plan, around)
        resolution = decisions.resolution
        memory_kinds = kinds_in_plan(model.signature, plan, earlier_kinds)
        guards = find_guards([model], mesh)
        may_overflow = may_overflow_offsets(model, plan.mesh)
        has_experts = not around.keeps_experts and may_have_experts(op_index)
        inject_constraints(model.call_tree, decisions.assignments, decisions.overridden, mesh)
        # Reading the module again is slow. It is needed if ops that guards refer to were cloned or
        # erased, for the one fault that constraints cause, and after a rewrite.
        has_clones = len(top_level(module, "func.func")) > len(model.call_tree.functions)
        has_changed = has_clones or bool(decisions.overridden)
        is_stale = decisions.splits_size_one or (bool(guards) and has_changed)
        module.attributes[PLAN_RECORD] = ir.StringAttr.get(plan.dumps(), module.context)
        # These may ask how Shardy will shard a value.
        if rewrites or has_experts or offloads(memory_kinds):
            annotate_signature(model, resolution, mesh)
        apply = partial(apply_rewrites, module, rewrites, model.signature)
        if has_experts:
            from tenzr_mlir.passes.experts.rewrite import route_experts  # it needs the op graph

            table, is_stale = physical_activations(plan), True
            apply = partial(route_experts, module, mesh, table, around.platforms, apply)
        notes = [*resolution.notes, *apply()]
        if offloads(memory_kinds):
            resolution, warnings = apply_offload(module, model.signature, resolution, memory_kinds)
            notes, is_stale = [*notes, *warnings], True
        if is_stale or not all(rewrite.is_identity for rewrite in rewrites.values()):
            model = Model(module, export_signature)
            guards = find_guards([model], mesh)
        place_guards(guards, model.call_tree, mesh)
        annotate_signature(model, resolution, mesh)
        record_signature(module, model.signature)
        record_options(module, options)
        verify(module, "Shardy rejects the sharded module")
        if kernels:
            notes += split_kernels(module, export_signature, mesh)
            verify(module, "Shardy rejects the split kernels")
        if plan.unmatched == "propagate":
            # Last, so that Shardy's answer takes every rule into account.
            with located('unmatched = "propagate"'):
                answer = propagated_signature(module, export_signature, plan.mesh.size)
            arguments, results = Placer(model.signature, plan).settle(answer)
            resolution = replace(resolution, arguments=arguments, results=results)
            annotate_signature(model, resolution, mesh)
        if may_overflow:
            check_long_dimensions(module, export_signature, plan.mesh)
    notes += undo_warnings(earlier_rewrites, plan)
    for rewrite in rewrites.values():
        notes += rewrite.warnings(model.signature, resolution)
    return replace(resolution, notes=tuple(notes))


def recorded_plan(module: ir.Operation) -> Plan | None:
    """Returns the plan that was last applied to the module."""
    text = attribute_value(module, PLAN_RECORD)
    with located(PLAN_RECORD):
        return None if text is None else Plan.loads(text)


def _has_same_keys(earlier: Plan | None, plan: Plan) -> bool:
    """Whether both plans name arguments and results alike."""
    if earlier is None:
        return False
    return earlier.args.keys() == plan.args.keys() and earlier.results.keys() == plan.results.keys()


def _has_same_effect(earlier: Plan | None, plan: Plan) -> bool:
    """`extract_plan` changes `existing`, which does nothing to a plan's own output."""
    return earlier is not None and revised(earlier, existing=plan.existing) == plan


def _already_applied(
    module: ir.Operation, plan: Plan, export_signature: ExportSignature | None
) -> Resolution:
    """Resolves a plan for its own output, whose values the rules can no longer be matched to."""
    signature = read_signature(module, export_signature)
    arguments, results = Placer(signature, plan).settle(propagated=signature)
    note = "The module already follows this plan, so its rules were not matched again."
    return Resolution(plan.mesh, arguments, results, values=(), rules=(), notes=(note,))
