"""The arguments of a call to a jitted function, of which some are static."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

Places = frozenset[int | str]
"""Positions of positional arguments, and names of keyword arguments."""

_flatten = jax.tree_util.default_registry.flatten  # jax.tree.flatten, less two Python calls


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    static: Places

    def dynamic(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Returns the arguments with None, which has no leaves, for each static one."""
        args, kwargs, static = self
        if not static:
            return args, kwargs
        return (
            tuple(None if place in static else value for place, value in enumerate(args)),
            {name: None if name in static else value for name, value in kwargs.items()},
        )

    def leaves(self) -> list[Any]:
        leaves: list[Any] = _flatten(self.dynamic())[0]
        return leaves

    def map(
        self, change: Callable[[Any], Any], is_leaf: Callable[[Any], bool] | None = None
    ) -> "Call":
        """Returns the call with each leaf of its dynamic arguments changed, in flattened order."""
        args, kwargs = jax.tree.map(change, self.dynamic(), is_leaf=is_leaf)
        return Call(
            tuple(self.args[n] if n in self.static else value for n, value in enumerate(args)),
            {name: (self.kwargs if name in self.static else kwargs)[name] for name in self.kwargs},
            self.static,
        )


def static_places(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Places:
    """Returns which arguments are static, given what `jax.jit` passes to the function it traces.

    One without leaves, such as None, counts as dynamic: it makes no difference.
    """
    arguments: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
    return frozenset(
        place
        for place, value in arguments
        if not all(isinstance(leaf, jax.core.Tracer | jax.Ref) for leaf in jax.tree.leaves(value))
    )
