"""Times a sharded program on the devices at hand, with seeded inputs.

Each program runs in a process of its own, which is this module as a script. There it finds all of
the devices' memory free, and if it runs out, only that process ends. A caller that already holds
the accelerators cannot share them, and has the programs run in its own process.
"""

import signal
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jax

from tenzr_mlir.analysis.plan_records import Devices, FailedRun, Measurement
from tenzr_mlir.api.artifact import Artifact
from tenzr_mlir.api.load import load
from tenzr_mlir.api.program import Program
from tenzr_mlir.api.step_timer import failed_run, time_step
from tenzr_mlir.ir.ops import nested_ops
from tenzr_mlir.jax_internals.registries import has_started_backends, process_count
from tenzr_mlir.kernels.targets import is_ffi, is_kernel, is_linear_algebra
from tenzr_mlir.model.export_metadata import serialize
from tenzr_mlir.model.process_bound import process_bound_note
from tenzr_mlir.runtime.devices import devices_needed, provide_devices
from tenzr_mlir.sharding import Mesh
from tenzr_mlir.support.errors import TenzrError, plural
from tenzr_mlir.support.files import scratch_folder
from tenzr_mlir.support.worker_process import WorkerCrash, ask_worker, serve


class Bench:
    """The devices at hand for a model's plans on a mesh. If they will not do, it is refused."""

    def __init__(self, source: Artifact, mesh: Mesh) -> None:
        if process_count() > 1:
            raise TenzrError(
                "Plans are measured in one process, since each of several could find another one "
                "fastest. Measure before jax.distributed.initialize, and save the plan."
            )
        self._count = devices_needed(mesh, None)
        template = source.metadata.template if source.metadata else None
        checks = template.disabled_safety_checks if template else ()
        is_anywhere = not template or jax.export.DisabledSafetyCheck.platform() in checks
        self._platforms = () if is_anywhere else source.platforms
        self._runs_here = _holds_accelerators() or _needs_this_process(source)
        if self._runs_here:
            self.devices = _devices_here(mesh, self._platforms)
            return
        try:
            self.devices = self._ask(None, {})
        except WorkerCrash as crash:
            raise TenzrError(f"JAX cannot start the devices: {crash.cause}") from crash

    def measure(self, program: Program, dims: Mapping[str, int]) -> Measurement | FailedRun:
        if self._runs_here:
            return time_step(program, dims)
        try:
            run: Measurement | FailedRun = self._ask(_without_pytrees(program), dims)
        except WorkerCrash as crash:
            if crash.status == -signal.SIGKILL:  # that is how Linux frees memory
                return FailedRun(True, "The system killed its process.")
            return failed_run(f"Its process crashed ({crash.ending}): {crash.cause}")
        return run

    def _ask(self, export: bytes | None, dims: Mapping[str, int]) -> Any:
        chosen = jax.config.jax_platforms  # the caller may have set it in Python
        with scratch_folder() as folder:
            request = self._count, self._platforms, export, dict(dims)
            answer = ask_worker(__name__, request, folder, {"JAX_PLATFORMS": chosen or ""})
        if isinstance(answer, TenzrError):
            raise answer
        return answer


def _holds_accelerators() -> bool:
    return has_started_backends() and jax.default_backend() != "cpu"


def _needs_this_process(source: Artifact) -> bool:
    """Whether the model calls what only this process may have: FFI handlers, or Python."""
    module = source.parse()
    ops = nested_ops(module.operation)
    has_handlers = any(is_ffi(op) and not is_linear_algebra(op) for op in filter(is_kernel, ops))
    return has_handlers or process_bound_note(ops) is not None


def _without_pytrees(program: Program) -> bytes:
    """Serializes the program with flat arguments and results, which need no registered types."""
    exported: Any = program.to_exported()
    arguments, results = (0,) * len(exported.in_avals), (0,) * len(exported.out_avals)
    in_tree, out_tree = jax.tree.structure((arguments, {})), jax.tree.structure(results)
    return serialize(replace(exported, in_tree=in_tree, out_tree=out_tree), vjp_order=0)


def _devices_here(mesh: Mesh, platforms: tuple[str, ...]) -> Devices:
    platform = jax.export.default_export_platform()
    if platforms and platform not in platforms:
        raise TenzrError(f"The export is for {', '.join(platforms)}, and JAX runs on {platform}.")
    mesh.to_jax()  # it says how to get more devices
    return _default_devices(mesh.size)


def _default_devices(count: int) -> Devices:
    kind = "virtual CPU" if jax.default_backend() == "cpu" else jax.devices()[0].device_kind
    return Devices(plural(count, f"{kind} device"), jax.export.default_export_platform())


def _answer(request: tuple[int, tuple[str, ...], bytes | None, dict[str, int]], _: Path) -> object:
    """Measures the export, or without one only looks for the devices."""
    count, platforms, export, dims = request
    with suppress(OSError):  # if memory runs out, Linux should end this process and no other
        Path("/proc/self/oom_score_adj").write_text("1000")
    anywhere = [] if platforms else [jax.export.DisabledSafetyCheck.platform()]
    wanted = SimpleNamespace(platforms=platforms, disabled_safety_checks=anywhere)
    try:
        if platform := provide_devices(count, wanted).stand_in_for:
            raise TenzrError(
                f"There are not {count} {platform} devices here. Plan for as many as there are, "
                "or set JAX_PLATFORMS=cpu to measure on virtual CPU devices."
            )
        return _default_devices(count) if export is None else time_step(load(export), dims)
    except TenzrError as refusal:
        return refusal


if __name__ == "__main__":
    serve(_answer)
