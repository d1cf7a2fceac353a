"""A generated program with its inputs and a plan."""

import math
from dataclasses import dataclass

import jax
import numpy as np

import tenzr_mlir as tz
from generated.chains import MAX_ELEMENTS, Chains, Value
from generated.draw import DTYPES, Draw, kind_of
from generated.plans import random_plan
from generated.steps import OPS, type_text

NOT_FINITE = 0.3
"""The share of programs whose inputs have NaN or infinities."""


@dataclass(frozen=True)
class Case:
    """An unsharded export with one result, inputs for it, and a plan that `shard` accepts."""

    seed: int
    exported: jax.export.Exported
    inputs: tuple[np.ndarray, ...]
    plan: tz.Plan
    description: str
    """The program's steps, one to a line."""
    tolerance: float
    """The error that rounding explains, relative to the result's largest element."""


def generate(seed, ops=None):
    """Draws a case. With one version of JAX, a seed always gives the same one.

    Args:
        seed: Any integer.
        ops: Names from `steps.OPS`, for a program of one step that uses only those. By default
            the program has up to four steps, of any ops.
    """
    draw = Draw(seed)
    rank = max(draw.choice((1, 2, 2, 3, 3, 3, 4, 4)), min(OPS[name].rank for name in ops or OPS))
    while math.prod(shape := draw.shape(rank, rank)) > MAX_ELEMENTS // 4:
        pass
    kinds = "".join(OPS[name].kinds for name in ops or OPS)
    x = draw.array(shape, draw.choice([each for each in DTYPES if kind_of(each) in kinds]))
    chains = Chains(draw, tuple(ops or OPS))
    with jax.enable_x64(draw.chance(0.1)):
        chain, y = chains.chain(Value(x.shape, x.dtype), 1 if ops else draw.randint(1, 4))

        def program(*inputs):
            # The signature has no 64-bit types, so that it runs under JAX's default settings.
            wide = (v.astype(own.dtype) for v, own in zip(inputs, originals, strict=True))
            return chain.function(*wide).astype(_narrowed(y.dtype))

        originals = (x, *chain.operands)
        inputs = tuple(each.astype(_narrowed(each.dtype)) for each in originals)
        exported = jax.export.export(jax.jit(program))(*inputs)
    plan = random_plan(draw, tz.load(exported))
    if draw.chance(NOT_FINITE):
        inputs = tuple(draw.spoiled(each) if draw.chance(0.7) else each for each in inputs)
    return Case(seed, exported, inputs, plan, f"x: {type_text(x)}\n{chain.text}", y.error or 1e-5)


def _narrowed(dtype):
    with jax.enable_x64(False):
        return jax.dtypes.canonicalize_dtype(dtype)
