"""Measures how far rounding can move a program's results, by moving its inputs in their last bits.

Sharding reorders sums, and so changes their last bits. What comes of that depends on the model: a
deep one amplifies it, a near tie sends a token to another expert, and Adam's first step turns a
gradient of 1e-9 into a full step of either sign. A *probe* is a run of the source on inputs that
are moved about as much as rounding moves them. It shows the same effects, and compiles nothing.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from tenzr_mlir.model.domains import Domains
from tenzr_mlir.runtime.inputs import is_inexact

# Each strength is run twice, in opposite directions, since a near tie flips in one of the two. The
# strong probes reach the ties that the others only flip by luck.
_STRENGTHS = (1, 1, 2, 4, 1, 4, 2, 4, 1, 4, 2, 4)
# A long sum is off by many units in the last place. Sums of 16-bit floats are made in 32 bits.
_WIDE_UNITS, _NARROW_UNITS = 32, 1


class Probe(NamedTuple):
    strength: int
    """How many times further than by rounding the arguments were moved."""
    arguments: Sequence[Any]
    results: Sequence[Any]


def noise_probes(
    arguments: Sequence[Any], domains: Domains, run: Callable[[list[Any]], list[Any]], seed: int
) -> Iterator[Probe]:
    """Yields probes, each of which runs only when it is asked for.

    Arguments of one shape move alike, so that a weight keeps its distance from its running average.
    Scalars and whole numbers stay, since they are hyperparameters, masks and labels.
    """
    steps: dict[tuple[int, ...], float] = {}
    for number, array in enumerate(arguments):
        if is_inexact(array.dtype) and array.ndim and number in domains.arguments:
            epsilon = float(ml_dtypes.finfo(array.dtype).eps)
            if domains.arguments[number].is_narrowed or array.dtype.itemsize < 4:
                step = max(domains.epsilon * _NARROW_UNITS, epsilon if epsilon < 0.01 else 0)
            else:
                step = max(min(domains.epsilon, 2.0**-23), epsilon) * _WIDE_UNITS
            steps[array.shape] = max(step, steps.get(array.shape, 0))
    for number, strength in enumerate(_STRENGTHS if steps else ()):
        random = np.random.default_rng((seed, number))
        shifts = {
            shape: (2 * random.random(shape, np.float32) - 1) * (step * strength)
            for shape, step in steps.items()
        }
        for sign in (1, -1):
            moved = [_moved(array, shifts.get(array.shape), sign) for array in arguments]
            yield Probe(strength, moved, run(moved))


def _moved(array: Any, shift: Any, sign: int) -> Any:
    if shift is None or not is_inexact(array.dtype):
        return array
    values = array.astype(np.float32) if array.dtype.itemsize < 4 else array
    stays = values.real == np.rint(values.real)  # so does an infinity
    with np.errstate(invalid="ignore"):
        return np.where(stays, values, values + values * (sign * shift)).astype(array.dtype)
