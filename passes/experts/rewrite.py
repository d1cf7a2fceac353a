"""The two halves of the rewrite, as `shard` and the planner run them, and the pass."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tenzr_mlir.factors.axes import all_axes, prime_axes
from tenzr_mlir.graph.editing import EditableStep, lower_chlo
from tenzr_mlir.graph.graph import Op, Value, before_copies
from tenzr_mlir.graph.op_ids import OpPath, path_of, with_id_of_call
from tenzr_mlir.graph.ops.attributes import stated_attributes
from tenzr_mlir.graph.ops.grouped_dots import DotForm
from tenzr_mlir.ir import op_kinds as kinds
from tenzr_mlir.ir.bindings import SsaValue, ir
from tenzr_mlir.ir.calls import check_calls, entry_function
from tenzr_mlir.ir.op_index import OpIndex
from tenzr_mlir.ir.ops import attribute_value, bypass, call_target, remove_attribute, top_level
from tenzr_mlir.ir.propagation import run_pipeline
from tenzr_mlir.ir.serialization import verify
from tenzr_mlir.ir.signatures import signature_types
from tenzr_mlir.ir.values import element_type, shape_of
from tenzr_mlir.model.call_graph import Site
from tenzr_mlir.model.expert_records import EXPERTS, GLOBAL_ROUTING
from tenzr_mlir.model.shardings import Meshes, manual_axes_at
from tenzr_mlir.passes.base import Pass
from tenzr_mlir.passes.experts import ragged_dots
from tenzr_mlir.passes.experts import tensors as t
from tenzr_mlir.passes.experts.detection import DENSE, may_have_dense_form
from tenzr_mlir.passes.experts.devices import Devices
from tenzr_mlir.passes.experts.equal_values import EqualValues
from tenzr_mlir.passes.experts.exchange import Pieces, postponed_sums
from tenzr_mlir.passes.experts.layout import (
    DotLayout,
    Propagated,
    lay_out,
    leading_axes,
    propagated_shardings,
)
from tenzr_mlir.passes.experts.lowering import GroupedRows
from tenzr_mlir.passes.experts.padding import remove_padding
from tenzr_mlir.passes.experts.proof import prove
from tenzr_mlir.passes.experts.unsort import unsort
from tenzr_mlir.passes.microbatching.refusals import describe
from tenzr_mlir.passes.options import TEXT, option
from tenzr_mlir.passes.remat.dead_code import erase_dead_code
from tenzr_mlir.plan.activations import Activations
from tenzr_mlir.plan.rules import one_of
from tenzr_mlir.sharding.named import DeclaredMesh
from tenzr_mlir.support.grouping import grouped

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")
_TOP_K = "chlo.top_k"
_EXPANDING = {"cuda", "rocm"}


def unsort_experts(module: ir.Operation, sites: Mapping[OpPath, Site] | None = None) -> list[str]:
    """Takes out each sort by expert that has a proof, and says why the others stay.

    The module must have static shapes. It is left with custom calls that XLA does not know. If its
    locations are ids, `sites` has the ops that those stand for, and new ops get ids too.
    """

    def read_step() -> EditableStep:
        if sites is None:
            return EditableStep(module)
        step = EditableStep(module, locate=with_id_of_call)
        for op in step.graph.ops:
            op.site = sites.get(path_of(op.node.op.location), op.site)
        return step

    op_index = OpIndex(module)
    has_dense_form = may_have_dense_form(op_index)
    for op, form in list(ragged_dots.native_ragged_dots(op_index)):
        ragged_dots.raise_native(op, form)
    with module.context:
        if has_dense_form:
            ragged_dots.raise_dense(read_step())
            _erase_dead_code(module)
        if not _calls(module, kinds.RAGGED_DOT):
            return []
        step = read_step()
        equal = EqualValues(step.graph)
        if remove_padding(step, equal):
            _erase_dead_code(module)
            step = read_step()
            equal = EqualValues(step.graph)
        proof = prove(step.graph, equal)
        by_reason = grouped(proof.reasons, proof.reasons.__getitem__)
        reasons = [
            f"{describe(dots[0], 'ragged_dot')}, since {why}" for why, dots in by_reason.items()
        ]
        unsort(step, equal, proof)
        _erase_dead_code(module)
    verify(module, "The step is not valid without its sort by expert")
    return reasons


def route_experts(
    module: ir.Operation,
    mesh: DeclaredMesh | None,
    table: Activations | None,
    platforms: Sequence[str],
    other_rewrites: Callable[[], list[str]] = list,
) -> list[str]:
    """Rewrites the module's mixtures of experts, and returns warnings.

    Args:
        table: The plan's, with no logical axes.
        platforms: Those of the export. If they are not known, a ragged dot stays one.
        other_rewrites: It is called while the mixtures are expert dots, and returns warnings.
    """
    arguments = signature_types(entry_function(module), "arg_attrs")
    if any(isinstance(type, ir.ShapedType) and not type.has_static_shape for type in arguments):
        reasons = ["ragged_dot, since the step has symbolic shapes"]
    else:
        reasons = unsort_experts(module)
    warnings = other_rewrites()
    with module.context:
        _replace_ragged_dots(_calls(module, kinds.RAGGED_DOT), platforms)
        if _calls(module, kinds.EXPERT_DOT):
            _lower_expert_dots(module, mesh, table, platforms)
            module.attributes[EXPERTS] = ir.UnitAttr.get()
        lower_chlo(module)
        remove_attribute(module, GLOBAL_ROUTING)
        if reasons and mesh and mesh.mesh.size > 1:
            sentences = [f"Devices cannot route their own tokens to the {why}." for why in reasons]
            module.attributes[GLOBAL_ROUTING] = ir.ArrayAttr.get(
                [*map(ir.StringAttr.get, sentences)]
            )
            warnings += sentences
    return warnings


def _is_native(form: DotForm, platforms: Sequence[str]) -> bool:
    return form.written_as != DENSE and _EXPANDING.isdisjoint(platforms)


def _replace_ragged_dots(ops: Sequence[ir.Operation], platforms: Sequence[str]) -> None:
    """Where its sort stays, a ragged dot is an expert dot on rows that happen to be sorted."""
    experts: dict[tuple[SsaValue, int, ir.Block], SsaValue] = {}
    for op in ops:
        form, (lhs, rhs, sizes) = DotForm.of(op), op.operands
        with op.location, ir.InsertionPoint(op):
            if _is_native(form, platforms):
                new = ragged_dots.native_ragged_dot(op.result.type, form, [lhs, rhs, sizes], op)
            else:
                rows = shape_of(lhs)[0]
                if (key := (sizes, rows, op.block)) not in experts:
                    experts[key] = t.groups_at(t.running_total(t.cast(sizes, t.i32())), rows)
                new = ragged_dots.grouped_dot(kinds.EXPERT_DOT, op, form, [lhs, rhs, experts[key]])
        bypass(op, [new])


def _lower_expert_dots(
    module: ir.Operation,
    mesh: DeclaredMesh | None,
    table: Activations | None,
    platforms: Sequence[str],
) -> None:
    step = EditableStep(module)
    dots = [op for op in step.graph.ops if op.target == kinds.EXPERT_DOT]
    top_ks = [*{op.node: op for op in step.graph.ops if _is_top_k(op)}.values()]
    answers: dict[Op, Propagated] = {}
    if mesh and mesh.mesh.size > 1:
        asked = [*dots, *top_ks]
        found = propagated_shardings(module, [op.node.op for op in asked], len(platforms) or 1)
        answers = {asked[number]: answer for number, answer in found.items()}
    replacements: list[tuple[SsaValue, SsaValue]] = []
    partial: dict[Value, Pieces] = {}
    for group in grouped(dots, _routing_of).values():
        devices, is_native = (
            _devices_at(group[0], mesh),
            _is_native(DotForm.of(group[0].node.op), platforms),
        )
        layouts = [DotLayout()] * len(group)
        if mesh and devices.axes and all(dot in answers for dot in group):
            free, known = prime_axes(mesh.mesh, devices.axes), [answers[dot] for dot in group]
            layouts = lay_out(group, known, mesh.mesh, free, table, is_static=not is_native)
        lowered = GroupedRows(step, group, layouts, devices, is_native)
        replacements += lowered.replacements
        partial |= lowered.partial
    replacements += postponed_sums(step, partial)
    for op in filter(answers.__contains__, top_ks):
        replacements += _local_top_k(op, answers[op], _devices_at(op, mesh))
    for old, new in replacements:
        old.replace_all_uses_with(new)
    _erase_dead_code(module)
    run_pipeline(module, "symbol-dce", "The step is not valid with local routing")


def _routing_of(dot: Op) -> object:
    assert dot.rule is not None
    return before_copies(dot.operands[2]), dot.region, dot.rule.factor_sizes[-1]


def _devices_at(op: Op, mesh: DeclaredMesh | None) -> Devices:
    assert op.site is not None
    manual = manual_axes_at(op.site)
    free = tuple(name for name in mesh.mesh.axis_names if name not in manual) if mesh else ()
    return Devices(mesh, free if mesh and prime_axes(mesh.mesh, free) else ())


def _is_top_k(op: Op) -> bool:
    return op.node.kind == kinds.COMPOSITE and attribute_value(op.node.op, "name") == _TOP_K


def _local_top_k(op: Op, answer: Propagated, devices: Devices) -> list[tuple[SsaValue, SsaValue]]:
    """XLA would gather the router's scores, and have every device choose for all tokens."""
    mlir, tokens = op.node.op, leading_axes(op.operands[0].shape, answer.shardings[0])
    if not all_axes(tokens):
        return []

    def body(scores: SsaValue) -> list[SsaValue]:
        shape = (*shape_of(scores)[:-1], shape_of(mlir.results[0])[-1])
        types = [t.tensor_type(shape, element_type(result)) for result in mlir.results]
        return list(ir.Operation.create(_TOP_K, types, [scores], stated_attributes(mlir)).results)

    with mlir.location, ir.InsertionPoint(mlir):
        chosen = devices.run(body, [(mlir.operands[0], tokens)], [tokens] * 2)
    return list(zip(mlir.results, chosen, strict=True))


def _calls(module: ir.Operation, target: str) -> list[ir.Operation]:
    return [op for op in OpIndex(module).of_kind(kinds.CUSTOM_CALL) if call_target(op) == target]


def _erase_dead_code(module: ir.Operation) -> None:
    functions = top_level(module, "func.func")
    for function in functions.values():
        erase_dead_code(function, functions)


@dataclass(frozen=True)
class RouteExperts(Pass):
    """Have each device route its own tokens through a mixture of experts.

    A sort by expert is taken out if no result depends on its order, and otherwise stays with a
    warning. Each ragged dot becomes a grouped matmul, unless the platform has a kernel for it.

    Needs: one entry function, and the shardings of its arguments and values. Guards and wrappers of
    kernels come after it.

    Leaves: the same signature, with calls inlined and manual computations for the experts. The
    module is marked `tenzr.experts`, and takes no other plan.
    """

    name = "tenzr-route-experts"

    platform: str = option(TEXT, "What it runs on: `cpu`, `cuda`, `rocm` or `tpu`.")

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("platform", self.platform, _PLATFORMS)

    def _rewrite(self, module: ir.Operation) -> list[str]:
        check_calls(module)
        meshes, declared = Meshes(module), None
        if mesh := next(meshes.used(), None):
            symbol = next(name for name, other in meshes.declared.items() if other == mesh)
            declared = DeclaredMesh(mesh, symbol, module.context)
        return route_experts(module, declared, None, [self.platform])
