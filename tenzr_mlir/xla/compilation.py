"""One run of the worker: the module that it is given, and what it leaves behind."""

import os
import re
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from tenzr_mlir.cost.margin import Margin, baked_bytes
from tenzr_mlir.cost.memory import total_memory
from tenzr_mlir.factors.axes import Sharding, from_spec
from tenzr_mlir.graph.like_xla.before_shardy import constrain_signature
from tenzr_mlir.graph.prepare import PreparedModule
from tenzr_mlir.ir.bindings import ir
from tenzr_mlir.ir.calls import entry_function
from tenzr_mlir.ir.ops import claim_symbol, nested_ops, symbol_names
from tenzr_mlir.ir.serialization import copy_module, to_bytecode
from tenzr_mlir.ir.signatures import set_signature_attributes, signature_attributes, signature_types
from tenzr_mlir.ir.xla_limits import check_axis_names
from tenzr_mlir.model.constants import refuse_resources
from tenzr_mlir.model.portable import drop_foreign_attributes
from tenzr_mlir.model.process_bound import require_self_contained
from tenzr_mlir.model.tensors import Signature
from tenzr_mlir.sharding import Mesh, tiling
from tenzr_mlir.sharding.hlo_sharding import parse_hlo_shardings
from tenzr_mlir.sharding.spec import is_open
from tenzr_mlir.support.errors import TenzrError
from tenzr_mlir.support.files import scratch_folder
from tenzr_mlir.support.worker_process import WorkerCrash, ask_worker
from tenzr_mlir.xla import worker
from tenzr_mlir.xla.backend import CompiledModule, CompileError

_MAX_MESSAGE = 600  # characters, since XLA's errors can quote a whole module


def module_to_compile(prepared: PreparedModule) -> ir.Module:
    """Returns a copy of the module as JAX would give it to XLA, or refuses one that XLA would."""
    check_axis_names(prepared.mesh.axis_names)
    ops = nested_ops(prepared.module.operation)
    require_self_contained(ops, only_compiling=True)
    refuse_resources(ops)
    module = copy_module(prepared.module.operation)
    _wrap_in_call(module.operation, prepared.signature)
    drop_foreign_attributes(module.operation)  # XLA reads none, and refuses a module for one
    return module


def _wrap_in_call(module: ir.Operation, signature: Signature) -> None:
    """Adds a @main that calls the old one, as `jax.jit(exported.call)` does when it is run."""
    inner, name = entry_function(module), claim_symbol(symbol_names(module), "exported")
    with module.context, ir.Location.unknown():
        attributes = {key: inner.attributes[key] for key in inner.attributes}
        outer = ir.Operation.create(
            "func.func", attributes=attributes, regions=1, ip=ir.InsertionPoint(inner)
        )
        inner.attributes["sym_name"] = ir.StringAttr.get(name)
        inner.attributes["sym_visibility"] = ir.StringAttr.get("private")
        body = ir.Block.create_at_start(outer.regions[0], signature_types(inner, "arg_attrs"))
        with ir.InsertionPoint(body):
            callee: dict[str, ir.Attribute] = {"callee": ir.FlatSymbolRefAttr.get(name)}
            types = signature_types(inner, "res_attrs")
            call = ir.Operation.create("func.call", types, list(body.arguments), callee)
            ir.Operation.create("func.return", operands=list(call.results))
        _donate(outer, signature)
    constrain_signature(module)


def _donate(entry: ir.Operation, signature: Signature) -> None:
    """Aliases the pairs whose shards are sure to be alike, and lets XLA place the other donations.

    An alias between shards of different sizes would fail to compile.
    """
    attributes = signature_attributes(entry, "arg_attrs")
    results = {slot.position: slot.sharding for slot in signature.results}
    for slot in signature.arguments:
        if slot.position is None or not slot.is_donated:
            continue
        argument = attributes[slot.position]
        argument.pop("jax.buffer_donor", None)
        argument.pop("tf.aliasing_output", None)
        is_closed = slot.sharding is not None and not is_open(slot.sharding.spec)
        if is_closed and slot.donated_to is not None and slot.sharding == results[slot.donated_to]:
            i32 = ir.IntegerType.get_signless(32)
            argument["tf.aliasing_output"] = ir.IntegerAttr.get(i32, slot.donated_to)
        else:
            argument["jax.buffer_donor"] = ir.BoolAttr.get(True)
    set_signature_attributes(entry, "arg_attrs", attributes)


def compile_in_worker(
    module: ir.Module, mesh: Mesh, request: worker.Request, flags: Sequence[str] = ()
) -> tuple[CompiledModule, dict[str, str]]:
    """Compiles with these flags and then the user's XLA_FLAGS, or raises a CompileError.

    Returns the figures that XLA states itself, and the HLO after each of the request's dumped
    passes. The back end counts the flops and the collectives in those, and fills them in.
    """
    with scratch_folder() as folder:
        answer = _run_worker(to_bytecode(module.operation), request, folder, flags)
        after_pass = {
            name: _read_dump(folder, f"*.after_{name}.*.txt", f"the module after {name}")
            for name in request.dumped_passes
        }
    read_sharding = cache(partial(_read_sharding, mesh))
    compiled = CompiledModule(
        compiler="gpu" if request.gpu_topology else "cpu",
        memory=total_memory(*answer["memory"]),
        host=total_memory(*answer["host_memory"]) if request.gpu_topology else None,
        flops=0,
        collectives=(),
        margin=Margin(constants=baked_bytes(nested_ops(module.operation))),
        argument_shardings=list(map(read_sharding, answer["argument_shardings"])),
        result_shardings=list(map(read_sharding, answer["result_shardings"])),
        hlo=answer["hlo"],
    )
    return compiled, after_pass


def _run_worker(
    code: bytes, request: worker.Request, folder: Path, flags: Sequence[str]
) -> dict[str, Any]:
    # The caller's own flags for dumps would change the text that is read here.
    given = re.sub(r"--xla_dump\S*", "", os.environ.get("XLA_FLAGS", ""))
    settings = {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": " ".join([*flags, given]).strip()}
    try:
        answer: dict[str, Any] = ask_worker(worker.__name__, (code, request), folder, settings)
    except WorkerCrash as crash:
        problem, cause = f"crashed ({crash.ending}) while compiling", crash.cause
    else:
        if "error" not in answer:
            return answer
        problem, cause = "cannot compile the program", answer["error"]
    devices = "GPUs" if request.gpu_topology else "CPU devices"
    raise CompileError(
        f"XLA {problem} for {devices}: {cause.strip()[:_MAX_MESSAGE]}\n"
        "  The estimate needs no compile."
    )


def _read_dump(folder: Path, pattern: str, what: str) -> str:
    if not (files := sorted(folder.glob(pattern))):
        raise TenzrError(
            f"XLA did not dump {what} ({pattern}), so its figures cannot be read. The folder for "
            "temporary files may be full, or this jaxlib may dump other files."
        )
    return files[-1].read_text(encoding="utf-8", errors="replace")


def _read_sharding(mesh: Mesh, proto: bytes) -> Sharding | None:
    """Reads an OpSharding. A replicated one does not know its rank, and gives ()."""
    sharding = parse_hlo_shardings(proto)[0]
    if sharding.kind != "tiled":
        return ()
    spec = tiling.spec_of(sharding, mesh)
    return None if spec is None else from_spec(mesh, spec)
