"""The process in which XLA compiles for devices that are not there.

Usage: python -m tenzr_mlir.xla.worker FOLDER

It leaves XLA's dumps in the folder, beside its answer. A process of its own lets it choose any
number of devices and any flags, and keeps a crash in XLA away from the caller.
"""

from pathlib import Path
from typing import Any, NamedTuple

from tenzr_mlir.jax_internals.extensions import any_ffi_handler, compile_for_topology
from tenzr_mlir.support.worker_process import serve

PARTITIONED = "spmd-partitioning"
"""After this pass, collectives still have the model's dtypes."""
SIMPLIFIED = "while-loop-trip-count-annotator"
"""After this pass, XLA has simplified the program but not yet combined its collectives, so each
still has a source line of its own."""


class Request(NamedTuple):
    devices: int
    dumped_passes: tuple[str, ...]
    options: dict[str, Any]
    """The plan's compiler options."""
    gpu_topology: dict[str, str] | None = None
    """The arguments of JAX's `get_topology_desc`. Without them, the devices are CPUs."""
    stand_ins: tuple[str, ...] = ()
    """The targets that the CPU's compiler must accept, though it has no such kernels."""


def _answer(asked: tuple[bytes, Request], folder: Path) -> dict[str, Any]:
    try:
        return _compile(*asked, folder)
    except Exception as error:
        return {"error": str(error)}


def _compile(code: bytes, request: Request, folder: Path) -> dict[str, Any]:
    import jax

    jax.config.update("jax_platforms", "cpu")
    compile = _compile_for_gpus if request.gpu_topology else _compile_for_cpus
    executable = compile(code, request, _options(folder, request))
    stats = executable.get_compiled_memory_stats()
    parts = ("argument", "output", "alias", "temp")
    return {
        "memory": [getattr(stats, f"{part}_size_in_bytes") for part in parts],
        "host_memory": [getattr(stats, f"host_{part}_size_in_bytes") for part in parts],
        "argument_shardings": _serialized(executable.get_parameter_shardings()),
        "result_shardings": _serialized(executable.get_output_shardings()),
        "hlo": executable.hlo_modules()[0].to_string(),
    }


def _options(folder: Path, request: Request) -> Any:
    import numpy as np
    from jax.extend.backend import get_compile_options

    assignment = np.arange(request.devices).reshape(1, -1)
    options = get_compile_options(1, request.devices, assignment, request.options)
    build = options.executable_build_options
    build.use_spmd_partitioning = build.use_shardy_partitioner = True
    build.allow_spmd_sharding_propagation_to_parameters = [True]
    build.allow_spmd_sharding_propagation_to_output = [True]
    debug = build.debug_options
    debug.xla_dump_to, debug.xla_dump_hlo_as_text = str(folder), True
    debug.xla_dump_hlo_pass_re = "|".join(request.dumped_passes)
    debug.xla_backend_optimization_level = 0  # the machine code is never run
    return options


def _compile_for_cpus(code: bytes, request: Request, options: Any) -> Any:
    import jax
    from jax.extend.backend import get_backend

    jax.config.update("jax_num_cpu_devices", request.devices)
    # This pass would widen f16 dots to f32.
    options.executable_build_options.debug_options.xla_disable_hlo_passes = "change-op-data-type"
    backend = get_backend()
    for target in request.stand_ins:  # any handler will do, since none is called
        jax.ffi.register_ffi_target(target, any_ffi_handler())
    return backend.compile_and_load(code, backend.devices(), options)


def _compile_for_gpus(code: bytes, request: Request, options: Any) -> Any:
    from jax.experimental.topologies import get_topology_desc
    from jax.interpreters.mlir import ir, make_ir_context

    devices: list[Any] = get_topology_desc(platform="cuda", **request.gpu_topology or {}).devices
    module = ir.Module.parse(code, make_ir_context())
    return compile_for_topology(module, devices[: request.devices], options)


def _serialized(op_shardings: list[Any] | None) -> list[bytes]:
    """A program for one device has no shardings."""
    return [sharding.SerializeToString() for sharding in op_shardings or ()]


if __name__ == "__main__":
    serve(_answer)
