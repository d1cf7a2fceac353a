"""Making a `jax.export.Exported` of a module."""

from collections.abc import Sequence

from jax.export import Exported

from tenzr_mlir.errors import TenzrError, located
from tenzr_mlir.ir.bindings import ir
from tenzr_mlir.ir.calls import entry_function
from tenzr_mlir.ir.ops import SIDES, attribute_value, nested_ops, signature_types
from tenzr_mlir.ir.serialization import is_portable, read_module
from tenzr_mlir.model import container
from tenzr_mlir.model.container import Envelope
from tenzr_mlir.model.portable import portable_bytes
from tenzr_mlir.model.propagated import propagated_signature
from tenzr_mlir.model.shardings import DEVICES_RECORD, Meshes, partition_count
from tenzr_mlir.model.signature import Layout, Slot, Tensor, closed_spec
from tenzr_mlir.passes.declare_mesh import redeclare
from tenzr_mlir.passes.import_gspmd import import_gspmd
from tenzr_mlir.passes.move_manual import check_single_program
from tenzr_mlir.sharding import Mesh, PartitionSpec
from tenzr_mlir.sharding.mesh import custom_order, permutation
from tenzr_mlir.sharding.spec import Dim, dims_of, is_open


def make_exported(code: bytes, envelope: Envelope | None, layout: Layout) -> Exported:
    """The module is parsed again only if it must be changed or asked something."""
    mesh = layout.mesh
    devices = mesh.size if mesh else 1
    inputs, outputs = [t.spec for t in layout.arguments], [t.spec for t in layout.results]
    if envelope is None or not is_portable(code) or (mesh and permutation(mesh)):
        module = read_module(code)
        _prepare(module.operation)
        if envelope is None:
            _check_flat(module.operation, layout)
            name = attribute_value(module.operation, "sym_name") or "main"
            envelope = container.flat_envelope(name, layout.arguments, layout.results)
        devices = mesh.size if mesh else partition_count(module.operation)
        code = portable_bytes(module)
    if any(spec is not None and is_open(spec) for spec in (*inputs, *outputs)):
        module = read_module(code)
        answer = propagated_signature(module.operation, envelope.outline, devices)
        inputs, outputs = _closed(inputs, answer.arguments), _closed(outputs, answer.results)
    _check_for_jax(layout.arguments, inputs)
    _check_for_jax(layout.results, outputs)
    return container.rebuild(envelope, code, mesh, devices, inputs, outputs)


def _prepare(module: ir.Operation) -> None:
    check_single_program(module)
    import_gspmd(module)
    _check_no_callbacks(module)
    _leave_device_order_to_jax(module)
    entry_function(module).attributes["sym_name"] = ir.StringAttr.get("main", module.context)


def _closed(
    specs: Sequence[PartitionSpec | None], answers: list[Slot]
) -> list[PartitionSpec | None]:
    def closed(spec: PartitionSpec, answer: Slot) -> PartitionSpec:
        if answer.position is None:  # dropped, so Shardy never saw it
            return PartitionSpec(*(Dim(dim.axes) for dim in dims_of(spec)))
        return closed_spec(answer)

    return [
        closed(spec, answer) if spec is not None and is_open(spec) else spec
        for spec, answer in zip(specs, answers, strict=True)
    ]


def _check_for_jax(tensors: Sequence[Tensor], specs: Sequence[PartitionSpec | None]) -> None:
    for spec, tensor in dict(zip(specs, tensors, strict=True)).items():
        if spec is not None:
            with located(f"{tensor.path} needs a spec of whole axes"):
                spec.to_jax()


def _leave_device_order_to_jax(module: ir.Operation) -> None:
    """Under `Exported.call` the order is the runtime mesh's; a second one here adds permutes."""
    meshes = Meshes(module)
    for symbol, mesh in meshes.declared.items():
        if permutation(mesh):
            if any(op.name == "sdy.manual_computation" for op in nested_ops(module)):
                raise TenzrError("An Exported cannot hold a manual computation on a permuted mesh.")
            ids = ir.DenseI64ArrayAttr.get(custom_order(mesh) or [], module.context)
            module.attributes[DEVICES_RECORD] = ids
            redeclare(meshes.ops[symbol], Mesh(mesh.shape, mesh.axis_names))


def _check_no_callbacks(module: ir.Operation) -> None:
    for op in nested_ops(module):
        target = str(attribute_value(op, "call_target_name"))
        if target.startswith(("xla_python_", "xla_ffi_python_", "xla_ffi_partitioned_python_")):
            raise TenzrError(
                f"The module calls back into the Python process that lowered it (@{target}), "
                "so it cannot run apart from that. Save it as .mlir, or remove the callback."
            )


def _check_flat(module: ir.Operation, layout: Layout) -> None:
    entry = entry_function(module)
    for side, tensors in zip(SIDES, (layout.arguments, layout.results), strict=True):
        if len(signature_types(entry, side)) != len(tensors):
            problem = "tokens, tuples or a platform index"
        elif any("?" in tensor.shape for tensor in tensors):
            problem = "dynamic shapes"
        else:
            continue
        raise TenzrError(
            f"The module's signature has {problem}, and plain StableHLO does not say how JAX "
            "should pass those. Load the serialized Exported instead, or save as .mlir or .mlirbc."
        )
