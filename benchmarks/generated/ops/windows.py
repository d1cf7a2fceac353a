"""Ops over sliding windows, which XLA partitions by exchanging halos."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from generated.draw import kind_of
from generated.steps import Rounding, call, op


def _convolve(x, kernel, numbers, **attributes):
    numbers = lax.ConvDimensionNumbers(*numbers)
    return lax.conv_general_dilated(x, kernel, dimension_numbers=numbers, **attributes)


def _divisor(draw, size):
    return draw.choice([each for each in range(1, size + 1) if size % each == 0])


@op("if", rank=3, rounding=Rounding.SUMS, weight=12)
def convolution(draw, x):
    lhs, rhs, out = (tuple(draw.shuffled(range(x.ndim))) for _ in range(3))
    batch, features, *spatial = (x.shape[axis] for axis in lhs)
    feature_groups = _divisor(draw, features) if draw.chance(0.4) else 1
    batch_groups = _divisor(draw, batch) if feature_groups == 1 and draw.chance(0.3) else 1
    groups = feature_groups * batch_groups
    outputs = groups * draw.randint(1, 3) if groups > 1 else draw.size()
    sizes = (outputs, features // feature_groups, *(draw.randint(1, 4) for _ in spatial))
    return call(
        _convolve,
        draw.array([sizes[rhs.index(axis)] for axis in range(x.ndim)], x.dtype),
        numbers=(lhs, rhs, out),
        window_strides=[draw.often(1, 1, 3) for _ in spatial],
        padding=[(draw.often(0, -1, 3), draw.often(0, -1, 3)) for _ in spatial],
        lhs_dilation=[draw.often(1, 1, 3) for _ in spatial],
        rhs_dilation=[draw.often(1, 1, 3) for _ in spatial],
        feature_group_count=feature_groups,
        batch_group_count=batch_groups,
    )


def _window(draw, x, is_dilated):
    axes = draw.axes(x)[:2]

    def each(usual, choose):
        return tuple(choose() if axis in axes else usual for axis in range(x.ndim))

    window = {
        "window_dimensions": each(1, lambda: draw.randint(1, 4)),
        "window_strides": each(1, lambda: draw.often(1, 1, 3)),
        "padding": each((0, 0), lambda: (draw.often(0, 0, 3), draw.often(0, 0, 3))),
    }
    for name in ("base_dilation", "window_dilation") if is_dilated else ():
        window[name] = each(1, lambda: draw.often(1, 1, 3))
    return window


def _sum_pool(x, **window):
    return lax.reduce_window(x, np.zeros((), x.dtype), lax.add, **window)


def _max_pool(x, **window):
    least = -np.inf if kind_of(x.dtype) == "f" else np.iinfo(x.dtype).min
    pooled = lax.reduce_window(x, np.array(least, x.dtype), lax.max, **window)
    return jnp.where(pooled == least, 0, pooled)  # a window may hold nothing but padding


@op("iuf", rounding=Rounding.SUMS, weight=4)
def sum_pool(draw, x):
    return call(_sum_pool, **_window(draw, x, is_dilated=True))


@op("iuf", is_continuous=False, weight=3)
def max_pool(draw, x):
    return call(_max_pool, **_window(draw, x, is_dilated=draw.chance(0.5)))


def _pool_from(x, start, reducer, **window):
    return lax.reduce_window(lax.stop_gradient(x), start, lambda a, b: reducer(a, b), **window)


@op("iuf", rounding=Rounding.SUMS, is_continuous=False)
def pool_from(draw, x):
    """Its initial value is an input."""
    start, reducer = draw.array((), x.dtype), draw.choice((lax.add, lax.add, lax.max, lax.min))
    return call(_pool_from, start, reducer=reducer, **_window(draw, x, draw.chance(0.3)))


def _max_pool_gradient(x, **window):
    # The second derivative breaks ties in the order of reduction, which is not defined.
    pooled, pull_back = jax.vjp(partial(_max_pool, **window), lax.stop_gradient(x))
    return pull_back(pooled + 1)[0]


@op("f", rounding=Rounding.SUMS, is_continuous=False, weight=3)
def select_and_scatter(draw, x):
    return call(_max_pool_gradient, **_window(draw, x, is_dilated=False))
