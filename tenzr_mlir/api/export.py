"""Exporting a function for hardware that this machine does not have."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import jax

from tenzr_mlir.api.load import load
from tenzr_mlir.api.program import Program
from tenzr_mlir.cost.hardware import Hardware, as_hardware, platform_of, preset_of
from tenzr_mlir.jax_internals.absent_devices import tracing_for
from tenzr_mlir.kernels.lookup import KNOWN_TARGETS
from tenzr_mlir.runtime import nnx_state
from tenzr_mlir.runtime.arguments import Call, signature_finder
from tenzr_mlir.runtime.tracing import Context, exported_in
from tenzr_mlir.support.errors import TenzrError
from tenzr_mlir.xla.accelerators import accelerator_of


def export(
    function: Callable[..., Any],
    *shapes: Any,
    hardware: Hardware | str | None = None,
    kernels: Sequence[str] = (),
    **jit_options: Any,
) -> Program:
    """Exports a function, jitted or not, for a hardware preset, with no such device here.

    Unlike `jax.export.export`, this traces what that machine would: `jax.default_backend()` and the
    devices answer for it. Without a preset, the export is for JAX's default platform. `shapes` are
    arrays or `jax.ShapeDtypeStruct`s, and `jit_options` go to `jax.jit`.

    It accepts the calls of cuDNN attention, scaled matmuls, Pallas and `ragged_all_to_all`, and
    your own FFI calls whose targets are in `kernels`. JAX does not promise that another version can
    run those.
    """
    hardware = as_hardware(hardware)
    if not callable(function):
        raise TenzrError(f"Expected a function, not {type(function).__name__}.")
    is_jitted = hasattr(function, "trace") and not jit_options
    jitted: Any = function if is_jitted else jax.jit(function, **jit_options)
    functional = None if is_jitted else _with_nnx_state(function, shapes, jit_options)
    targets = (*KNOWN_TARGETS, *([kernels] if isinstance(kernels, str) else kernels))
    checks = [jax.export.DisabledSafetyCheck.custom_call(target) for target in targets]
    platforms = None
    context: Context = nullcontext
    if preset_of(hardware):
        platforms, context = [platform_of(hardware)], partial(tracing_for, accelerator_of(hardware))
    exporter = jax.export.export(functional or jitted, platforms=platforms, disabled_checks=checks)
    try:
        exported = exported_in(context, lambda: exporter(*shapes))
    except ValueError as error:
        if "no compatibility guarantees" not in str(error):
            raise
        raise TenzrError(
            f'Name each FFI target of your own, as in kernels=["rms_norm"]. JAX says: {error}'
        ) from error
    return load(nnx_state.split_changes(exported)[0] if functional else exported)


def _with_nnx_state(function: Any, shapes: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Jits a function of NNX objects as `tz.jit` does, so that its updates are results."""
    if nnx_state.imported_nnx() is None:  # there are none to look for, which takes a trace
        return None
    static = signature_finder(function, options).trace(*shapes).out_info.static
    with nnx_state.tracked(Call(shapes, {}, static)) as objects:
        if objects is None or not objects.nodes:
            return None
        return nnx_state.jit_functional(function, options, static, objects)
