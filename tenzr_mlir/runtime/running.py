"""Placing inputs on a mesh and calling an Exported there."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import jax

from tenzr_mlir.errors import TenzrError
from tenzr_mlir.model.container import named_shardings
from tenzr_mlir.sharding import Mesh


class Runner:
    """Compiles on the first call, as a jitted function does."""

    def __init__(self, exported: Any, mesh: Mesh | None) -> None:
        self._exported = exported
        inputs, outputs = named_shardings(exported)
        self._mesh = _runtime_mesh(exported, mesh, [*inputs, *outputs])
        self._shardings = [self._concrete(each) for each in inputs]
        avals = (*exported.in_avals, *exported.out_avals)
        self._needs_x64 = any(str(aval.dtype) in _WIDE_DTYPES for aval in avals)

        def call(_: Any, leaves: list[Any]) -> list[Any]:
            args, kwargs = exported.in_tree.unflatten(leaves)
            return jax.tree.leaves(exported.call(*args, **kwargs))

        # An unused scalar on the mesh tells JAX the devices, even if all else is open.
        self._replicated = self._mesh and jax.NamedSharding(self._mesh, jax.P())
        self._jitted = jax.jit(
            call,
            in_shardings=(self._replicated, None),
            out_shardings=[self._concrete(each) for each in outputs],
            keep_unused=True,
        )

    def __call__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        leaves, tree = jax.tree.flatten((tuple(args), kwargs))
        try:
            if tree != self._exported.in_tree:
                self._exported.call(*args, **kwargs)  # raises, and lists the differences
            with ExitStack() as settings:
                if self._needs_x64:
                    settings.enter_context(jax.enable_x64(True))
                if self._mesh and not any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
                    settings.enter_context(jax.set_mesh(self._mesh))
                results = self._jitted(False, list(map(self._placed, leaves, self._shardings)))
        except (ValueError, TypeError) as error:
            raise TenzrError(f"The inputs do not fit the program: {error}") from error
        except jax.errors.JaxRuntimeError as error:
            raise TenzrError(f"XLA cannot compile or run the program: {error}") from error
        return self._exported.out_tree.unflatten(results)

    def _concrete(self, sharding: Any) -> Any:
        if sharding is None or not self._mesh:
            return None
        return sharding.update(mesh=_reshaped(self._mesh, sharding.mesh))

    def _placed(self, leaf: Any, sharding: Any) -> Any:
        if sharding is None and self._mesh and _is_elsewhere(leaf, self._mesh):
            sharding = self._replicated
        return leaf if sharding is None else jax.device_put(leaf, sharding)


_WIDE_DTYPES = ("int64", "uint64", "float64", "complex128")


def _runtime_mesh(exported: Any, mesh: Mesh | None, shardings: list[Any]) -> Any:
    """The devices of `mesh`, under the export's own axis types. None for one device."""
    if mesh is None and exported.nr_devices == 1:
        return None
    runtime = (mesh or Mesh([exported.nr_devices], ["devices"])).to_jax()
    own = next((each.mesh for each in shardings if each is not None), None)
    return runtime if own is None else _reshaped(runtime, own)


def _reshaped(devices: jax.sharding.Mesh, axes: Any) -> jax.sharding.Mesh:
    """An export can use several meshes of one size."""
    if axes.size != devices.size or axes.empty:
        return devices
    grid = devices.devices.reshape(axes.axis_sizes)
    return jax.sharding.Mesh(grid, axes.axis_names, axis_types=axes.axis_types)


def _is_elsewhere(leaf: Any, mesh: jax.sharding.Mesh) -> bool:
    """Whether an open input is bound to other devices, so that XLA cannot place it."""
    if isinstance(leaf, jax.core.Tracer):
        return False
    return (
        isinstance(leaf, jax.Array)
        and leaf.committed
        and getattr(leaf.sharding, "mesh", None) != mesh
    )
