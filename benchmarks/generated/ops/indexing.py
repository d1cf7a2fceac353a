"""Ops that move elements to places that depend on data."""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax

from generated.draw import kind_of
from generated.steps import Rounding, call, op

_INDEX_DTYPES = (*["int32"] * 4, "uint32", "int16", "uint8")


def _dynamic_slice(x, starts, sizes, moving):
    return lax.dynamic_slice(x, _starts(starts, moving), sizes, allow_negative_indices=False)


def _dynamic_update_slice(x, update, starts, moving):
    return lax.dynamic_update_slice(
        x, update, _starts(starts, moving), allow_negative_indices=False
    )


def _starts(starts, moving):
    """XLA partitions constant start indices in another way than computed ones."""
    return [
        starts[axis] if at is None else np.asarray(at, starts.dtype)
        for axis, at in enumerate(moving)
    ]


def _window(draw, x):
    """Returns a window's sizes, its computed starts and its constant ones, some out of bounds."""
    sizes = tuple(draw.often(size, 1, size) for size in x.shape)
    is_constant = draw.chance(0.4)
    moving = [draw.often(0, 0, n) if is_constant or draw.chance(0.3) else None for n in x.shape]
    return sizes, draw.integers((x.ndim,), -1, max(x.shape), draw.choice(_INDEX_DTYPES)), moving


@op(weight=3)
def dynamic_slice(draw, x):
    sizes, starts, moving = _window(draw, x)
    return call(_dynamic_slice, starts, sizes=sizes, moving=moving)


@op(weight=4)
def dynamic_update_slice(draw, x):
    sizes, starts, moving = _window(draw, x)
    return call(_dynamic_update_slice, draw.array(sizes, x.dtype), starts, moving=moving)


class _Indexing:
    """Dimension numbers for a gather from `x`, or for the scatter that is its transpose."""

    def __init__(self, draw, x, is_unique=False):
        axes = draw.shuffled(range(x.ndim))
        self.indexed = tuple(axes[: draw.randint(1, min(2, x.ndim))])
        self.batching = tuple(sorted(a for a in axes[len(self.indexed) :] if draw.chance(0.4)))
        self.collapsed = tuple(sorted(a for a in self.indexed if is_unique or draw.chance(0.7)))
        self.sizes = tuple(
            1 if a in self.collapsed + self.batching else draw.often(n, 1, n)
            for a, n in enumerate(x.shape)
        )
        window = [n for a, n in enumerate(self.sizes) if a not in self.collapsed + self.batching]
        bounds = [x.shape[axis] for axis in self.indexed]
        free = (draw.randint(1, math.prod(bounds)),) if is_unique else draw.shape(0, 2)
        batch = [*(x.shape[axis] for axis in self.batching), *free]
        if is_unique:
            flat = draw.sample(range(math.prod(bounds)), free[0])
            indices = np.stack(np.unravel_index(flat, bounds), -1).astype("int32")
            indices = np.broadcast_to(indices, (*batch, len(bounds)))
        else:
            indices = draw.integers((*batch, len(bounds)), -1, max(bounds))
        order = draw.shuffled(range(len(batch)))
        self.indices = indices.transpose(*order, len(batch)).astype(draw.choice(_INDEX_DTYPES))
        self.index_batching = tuple(order.index(axis) for axis in range(len(self.batching)))
        rank = len(batch) + len(window)
        self.offsets = tuple(sorted(draw.sample(range(rank), len(window))))
        outer, inner = iter(self.indices.shape), iter(window)
        self.shape = tuple(next(inner if axis in self.offsets else outer) for axis in range(rank))

    @property
    def numbers(self):
        return self.offsets, self.collapsed, self.indexed, self.batching, self.index_batching


def _gather(x, indices, numbers, sizes, mode):
    numbers = lax.GatherDimensionNumbers(*numbers)
    return lax.gather(x, indices, numbers, sizes, mode=mode, fill_value=1)


@op(weight=6)
def gather(draw, x):
    at = _Indexing(draw, x)
    # With "promise_in_bounds" JAX emits the bare op, which StableHLO defines to clamp.
    mode = draw.choice(("clip", "fill", "promise_in_bounds"))
    return call(_gather, at.indices, numbers=at.numbers, sizes=at.sizes, mode=mode)


def _scatter(x, indices, updates, function, numbers, mode):
    return function(x, indices, updates, lax.ScatterDimensionNumbers(*numbers), mode=mode)


@op(rounding=Rounding.SUMS, is_continuous=False, weight=6)
def scatter(draw, x):
    functions = [lax.scatter]
    if kind_of(x.dtype) in "iuf":
        functions += [lax.scatter_add] * 2 + [lax.scatter_min, lax.scatter_max, lax.scatter_sub]
        functions += [lax.scatter_mul] * (kind_of(x.dtype) != "f")
    function = draw.choice(functions)
    # Which of two writes to one place wins is not defined.
    at = _Indexing(draw, x, is_unique=function is lax.scatter)
    updates, mode = draw.array(at.shape, x.dtype), draw.choice(("clip", "drop"))
    return call(_scatter, at.indices, updates, function=function, numbers=at.numbers, mode=mode)


@op()
def take_along_axis(draw, x):
    """Its indices hold an iota or a batching dimension, either of which XLA splits in parallel."""
    axis = draw.axis(x)
    shape = (*x.shape[:axis], draw.size(), *x.shape[axis + 1 :])
    return call(jnp.take_along_axis, draw.integers(shape, 0, x.shape[axis] - 1), axis=axis)


def _take_by_row(x, columns):
    return x[jnp.arange(len(x)), columns]


def _add_by_row(x, columns, updates):
    return x.at[jnp.arange(len(x)), columns].add(updates)


@op("iufc", rank=2, rounding=Rounding.SUMS)
def index_by_row(draw, x):
    columns = draw.integers(x.shape[:1], 0, x.shape[1] - 1)
    if draw.chance(0.5):
        return call(_take_by_row, columns)
    return call(_add_by_row, columns, draw.array((x.shape[0], *x.shape[2:]), x.dtype))
