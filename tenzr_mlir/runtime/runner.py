"""Places inputs on a mesh, and calls an Exported there."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import jax
from jax.sharding import get_abstract_mesh

from tenzr_mlir.model.export_metadata import named_shardings
from tenzr_mlir.runtime.axis_types import FlatFunction, export_mesh, flat_call, is_open, spec_on
from tenzr_mlir.sharding import Mesh
from tenzr_mlir.sharding.mesh import describe_mesh, same_axes
from tenzr_mlir.support.errors import TenzrError

_WIDE_DTYPES = ("int64", "uint64", "float64", "complex128")  # JAX narrows these unless x64 is on


class Runner:
    """Runs an Exported on one mesh. Like a jitted function, it compiles on the first call.

    Args:
        exported: What to run.
        mesh: The devices, or None for a program of one device. With `call` it may be
            abstract, for calls under a trace.
        donated: The numbers of the flattened arguments whose buffers the program may reuse.
        pin_results: Whether to pass the export's result shardings to `jax.jit`. Without them, each
            result keeps the sharding that the module itself gives it.
        call: Replaces `flat_call(exported)` by a function whose arguments and results are typed on
            `mesh`. Without it, they have the export's axes and axis types.
        options: The `compiler_options` of `jax.jit`.
    """

    def __init__(
        self,
        exported: Any,
        mesh: Any,
        donated: Sequence[int] = (),
        pin_results: bool = True,
        call: FlatFunction | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self._exported = exported
        inputs, outputs = named_shardings(exported)
        if call is None:
            call, own = flat_call(exported), export_mesh(exported)
            self._mesh = mesh if mesh is None or own is None else _reshaped(mesh, own)
            inputs, outputs = ([self._concrete(s) for s in side] for side in (inputs, outputs))
        else:
            # An abstract mesh places nothing: the enclosing jit has the devices.
            self._mesh = mesh if isinstance(mesh, jax.sharding.Mesh) else None
            inputs, outputs = ([self._retyped(s) for s in side] for side in (inputs, outputs))
        self._shardings = inputs
        avals = (*exported.in_avals, *exported.out_avals)
        self._needs_x64 = any(str(aval.dtype) in _WIDE_DTYPES for aval in avals)

        # If every argument is open, an unused scalar on the mesh tells JAX which devices to use.
        self._replicated = self._mesh and jax.NamedSharding(self._mesh, jax.P())
        self._anchor = False if self._mesh and not any(self._shardings) else None

        def program(_anchor: Any, *leaves: Any) -> list[Any]:
            return call(*leaves)

        anchored = None if self._anchor is None else self._replicated
        # Under `jax.grad`, out_shardings would refuse a cotangent that is sharded otherwise.
        # `Exported.call` constrains the arguments and results anyway.
        jit = partial(
            jax.jit, keep_unused=True, compiler_options=dict(options) if options else None
        )
        self._traced = jit(program, in_shardings=(anchored, *(None for _ in inputs)))
        self._jitted = jit(
            program,
            in_shardings=(anchored, *self._shardings),
            out_shardings=[each if pin_results else None for each in outputs],
            donate_argnums=[number + 1 for number in donated],
        )
        self._is_explicit = self._mesh is not None and bool(self._mesh.explicit_axes)
        has_effects = exported.ordered_effects or exported.unordered_effects
        switches_x64 = self._needs_x64 and not jax.config.jax_enable_x64
        self._keeps_executable = not (has_effects or switches_x64)
        self._executable: Any = None
        self._compiled_for: list[Any] | None = None  # the shardings of that executable's inputs

    @property
    def mesh(self) -> jax.sharding.Mesh | None:
        """The devices that it runs on, or None if it has one device or runs under a trace."""
        return self._mesh

    def run_flat(self, leaves: Sequence[Any]) -> list[Any]:
        """Takes the flattened arguments, and returns the flattened results without waiting."""
        if self._executable is not None:
            # The executable places inputs far more quickly than `device_put`. If it refuses them,
            # the jitted function below either takes them or says what is wrong.
            try:
                return list(self._executable(self._anchor, *leaves))
            except (ValueError, TypeError):
                pass
            except jax.errors.JaxRuntimeError as error:
                raise _cannot_run(error) from error
        if any(isinstance(leaf, jax.Ref) for leaf in leaves):
            raise TenzrError(
                "A program takes a Ref's value, `ref[...]`, and returns its final value too."
            )
        is_tracing = _is_under_trace() or any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
        with self.settings(is_tracing):
            placed = list(map(self._placed, leaves, self._shardings))
            if is_tracing:
                return self._call_under_trace(placed)
            # An open argument may come unplaced at first, and from then on as a step left it.
            shardings = [getattr(each, "sharding", None) for each in placed]
            if self._keeps_executable and shardings != self._compiled_for:
                self._executable = self._jitted.lower(self._anchor, *placed).compile()
                self._compiled_for = shardings
            return list(self._jitted(self._anchor, *placed))

    def compile(self, shapes: Sequence[Sequence[int]]) -> tuple[Any, list[Any]]:
        """Returns a compiled function of the flat inputs, and the sharding it wants for each."""
        with self.settings():
            inputs = (
                jax.ShapeDtypeStruct(tuple(shape), aval.dtype, sharding=sharding)
                for shape, aval, sharding in zip(
                    shapes, self._exported.in_avals, self._shardings, strict=True
                )
            )
            compiled: Any = self._jitted.lower(self._anchor, *inputs).compile()
        return partial(compiled, self._anchor), list(compiled.input_shardings[0][1:])

    @contextmanager
    def settings(self, is_tracing: bool = False) -> Iterator[None]:
        """Configures JAX for a call, and turns its errors into refusals."""
        try:
            with ExitStack() as settings:
                if self._needs_x64:
                    settings.enter_context(jax.enable_x64(True))
                if not is_tracing and self._needs_mesh():
                    settings.enter_context(jax.set_mesh(self._mesh))
                yield
        except TenzrError:
            raise
        except (ValueError, TypeError) as error:
            if "forward-mode" in str(error):
                raise TenzrError(
                    "JAX differentiates an exported function only in reverse mode. Put jax.jvp or "
                    "jax.jacfwd inside the function."
                ) from error
            raise TenzrError(f"The inputs do not fit the program: {error}") from error
        except jax.errors.JaxRuntimeError as error:
            raise _cannot_run(error) from error

    def _call_under_trace(self, leaves: Sequence[Any]) -> list[Any]:
        try:
            return list(self._traced(self._anchor, *leaves))
        except NotImplementedError as error:
            if "call_exported" not in str(error):
                raise
            raise TenzrError(
                "JAX cannot map an exported function with jax.vmap. Put the vmap inside the "
                "function, where the plan can split its axis."
            ) from error

    def _concrete(self, sharding: Any) -> Any:
        """Returns one of the export's shardings on the devices, with the export's own axes."""
        if is_open(sharding) or not self._mesh:
            return None
        return sharding.update(mesh=_reshaped(self._mesh, sharding.mesh))

    def _retyped(self, sharding: Any) -> Any:
        """Returns one of the export's shardings on the caller's mesh, with the caller's axes."""
        if self._mesh is None or (spec := spec_on(self._mesh, sharding)) is None:
            return None
        return sharding.update(mesh=self._mesh, spec=spec)

    def _needs_mesh(self) -> bool:
        """Whether a call must set the mesh, which is slow enough to skip where it can be."""
        return self._mesh is not None and (self._is_explicit or not get_abstract_mesh().empty)

    def _placed(self, leaf: Any, sharding: Any) -> Any:
        if sharding is None and self._mesh and _is_elsewhere(leaf, self._mesh):
            sharding = self._replicated
        return leaf if sharding is None else jax.device_put(leaf, sharding)


def runtime_mesh(own: Mesh | None, devices: int, given: Any = None) -> jax.sharding.Mesh | None:
    """Returns the JAX mesh to run on, with Auto axes, or None for an unsharded program.

    Args:
        own: The program's mesh, if it has one.
        devices: How many devices the program is for.
        given: The caller's mesh, which must have the program's axes. By default it is the one set
            by `jax.set_mesh` if that has them, or else the program's own devices.
    """
    if own is None and devices == 1 and given is None:
        return None
    if given is None:
        own = own or Mesh([devices], ["devices"])
        given = concrete_ambient_mesh()
        if given is None or not same_axes(Mesh(given), own):
            return own.to_jax()
    mesh = given.to_jax() if isinstance(given, Mesh) else given
    if not isinstance(mesh, jax.sharding.Mesh):
        raise TenzrError(f"mesh must be a jax.sharding.Mesh with devices, not {given!r}.")
    require_same_axes(own, devices, mesh)
    return jax.sharding.Mesh(
        mesh.devices, mesh.axis_names, (jax.sharding.AxisType.Auto,) * mesh.devices.ndim
    )


def require_same_axes(own: Mesh | None, devices: int, mesh: Any) -> None:
    """Refuses a JAX mesh that has other axes than the program's, or more or fewer devices."""
    if mesh.size != devices or (own is not None and not same_axes(Mesh(mesh), own)):
        wanted = describe_mesh(own) if own else "one device"
        raise TenzrError(f"The program is for {wanted}, not for {describe_mesh(Mesh(mesh))}.")


def concrete_ambient_mesh() -> jax.sharding.Mesh | None:
    """Returns the mesh set by `jax.set_mesh`, or None if there is none or JAX is tracing."""
    return None if _is_under_trace() or (mesh := jax.sharding.get_mesh()).empty else mesh


@contextmanager
def reading_results() -> Iterator[None]:
    """Turns an error of XLA's that surfaces inside the block into a refusal."""
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        raise _cannot_run(error) from error


def wait_for(results: Sequence[Any]) -> list[Any]:
    """Waits until the results are computed, and returns them.

    A call returns before XLA has run it, so an error such as a lack of memory surfaces only here.
    Without the wait, handing a failed result to NumPy can abort the process.
    """
    with reading_results():
        return [each.block_until_ready() for each in results]


def _is_under_trace() -> bool:
    """Whether JAX is tracing, in which case it neither tells nor sets a concrete mesh."""
    try:
        jax.sharding.get_mesh()
    except ValueError:
        return True
    return False


def _cannot_run(error: Exception) -> TenzrError:
    return TenzrError(f"XLA cannot compile or run the program: {' '.join(str(error).split())}")


def _reshaped(devices: jax.sharding.Mesh, axes: Any) -> jax.sharding.Mesh:
    """Returns the devices under the axes of one of an export's meshes, which can be several."""
    if axes.size != devices.size or axes.empty:
        return devices
    grid = devices.devices.reshape(axes.axis_sizes)
    return jax.sharding.Mesh(grid, axes.axis_names, axis_types=axes.axis_types)


def _is_elsewhere(leaf: Any, mesh: jax.sharding.Mesh) -> bool:
    """Whether an open input is bound to other devices, so that XLA cannot place it."""
    if isinstance(leaf, jax.core.Tracer) or not isinstance(leaf, jax.Array):
        return False
    return leaf.committed and getattr(leaf.sharding, "mesh", None) != mesh
