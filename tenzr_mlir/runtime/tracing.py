"""Exporting a function that is about to run in this process.

A plan is written for the function as one device would run it. So the caller's mesh, and the
shardings of the inputs, are hidden while it is traced. Otherwise JAX would demand sharding
annotations on Explicit axes, and would leave cuDNN's attention to a partitioner in Python.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import jax
from jax.export import DisabledSafetyCheck, Exported
from jax.sharding import get_abstract_mesh, use_abstract_mesh

from tenzr_mlir.ir.ops import CUSTOM_CALLS, attribute_value, nested_ops
from tenzr_mlir.runtime.runner import concrete_ambient_mesh
from tenzr_mlir.support.errors import TenzrError

Call = tuple[tuple[Any, ...], dict[str, Any]]
"""The positional and the keyword arguments."""


def export_to_run(
    jitted: Any, retyped: Callable[[Callable[[Any], Any]], Call], targets: Iterable[str], mesh: Any
) -> Exported:
    """Exports a jitted function for JAX's default platform, or for a mesh of CPUs.

    Args:
        jitted: The function.
        retyped: Given a function of one leaf, returns the call with it applied to each dynamic one.
        targets: The kernels to accept beside those that the function calls, as in its gradient.
        mesh: The JAX mesh that the caller gave, if any.
    """
    # A machine with one GPU can still try a plan on virtual CPU devices.
    devices = mesh if isinstance(mesh, jax.sharding.Mesh) else concrete_ambient_mesh()
    is_on_cpus = devices is not None and devices.devices.flat[0].platform == "cpu"
    export = partial(_export, jitted, targets, ["cpu"] if is_on_cpus else None)
    try:
        return _exported_in(_without_mesh, lambda: export(retyped(_unsharded)))
    except (ValueError, RuntimeError) as error:
        # A function that names mesh axes, as a shard_map does, can be traced only under a mesh.
        mesh = mesh.abstract_mesh if isinstance(mesh, jax.sharding.Mesh) else get_abstract_mesh()
        if mesh.empty or "mesh" not in str(error).lower():
            raise
    with_mesh = partial(use_abstract_mesh, mesh)
    return _exported_in(with_mesh, lambda: export(retyped(_as_typed)))


def _exported_in(
    context: Callable[[], AbstractContextManager[Any]], export: Callable[[], Exported]
) -> Exported:
    """Exports in a context. The VJP, which JAX exports only when it is needed, gets the same."""
    with context():
        exported = export()
    return replace(exported, _get_vjp=lambda _: _exported_in(context, exported.vjp))


def _export(
    jitted: Any, targets: Iterable[str], platforms: list[str] | None, call: Call
) -> Exported:
    args, kwargs = call
    _refuse_captured_tracers(jitted, call)

    def accepting(targets: Iterable[str]) -> Exported:
        checks = [DisabledSafetyCheck.custom_call(each) for each in targets]
        return jax.export.export(jitted, platforms=platforms, disabled_checks=checks)(
            *args, **kwargs
        )

    try:
        return accepting(targets)
    except NotImplementedError as error:
        if "host_callbacks" not in str(error):
            raise
        raise TenzrError(
            "The function calls back into Python, as jax.debug.print and pure_callback do, and JAX "
            "cannot export that. Return the value from the function instead."
        ) from error
    except ValueError as error:
        if "no compatibility guarantees" not in str(error):
            raise
    # JAX guards a file against a later version's kernels, but this export never leaves the process.
    lowered = jitted.trace(*args, **kwargs).lower(lowering_platforms=platforms and (*platforms,))
    ops = nested_ops(lowered.compiler_ir().operation)
    calls = (op for op in ops if op.name in CUSTOM_CALLS)
    return accepting({*targets, *(str(attribute_value(op, "call_target_name")) for op in calls)})


def _refuse_captured_tracers(jitted: Any, call: Call) -> None:
    # The trace is cached, so the export does not run the function again.
    args, kwargs = call
    traced = jitted.trace(*args, **kwargs)
    captured = (each for each in traced.jaxpr.consts if isinstance(each, jax.core.Tracer))
    if len(traced.jaxpr.in_avals) > traced.in_tree.num_leaves or any(True for _ in captured):
        raise TenzrError(
            "The function closes over a value that jax.grad or jax.jit is tracing, or over a Ref. "
            "Pass that as an argument, so that the plan can name it."
        )


@contextmanager
def _without_mesh() -> Iterator[None]:
    # JAX sets no mesh while `jax.jit` or `jax.grad` traces, so their trace is set aside too.
    with jax.core.eval_context(), jax.set_mesh(None):
        yield


def _unsharded(leaf: Any) -> jax.ShapeDtypeStruct:
    aval = jax.typeof(leaf)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


def _as_typed(leaf: Any) -> jax.ShapeDtypeStruct:
    """Keeps the sharding along Explicit axes, which is a part of the leaf's type."""
    aval = jax.typeof(leaf)
    sharding = aval.sharding if aval.sharding.mesh.explicit_axes else None
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type, sharding=sharding)
