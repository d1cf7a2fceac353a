"""A Flax and Optax train step, exported for one device and trained under FSDP on eight.

JAX_NUM_CPU_DEVICES=8 python examples/flax_fsdp.py
"""

from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import optax

import tenzr_mlir as tz


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(3):
            x = nn.gelu(nn.LayerNorm()(nn.Dense(128)(x)))
        return nn.Dense(10)(x)


MODEL, OPTIMIZER = Classifier(), optax.adamw(1e-3)


def step(params, opt_state, batch):
    def loss(params):
        logits = MODEL.apply(params, batch["x"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()

    value, grads = jax.value_and_grad(loss)(params)
    updates, opt_state = OPTIMIZER.update(grads, opt_state, params)
    return optax.apply_updates(params, updates), opt_state, value


def batches(count):
    for x in np.random.default_rng(0).normal(size=(count, 64, 32)).astype(np.float32):
        yield {"x": x, "label": x[:, :10].argmax(-1).astype(np.int32)}


def initial_state():
    params = MODEL.init(jax.random.key(0), next(batches(1))["x"])
    return params, OPTIMIZER.init(params)


def train(train_step, steps=40):
    state, losses = initial_state(), []
    for batch in batches(steps):
        *state, loss = train_step(*state, batch)
        losses.append(float(loss))
    return state[0], losses


def sharded_step():
    jitted = jax.jit(step, donate_argnums=(0, 1))
    exported = jax.export.export(jitted)(*initial_state(), next(batches(1)))
    return tz.shard(exported, tz.Plan.load(Path(__file__).with_suffix(".toml")))


if __name__ == "__main__":
    for whole, sharded in zip(train(jax.jit(step))[1], train(sharded_step())[1], strict=True):
        print(f"one device {whole:.6f}   FSDP {sharded:.6f}")
