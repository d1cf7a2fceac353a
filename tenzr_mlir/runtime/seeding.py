"""Generates reproducible inputs that give finite results, reach every shard and show gradients.

Each argument gets values that suit the ops that use it (`model.domains`):

    ids, labels, lengths, positions   spread over all that they index or are compared with
    group sizes; segment ids          they add up to the rows; a few runs
    weights and data                  normal, scaled by the fan-in; positive before a root or a log
    state that the step updates       partly zero, so that the gradient shows at any learning rate
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import ml_dtypes
import numpy as np

from tenzr_mlir.model.domains import Domain, Domains
from tenzr_mlir.runtime.dtypes import is_inexact, is_key, stored_type

_TRUE_SHARE = 0.75  # most booleans are masks, which should let most elements through
_BIAS_SCALE = 0.25  # a larger bias would drown the activations that it is added to
_SEGMENTS = 3  # an odd count puts their ends inside shards
_SHRINK = 16
_TINY = 2.0**-14  # the least normal f16


def seeded(shape: tuple[int, ...], dtype: Any, domain: Domain, seed: int, number: int) -> Any:
    """Returns a random NumPy array for the argument of that number. PRNG keys come as words."""
    random = np.random.default_rng((seed, number))
    if is_key(dtype):
        return random.integers(2**32, size=(*shape, *stored_type(dtype)[0]), dtype=np.uint32)
    if dtype == np.bool_ or domain.is_mask:
        return np.asarray(random.random(shape) < _TRUE_SHARE).astype(dtype)
    if not is_inexact(dtype):
        integers = _integers(random, shape, domain, int(ml_dtypes.iinfo(dtype).max) + 1)
        return np.asarray(integers).astype(dtype)
    values = _floats(random, shape, domain)
    if jax.numpy.issubdtype(dtype, np.complexfloating) and not domain.is_positive:
        values = values + 1j * _floats(random, shape, domain)
    if domain.is_state and values.size > 1:
        # Where a weight and its moments are all zero, the new state holds only the gradient's
        # effect, at full precision. The other elements test what becomes of the old state.
        values[_every_fourth(shape, seed)] = 0
    return values.astype(dtype)


def variations(
    arrays: Sequence[Any], unspecified: Sequence[int], domains: Domains
) -> Iterator[list[Any]]:
    """Yields other values for the seeded arguments, where the first values can hide a fault."""
    # Clipping gives the same step for any multiple of a large gradient, so try a small one.
    if unspecified and domains.takes_norm:
        small = {n: _shrunk(arrays[n], domains.arguments[n]) for n in unspecified}
        yield [small.get(number, array) for number, array in enumerate(arrays)]
    # A state of one element has no zero among others, and may round its update away. It gets a tiny
    # value and not zero, since a temperature may be a divisor.
    states = [n for n in unspecified if domains.arguments[n].is_state and arrays[n].size == 1]
    if tiny := {n: np.full_like(arrays[n], _TINY) for n in states if is_inexact(arrays[n].dtype)}:
        yield [tiny.get(number, array) for number, array in enumerate(arrays)]


def _shrunk(array: Any, domain: Domain) -> Any:
    """Returns seeded weights or data so much smaller that the gradient is small too."""
    is_data = is_inexact(array.dtype) and array.ndim and not domain.is_mask
    return (array / _SHRINK).astype(array.dtype) if is_data else array


def _floats(random: np.random.Generator, shape: tuple[int, ...], domain: Domain) -> Any:
    if not shape:  # a rate, a decay or a temperature
        return np.asarray(random.uniform(0.5, 1))
    if domain.is_positive:
        return random.uniform(0.5, 1.5, shape) * (domain.scale or 1)
    # A matrix of unknown use may be a weight too, and must not make a deep model overflow.
    default = max((*shape[-2:], 1)) ** -0.5 if len(shape) > 1 else _BIAS_SCALE
    return random.standard_normal(shape, np.float32) * (domain.scale or default)


def _integers(random: np.random.Generator, shape: tuple[int, ...], domain: Domain, end: int) -> Any:
    """Returns integers that suit the domain. `end` is the first that the dtype cannot hold."""
    count = math.prod(shape)
    if domain.total and count:
        sizes = random.multinomial(domain.total, np.full(shape[-1], 1 / shape[-1]), shape[:-1])
        return np.minimum(sizes, end - 1)
    if domain.bound or domain.length:
        end = min(end, domain.bound or end, domain.length or end)
        if count == 1:  # a late position has every shard before it, and leaves some to be masked
            return np.full(shape, end - 1 - end // 16)
        start = 1 if domain.length and end > 1 else 0  # an empty sequence has no softmax
        # One value from each of `count` equal intervals leaves no large shard without one.
        spread = (random.permutation(count) + random.random(count)) / max(count, 1)
        return (start + spread * (end - start)).astype(np.int64).reshape(shape)
    if not shape:  # at step 0, a warmup has no learning rate
        return random.integers(1, min(4, end))
    if domain.is_segments:  # kernels expect runs, and 0 often marks padding
        return np.sort(random.integers(1, min(_SEGMENTS + 1, end), shape))
    return random.integers(2, size=shape)  # this suits masks, and is valid for most else


def _every_fourth(shape: tuple[int, ...], seed: int) -> Any:
    """Picks one element at random from each run of four: the same in all arrays of a shape."""
    count = math.prod(shape)
    starts = np.arange(0, count, 4)
    picked = np.zeros(count, bool)
    picked[(starts + np.random.default_rng(seed).integers(4, size=starts.size)) % count] = True
    return picked.reshape(shape)
