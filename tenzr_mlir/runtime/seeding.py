"""Seeded inputs that suit their arguments."""

import math
from typing import Any

import jax
import ml_dtypes
import numpy as np

from tenzr_mlir.runtime.inputs import is_key, stored_type

_UNKNOWN_BOUND = 2  # fits labels, masks and counters alike


def seeded(
    shape: tuple[int, ...], dtype: Any, seed: tuple[int, int], positive: bool, bound: int | None
) -> Any:
    random = np.random.default_rng(seed)
    if is_key(dtype):
        return random.integers(2**32, size=(*shape, *stored_type(dtype)[0]), dtype=np.uint32)
    if dtype == np.bool_:
        return np.asarray(random.random(shape) < 0.75)
    if not jax.numpy.issubdtype(dtype, np.inexact):
        highest = min(bound or _UNKNOWN_BOUND, int(ml_dtypes.iinfo(dtype).max) + 1)
        return np.asarray(random.integers(highest, size=shape)).astype(dtype)
    if positive:
        return np.asarray(random.uniform(0.5, 1.5, shape)).astype(dtype)
    values = random.standard_normal(shape, np.float32)
    if jax.numpy.issubdtype(dtype, np.complexfloating):
        values = values + 1j * random.standard_normal(shape, np.float32)
    # As an initializer scales weights, so that a deep model neither saturates nor overflows.
    return np.asarray(values / math.sqrt(max((*shape[-2:], 1)) if len(shape) > 1 else 1)).astype(
        dtype
    )
