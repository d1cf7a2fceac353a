"""JAX's global tables and state."""

from collections.abc import Callable, Iterable
from typing import Any

from jax._src import checkify, distributed, effects, xla_bridge
from jax.extend.core import Primitive


def register_checkify_rule(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """Tells `checkify` how to check a primitive. Unlike the other tables of rules, it is private.

    The rule takes the error so far, the enabled checks and the operands.
    """

    def without_context(*arguments: Any) -> Any:
        has_context = not isinstance(arguments[0], checkify.Error)  # jax 0.10 passes none
        return rule(*arguments[1:] if has_context else arguments)

    checkify.error_checks[primitive] = without_context


def single_device_effects(ordered_effects: Iterable[Any]) -> list[Any]:
    """Returns the effects that JAX runs on one device only. It says so only when it compiles."""
    return list(effects.shardable_ordered_effects.filter_not_in(ordered_effects))


def process_count() -> int:
    """Returns the number of processes. `jax.process_count` would start the backends."""
    return int(distributed.global_state.num_processes or 1)


def has_started_backends() -> bool:
    """Returns whether JAX has taken its devices. Any public way to ask would make it take them."""
    return bool(xla_bridge.backends_are_initialized())
