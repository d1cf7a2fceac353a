"""Reductions, cumulative ops and sorts."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from generated.draw import kind_of
from generated.steps import Rounding, call, op


@op("iufc", rounding=Rounding.SUMS, weight=3)
def reduce_sum(draw, x):
    return call(lax.reduce_sum, axes=draw.axes(x)[:2])


@op("biuf", is_continuous=False)
def reduce_other(draw, x):
    bitwise = (lax.reduce_and, lax.reduce_or, lax.reduce_xor)
    extremes = (lax.reduce_max, lax.reduce_min)
    by_kind = {"b": bitwise, "f": extremes}
    functions = by_kind.get(kind_of(x.dtype), (*bitwise, *extremes, lax.reduce_prod))
    return call(draw.choice(functions), axes=draw.axes(x)[:2])


def _largest_magnitude(x, axes):
    magnitudes = lax.stop_gradient(abs(x))
    return lax.reduce(
        magnitudes, jnp.zeros((), x.dtype), lambda a, b: lax.select(a > b, a, b), axes
    )


@op("f", is_continuous=False, weight=1)
def custom_reducer(draw, x):
    return call(_largest_magnitude, axes=draw.axes(x))


def _reduce_from(x, start, reducer, axes, is_traced, count):
    first = start if is_traced else np.asarray(3, x.dtype)
    x = lax.stop_gradient(x)
    if count == 1:
        return lax.reduce(x, first, lambda a, b: reducer(a, b), axes)
    pair = lax.reduce((x, x), (first, first), lambda a, b: tuple(map(reducer, a, b)), axes)
    return pair[0] + pair[1]


@op("iuf", rounding=Rounding.SUMS, is_continuous=False)
def reduce_from(draw, x):
    """Its initial value is not the identity."""
    axis = draw.axis(x)
    # Even on one device, XLA repeats that value in a longer sum, and may drop it from a shorter.
    reducers = (lax.max, lax.min, *[lax.add] * 2 * (1 < x.shape[axis] <= 32))
    return call(
        _reduce_from,
        draw.array((), x.dtype),
        reducer=draw.choice(reducers),
        axes=(axis,),
        is_traced=draw.chance(0.7),
        count=draw.often(1, 1, 2),
    )


@op("iuf", is_continuous=False)
def arg_extreme(draw, x):
    return call(draw.choice((jnp.argmax, jnp.argmin)), axis=draw.axis(x))


@op("f", rounding=Rounding.ALWAYS, weight=1)
def softmax(draw, x):
    functions = (jax.nn.softmax, jax.nn.log_softmax, jax.nn.logsumexp)
    return call(draw.choice(functions), axis=draw.axis(x))


@op("iuf", rounding=Rounding.SUMS, is_continuous=False, weight=3)
def cumulative(draw, x):
    function = draw.choice((lax.cumsum, lax.cumsum, lax.cummax, lax.cummin))
    return call(function, axis=draw.axis(x), reverse=draw.chance(0.4))


def _associative_scan(x, axis):
    return lax.associative_scan(jnp.add, x, axis=axis)


@op("iuf", rounding=Rounding.SUMS, weight=1)
def associative_scan(draw, x):
    return call(_associative_scan, axis=draw.axis(x))


def _sort_by_key(x, values, axis, keys):
    return lax.sort((x, values), axis, is_stable=True, num_keys=keys)[1]


@op("biuf", is_continuous=False, weight=3)
def sort(draw, x):
    if draw.chance(0.3):
        values = draw.array(x.shape, "float32")
        return call(_sort_by_key, values, axis=draw.axis(x), keys=draw.randint(1, 2))
    function = draw.choice((jnp.sort, jnp.argsort))
    return call(function, axis=draw.axis(x), descending=draw.chance(0.3))


def _top_k(x, k, result, function):
    # top_k tells 0.0 from -0.0, and a sum may give either by its order.
    return function(jnp.where(x == 0, 1, x), k)[result]


@op("iuf", is_continuous=False, weight=3)
def top_k(draw, x):
    k = draw.randint(1, draw.choice((min(2, x.shape[-1]), x.shape[-1])))
    if kind_of(x.dtype) == "f" and draw.chance(0.2):
        return call(_top_k, k=k, result=0, function=lax.approx_max_k)
    return call(_top_k, k=k, result=draw.randint(0, 1), function=lax.top_k)
