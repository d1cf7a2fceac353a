"""`jax.jit` with a plan: exporting, sharding and running in one call.

A call finds its `Program` by its signature, and on a miss exports the function and shards that.
The arguments are flattened once, and the program's executable takes those leaves, so that a
repeated call does little more in Python than JAX's own does in C++.
"""

import inspect
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from functools import partial, update_wrapper, wraps
from operator import attrgetter
from types import MethodType
from typing import Any

import jax

from tenzr_mlir.api.program import Program, artifact_of, dispatcher_of
from tenzr_mlir.api.shard import shard
from tenzr_mlir.kernels import cudnn, pallas
from tenzr_mlir.plan.plan import Plan, as_plan
from tenzr_mlir.runtime.tracing import Call, export_to_run
from tenzr_mlir.support.errors import TenzrError

# An export does not record these, so they would be dropped without a word.
_UNSUPPORTED_OPTIONS = ("backend", "device")
_OUTER_OPTIONS = (
    "compiler_options",
    "donate_argnames",
    "donate_argnums",
    "static_argnames",
    "static_argnums",
)
_flatten = jax.tree_util.default_registry.flatten
_type_key = attrgetter("shape", "dtype", "weak_type")
# The settings that change what a function traces to, and that programs switch while they run.
_settings_key = attrgetter(
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_enable_x64",
    "jax_threefry_partitionable",
)


def jit(
    function: Callable[..., Any], plan: Plan, mesh: Any = None, **jit_options: Any
) -> "ShardedFunction":
    """Compiles a function as `jax.jit` does, and shards it as a plan says.

    Args:
        function: The function, written as for one device.
        plan: The mesh, and the rules for its arguments, results and values.
        mesh: The JAX mesh to run on, with the plan's axes, of either type. By default it is found
            for each call, as a `Program` finds it.
        **jit_options: Options for `jax.jit`, such as `donate_argnums` and `static_argnames`.

    Returns:
        A function that traces and shards once for each signature.

    Raises:
        TenzrError: An option cannot be kept. A plan that does not fit is refused by the first call.
    """
    if not callable(function):
        raise TenzrError(f"Expected a function, not {type(function).__name__}.")
    for name in _UNSUPPORTED_OPTIONS:
        if jit_options.get(name) is not None:
            raise TenzrError(f"tz.jit does not take {name}. The mesh says where it runs.")
    return ShardedFunction(function, as_plan(plan), mesh, jit_options)


class ShardedFunction:
    """What `jit` returns. It is called as the function itself is."""

    def __init__(
        self, function: Callable[..., Any], plan: Plan, mesh: Any, jit_options: dict[str, Any]
    ) -> None:
        update_wrapper(self, function, updated=())
        self._options = jit_options
        of_the_trace: dict[str, Any] = {**jit_options, "compiler_options": None}
        self._jitted = jax.jit(function, **of_the_trace)
        self._plan, self._mesh = plan, mesh
        self._static = _StaticArguments(
            function, jit_options.get("static_argnums"), jit_options.get("static_argnames")
        )
        self._programs: dict[Hashable, Program] = {}
        self._latest: tuple[object, Any] = None, None  # a call's description, and its program

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        program, leaves = self._find(args, kwargs)
        return dispatcher_of(program).call_flat(leaves, self._mesh)

    def program(self, *shapes: Any, **keyword_shapes: Any) -> Program:
        """Shards the function for these inputs, without compiling it or needing the devices.

        Args:
            *shapes: The function's arguments, as arrays or as `jax.ShapeDtypeStruct`s.
            **keyword_shapes: Its keyword arguments, likewise.

        Returns:
            The program that a call with such inputs runs. It takes no static arguments.

        Raises:
            TenzrError: The function cannot be exported, or the plan does not fit it.
        """
        return self._find(shapes, keyword_shapes)[0]

    def lower(self, *shapes: Any, **keyword_shapes: Any) -> jax.stages.Lowered:
        """Lowers the sharded function ahead of time, as a jitted function's `lower` does.

        Args:
            *shapes: The function's arguments, as arrays or as `jax.ShapeDtypeStruct`s.
            **keyword_shapes: Its keyword arguments, likewise.

        Returns:
            JAX's own object, whose `compile()` gives an executable and its `memory_analysis()`.

        Raises:
            TenzrError: The plan does not fit the function, or there are too few devices.
        """
        program = self.program(*shapes, **keyword_shapes)
        outer = {name: each for name, each in self._options.items() if name in _OUTER_OPTIONS}
        # The enclosing jit takes the compiler's options, which JAX refuses in a nested one.
        inner = Program(replace(artifact_of(program), compiler_options=None))

        @wraps(vars(self)["__wrapped__"])
        def call(*args: Any, **kwargs: Any) -> Any:
            leaves, _ = _flatten(self._static.split(args, kwargs)[1])
            return dispatcher_of(inner).call_flat(leaves, self._mesh)

        return jax.jit(call, **outer).lower(*shapes, **keyword_shapes)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<tz.jit of {vars(self)['__wrapped__']!r}>"

    def _find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Program, list[Any]]:
        """Returns the program for a call, and the call's flattened dynamic arguments."""
        static, dynamic = self._static.split(args, kwargs)
        leaves, tree = _flatten(dynamic)
        try:
            # An array has its type at hand, and `jax.typeof` takes many times as long to return it.
            types = [getattr(leaf, "aval", None) or jax.typeof(leaf) for leaf in leaves]
            # A step's results have the very same type objects each time, so comparing a call with
            # the one before is several times quicker than hashing it.
            call, (latest, program) = (static, tree, _settings_key(jax.config), types), self._latest
            if call == latest:
                self._latest = call, program
                return program, leaves
            key = (*call[:-1], *map(_type_key, types))
            program = self._programs.get(key)
        except TypeError:
            self._jitted.trace(*args, **kwargs)  # JAX's own error names the argument
            raise
        if program is None:
            targets = [*cudnn.TARGETS, *pallas.TARGETS, *(k.target for k in self._plan.kernels)]
            retyped = partial(self._static.map_others, args, kwargs)
            exported = export_to_run(self._jitted, retyped, targets, self._mesh)
            artifact = artifact_of(shard(exported, self._plan))
            artifact = replace(artifact, compiler_options=self._options.get("compiler_options"))
            program = self._programs[key] = Program(artifact)
        self._latest = call, program
        return program, leaves


class _StaticArguments:
    """The arguments that are static, by the rules of `jax.jit`."""

    def __init__(
        self,
        function: Callable[..., Any],
        numbers: int | Iterable[int] | None,
        names: str | Iterable[str] | None,
    ) -> None:
        self._numbers = {numbers} if isinstance(numbers, int) else set(numbers or ())
        self._names = {names} if isinstance(names, str) else set(names or ())
        if (numbers is None) != (names is None):  # either kind then implies the other
            for number, each in enumerate(inspect.signature(function).parameters.values()):
                is_named = number in self._numbers or each.name in self._names
                if is_named and each.kind is each.POSITIONAL_OR_KEYWORD:
                    self._numbers.add(number)
                    self._names.add(each.name)

    def split(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Hashable, Call]:
        """Returns a key for the static arguments, and the others as `(args, kwargs)`."""
        if not self._numbers and not self._names:
            return (), (args, kwargs)
        numbers = self._numbers_in(args)
        static = [
            *((number, each) for number, each in enumerate(args) if number in numbers),
            *((name, kwargs[name]) for name in sorted(self._names.intersection(kwargs))),
        ]
        dynamic = (
            tuple(each for number, each in enumerate(args) if number not in numbers),
            {name: each for name, each in kwargs.items() if name not in self._names},
        )
        # 1, 1.0 and True are equal, but do not trace alike.
        return tuple((place, type(each), each) for place, each in static), dynamic

    def map_others(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], change: Callable[[Any], Any]
    ) -> Call:
        """Returns the call with each leaf of its dynamic arguments changed."""
        static = self._numbers_in(args) | self._names

        def changed(place: int | str, argument: Any) -> Any:
            return argument if place in static else jax.tree.map(change, argument)

        positional = tuple(changed(*each) for each in enumerate(args))
        return positional, {name: changed(name, each) for name, each in kwargs.items()}

    def _numbers_in(self, args: tuple[Any, ...]) -> set[int]:
        return {number + len(args) * (number < 0) for number in self._numbers}
