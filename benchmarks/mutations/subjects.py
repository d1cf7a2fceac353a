"""Programs to check, each with its right plans, its faults and its real inputs.

The last argument of each is `fault`, a number. The source ignores it, and the *mutant* commits the
fault of that number, so all of a subject's faults share one compile.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import tenzr_mlir as tz
from mutations import models
from mutations.models import BATCH, MODELS, VOCABULARY, WIDTH

MESH = {"data": 2, "model": 4}
_WARMUP = optax.warmup_cosine_decay_schedule(0, 3e-4, 100, 1000)
OPTIMIZERS = {
    "sgd": optax.sgd(1e-3),
    "momentum": optax.chain(optax.add_decayed_weights(1e-2), optax.sgd(1e-2, momentum=0.9)),
    "adam": optax.adam(1e-3),
    "adamw": optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(_WARMUP, weight_decay=0.1)),
    "adafactor": optax.adafactor(1e-2, min_dim_size_to_factor=16),
    "lion": optax.lion(1e-4),
    "ema": optax.chain(optax.rmsprop(1e-3), optax.ema(0.99)),
    "muon": optax.contrib.muon(1e-2),
}
# The type that the model computes in, and the type of the weights and the optimizer's state.
PRECISIONS = {
    "f32": ("float32", "float32"),
    "mixed": ("bfloat16", "float32"),
    "bf16": ("bfloat16", "bfloat16"),
}
TRAINING_FAULTS = (
    "no gradient",
    "gradient x 8",
    "gradient x 1.25",
    "wrong sign",
    "no gradient of one leaf",
    "gradient of one leaf x 2",
    "lost shard of one leaf",
    "lost shard of the batch",
    "lost microbatch",
)
DECODING_FAULTS = (
    "cache written one place early",
    "lost shard of the cache",
    "lost head",
    "query x 1.5",
    "argmax of one shard",
    "one wrong token",
)


class Subject(NamedTuple):
    source: Callable
    mutant: Callable
    faults: tuple[str, ...]
    plans: dict[str, tz.Plan]
    inputs: dict[str, tuple]
    """Sets of real arguments, without `fault`."""
    harmless: tuple[str, ...] = ()
    """The faults that change no result on the real arguments."""


def training(model_name, optimizer_name, precision, seed=0):
    """Returns a train step. No fault changes its loss, so only the new state can show one."""
    model, optimizer = MODELS[model_name](np.random.default_rng(seed)), OPTIMIZERS[optimizer_name]
    computed, stored = PRECISIONS[precision]

    def step(params, state, batch, weights, spoil):
        def loss(params):
            losses = model.losses(jax.tree.map(lambda w: w.astype(computed), params), batch)
            return (losses * weights).mean(), losses.mean()

        gradient, value = jax.grad(loss, has_aux=True)(params)
        updates, new_state = optimizer.update(spoil(gradient), state, params)
        new_state = jax.tree.map(lambda new, old: new.astype(old.dtype), new_state, state)
        return optax.apply_updates(params, updates), new_state, value

    def source(params, state, batch, fault):
        return step(params, state, batch, 1, lambda gradient: gradient)

    def mutant(params, state, batch, fault):
        def factor(name, wrong):
            return jnp.where(fault == TRAINING_FAULTS.index(name), wrong, 1.0)

        def spoil(path, gradient):
            scale = factor("no gradient", 0) * factor("wrong sign", -1)
            scale *= factor("gradient x 8", 8) * factor("gradient x 1.25", 1.25)
            if jax.tree_util.keystr(path) in ("['up']", "['layers']['up']", "['layers'][1]['up']"):
                columns = np.arange(gradient.shape[-1])
                scale *= factor("no gradient of one leaf", 0) * factor(
                    "gradient of one leaf x 2", 2
                )
                scale *= factor("lost shard of one leaf", columns < 0.75 * columns.size)
            return (gradient * scale).astype(gradient.dtype)

        # The mean is taken over the 15 microbatches that are left, so its size gives nothing away.
        rows = np.arange(BATCH)
        weights = factor("lost microbatch", (rows % 16 != 15) * 16 / 15)
        weights *= factor("lost shard of the batch", rows < BATCH * 7 // 8)
        return step(params, state, batch, weights, lambda g: jax.tree.map_with_path(spoil, g))

    params = jax.tree.map(lambda w: jnp.asarray(w, stored), model.params)
    first = later = (params, optimizer.init(params), model.batch)
    train = jax.jit(source)
    for number in range(1, 11):
        batch = MODELS[model_name](np.random.default_rng((seed, number))).batch
        later = (*train(*later, 0)[:2], batch)

    def plan(rules, axes=("data", "model"), **options):
        return tz.Plan(MESH, {"batch/*": [axes]} | rules, **options)

    plans = {
        "tensor parallel": plan(model.tensor_rules, "data"),
        "data parallel": plan({}),
        "FSDP": plan({"params/**/{up,down,head}": [..., ("data", "model")]}),
        "microbatches": plan({}, "data", microbatches=tz.Microbatches(4, "batch/*")),
    }
    # Clipping undoes any factor on a gradient that is too large already.
    harmless = ("gradient x 8", "gradient x 1.25") if optimizer_name == "adamw" else ()
    inputs = {"step 0": first, "step 10": later}
    return Subject(source, mutant, TRAINING_FAULTS, plans, inputs, harmless)


def decoding(steps, precision, seed=0):
    """Returns a greedy decoder that makes so many tokens, and returns them and its KV cache."""
    random, dtype, layers, size = np.random.default_rng(seed), PRECISIONS[precision][0], 2, 32
    rows, columns = np.arange(BATCH), np.arange(WIDTH)

    def decode(params, cache, tokens, start, has):
        def next_token(carry, position):
            def block(x, inputs):
                layer, cached = inputs
                normed = models.norm(x, layer["gain"])
                at = (0, position - has("cache written one place early"), 0)
                lost = has("lost shard of the cache") & (columns >= WIDTH * 3 // 4)
                cached = {
                    name: jnp.where(
                        lost, old, jax.lax.dynamic_update_slice(old, normed @ layer[name], at)
                    )
                    for name, old in cached.items()
                }
                query = normed @ layer["query"] * jnp.where(has("query x 1.5"), 1.5, 1)
                visible = jnp.arange(size) <= position
                mixed = models.attend(query, cached["key"], cached["value"], visible)
                x += jnp.where(has("lost head") & (columns < WIDTH // 4), 0, mixed) @ layer["out"]
                return x + models.dense(models.norm(x, 1), layer), cached

            x = params["embedding"][carry[1]][:, None]
            x, cache = jax.lax.scan(block, x, (params["layers"], carry[0]))
            logits = models.norm(x[:, 0], params["gain"]) @ params["head"]
            hidden = has("argmax of one shard") & (np.arange(VOCABULARY) >= VOCABULARY // 4)
            tokens = jnp.where(hidden, -jnp.inf, logits).argmax(-1)
            return (cache, tokens), tokens

        (cache, _), made = jax.lax.scan(next_token, (cache, tokens), start + jnp.arange(steps))
        return cache, made.at[0].add(has("one wrong token") & (rows == 5))

    def source(params, cache, tokens, start, fault):
        return decode(params, cache, tokens, start, lambda name: False)

    def mutant(params, cache, tokens, start, fault):
        return decode(params, cache, tokens, start, lambda n: fault == DECODING_FAULTS.index(n))

    params = jax.tree.map(lambda w: w.astype(dtype), models.transformer_params(random, layers))
    filled = np.arange(size)[:, None] < 20
    cache = {
        name: (random.normal(size=(layers, BATCH, size, WIDTH)) * filled).astype(dtype)
        for name in ("key", "value")
    }
    tokens = random.integers(VOCABULARY, size=BATCH, dtype=np.int32)
    plans = {
        "tensor parallel": tz.Plan(MESH, models.TRANSFORMER_RULES | {"cache/*": [..., "model"]}),
        "data parallel": tz.Plan(MESH, {"tokens": ["data"], "cache/*": [None, "data"]}),
        "context parallel": tz.Plan(MESH, {"cache/*": [None, "data", "model"]}),
    }
    inputs = {"prefilled": (params, cache, tokens, np.int32(20))}
    return Subject(source, mutant, DECODING_FAULTS, plans, inputs)


def trials(subject, seeds=(0,), plans=None):
    """Yields the name of each right plan or fault, of the inputs, and the report of `tz.check`.

    The mutant runs under the first plan.
    """
    example = (*next(iter(subject.inputs.values())), np.int32(0))
    source = tz.export(subject.source, *example)
    chosen = {name: subject.plans[name] for name in plans or subject.plans}
    mutant = tz.shard(tz.export(subject.mutant, *example), next(iter(chosen.values())))
    candidates = [(name, tz.shard(source, plan), 0) for name, plan in chosen.items()]
    candidates += [(name, mutant, number) for number, name in enumerate(subject.faults)]
    for name, program, number in candidates:
        fault = np.int32(number)
        for seed in seeds:
            given = {source.arguments[-1].path: fault}
            yield name, "seeded", tz.check(source, program, given, seed=seed)
        for inputs, arguments in () if name in subject.harmless else subject.inputs.items():
            yield name, inputs, tz.check(source, program, (*arguments, fault))
