"""Generated programs in microbatches, compared with their unsplit numbers.

There are three kinds. A *step* maps a chain over a new batch, with the chain's operands as shared
weights, and returns results for each example, reductions and gradients. Its examples are
independent, so it should be split. On *replicas*, such a step has an axis that splits only its
batch, so that the loop goes into a manual computation beside automatic axes. In an *arbitrary*
program, the first dimension of some arguments is called the batch. That must be refused, or else
give the right numbers.
"""

import math
import warnings
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

import tenzr_mlir as tz
from generated.cases import NOT_FINITE, Case, generate
from generated.chains import Chains, Value
from generated.draw import DTYPES, Draw, kind_of
from generated.plans import random_plan
from generated.steps import OPS, type_text
from tenzr_mlir.plan.plan import revised

KINDS = ("step", "replicas", "arbitrary")
REFUSED, SKIPPED = "refused: ", "skipped"
_MOST_ELEMENTS = 500  # in one example
_REDUCTIONS = {"b": (jnp.any, jnp.all), "c": (jnp.sum,)}


def outcome(seed, kind, ops=None):
    """Returns None if the split program is right, and otherwise a refusal or a failure."""
    case = {"step": generate_step, "replicas": _on_replicas, "arbitrary": _arbitrary}[kind](
        seed, ops
    )
    if case is None or not tz.load(case.exported).arguments[0].used:
        return SKIPPED
    expected = jax.jit(case.exported.call)(*case.inputs)
    with warnings.catch_warnings(action="ignore", category=tz.TenzrWarning):
        try:
            split = tz.shard(case.exported, case.plan)
        except tz.TenzrError as error:
            if "cannot run in microbatches" not in str(error):
                raise
            return REFUSED + " ".join(str(error).split())
        if tz.shard(split, case.plan).to_bytes() != split.to_bytes():
            return "applying the plan again changes the module"
        whole = revised(case.plan, microbatches={"count": 1})
        if _values(tz.shard(split, whole)) != _values(tz.shard(case.exported, whole)):
            return "taking the loop away does not give back the step's values"
        actual = split(*case.inputs)
    results = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    for number, (got, wanted) in enumerate(results):
        if not _is_close(got, wanted, case.tolerance):
            return f"result {number}, a {type_text(wanted)}, is wrong"
    return None


def generate_step(seed, ops=None):
    """Draws a step whose first argument is the batch, with a plan that has microbatches."""
    draw = Draw(seed)
    names = tuple(ops or OPS)
    rank = max(draw.randint(1, 3), min(OPS[name].rank for name in names))
    while math.prod(shape := draw.shape(rank, rank)) > _MOST_ELEMENTS:
        pass
    kinds = "".join(OPS[name].kinds for name in names)
    dtype = np.dtype(draw.choice([each for each in DTYPES if kind_of(each) in kinds]))
    chain, y = Chains(draw, names).chain(Value(shape, dtype), 1 if ops else draw.randint(1, 3))
    count, axis = draw.randint(2, 4), draw.often(0, 0, rank)
    batch = draw.array((count * draw.choice((1, 2, 4)), *shape), dtype)
    reduce = draw.choice(_REDUCTIONS.get(kind_of(y.dtype), (jnp.sum, jnp.max, jnp.min)))
    # XLA may add a 16-bit gradient up in 16 bits, and then the unsplit sum is far off itself.
    weights = [n for n, each in enumerate(chain.operands) if each.dtype == np.float32]

    def forward(batch, *operands):
        mapped = jax.vmap(lambda x: chain.function(x, *operands), axis)
        return mapped(jnp.moveaxis(batch, 0, axis))

    def inference(batch, *operands):
        each = forward(batch, *operands)
        return each, reduce(each, 0)

    def training(batch, *operands):
        def loss(*operands):
            return jnp.sin(forward(batch, *operands).astype("float32")).sum()

        return *inference(batch, *operands), jax.grad(loss, weights)(*operands)

    inputs = (batch, *(jnp.asarray(each) for each in chain.operands))
    for step in (training, inference)[not weights or kind_of(y.dtype) != "f" :]:
        try:
            exported = jax.export.export(jax.jit(step))(*inputs)
        except (TypeError, ValueError, NotImplementedError):  # no gradient, or no rule for vmap
            continue
        plan = revised(random_plan(draw, tz.load(exported)), microbatches=_table(count, [0]))
        is_narrow = any(kind_of(e.dtype) == "f" and e.dtype.itemsize < 4 for e in (y, *inputs))
        description = f"{step.__name__} on {type_text(batch)}\n{chain.text}"
        if draw.chance(NOT_FINITE):
            inputs = (draw.spoiled(batch), *inputs[1:])
        return Case(seed, exported, inputs, plan, description, max(y.error, 0.1 * is_narrow, 1e-3))
    return None


def _on_replicas(seed, ops):
    if (case := generate_step(seed, ops)) is None:
        return None
    draw, count = Draw(seed), case.plan.microbatches.count
    if len(case.inputs[0]) % (2 * count):
        return None
    size, args = draw.choice((2, 4)), {}
    for number, array in enumerate(case.inputs):
        spec = [None] * array.ndim if number else ["data", *[None] * (array.ndim - 1)]
        free = [dim for dim, n in enumerate(array.shape) if n % size == 0 and not spec[dim]]
        if free:
            spec[draw.choice(free)] = "model"
        args[f"#{number}"] = spec
    plan = tz.Plan({"data": 2, "model": size}, args, microbatches=case.plan.microbatches)
    return replace(case, plan=plan)


def _arbitrary(seed, ops):
    case, draw = generate(seed, ops), Draw(seed)
    size = case.inputs[0].shape[0]
    if size == 1:
        return None
    count = draw.choice([each for each in range(2, size + 1) if size % each == 0][:3])
    alike = [n for n, x in enumerate(case.inputs) if n and x.shape[:1] == (size,)]
    table = _table(count, [0, *(n for n in alike if draw.chance(0.5))])
    is_narrow = any(kind_of(x.dtype) == "f" and x.dtype.itemsize < 4 for x in case.inputs)
    plan = revised(case.plan, microbatches=table)
    return replace(case, plan=plan, tolerance=max(case.tolerance, 0.1 * is_narrow))


def _table(count, numbers):
    names = ",".join(f"#{each}" for each in numbers)
    return tz.Microbatches(count, f"{{{names}}}" if len(numbers) > 1 else names)


def _values(program):
    return [each for each in program.values if each.op != "stablehlo.constant"]


def _is_close(got, wanted, tolerance):
    if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
        return False
    is_exact = kind_of(wanted.dtype) in "biu"
    got, wanted = (np.asarray(each).astype(np.complex128) for each in (got, wanted))
    bound = 0 if is_exact else tolerance * np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
    return np.allclose(got, wanted, rtol=0, atol=bound, equal_nan=True)
