"""A dropless mixture of experts in Flax, written for one device and trained on eight.

JAX_NUM_CPU_DEVICES=8 python examples/mixture_of_experts.py
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import tenzr_mlir as tz

VOCABULARY, WIDTH, HIDDEN, EXPERTS, CHOICES = 64, 64, 128, 8, 2


class Mixture(nn.Module):
    """Sorts all tokens by expert, multiplies each group by its expert's matrices, and unsorts."""

    @nn.compact
    def __call__(self, x):
        scores = nn.softmax(nn.Dense(EXPERTS, use_bias=False, name="router")(x))
        gates, chosen = jax.lax.top_k(scores, CHOICES)
        order, sizes = jnp.argsort(chosen.ravel()), jnp.bincount(chosen.ravel(), length=EXPERTS)

        initial = nn.initializers.lecun_normal(batch_axis=0)
        up = self.param("up", initial, (EXPERTS, WIDTH, HIDDEN))
        down = self.param("down", initial, (EXPERTS, HIDDEN, WIDTH))
        rows = x.reshape(-1, WIDTH)[order // CHOICES]
        rows = jax.lax.ragged_dot(nn.silu(jax.lax.ragged_dot(rows, up, sizes)), down, sizes)
        rows = rows[jnp.argsort(order)].reshape(*gates.shape, WIDTH)

        # Balancing each sequence, and not the whole batch, leaves microbatches possible.
        load = jax.nn.one_hot(chosen, EXPERTS).mean((1, 2))
        imbalance = EXPERTS * (load * scores.mean(1)).sum(-1).mean()
        return (rows * gates[..., None]).sum(2), imbalance


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x, imbalance = nn.Embed(VOCABULARY, WIDTH)(tokens), 0.0
        for _ in range(2):
            attention = nn.MultiHeadDotProductAttention(num_heads=4)
            x += attention(nn.RMSNorm()(x), mask=nn.make_causal_mask(tokens))
            mixed, of_layer = nn.remat(Mixture)()(nn.RMSNorm()(x))
            x, imbalance = x + mixed, imbalance + of_layer
        return nn.Dense(VOCABULARY)(nn.RMSNorm()(x)), imbalance


MODEL, OPTIMIZER = Transformer(), optax.adamw(3e-3)


def step(params, opt_state, tokens):
    def loss(params):
        logits, imbalance = MODEL.apply(params, tokens[:, :-1])
        wrong = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
        return wrong.mean() + 0.01 * imbalance

    value, gradients = jax.value_and_grad(loss)(params)
    updates, opt_state = OPTIMIZER.update(gradients, opt_state, params)
    return optax.apply_updates(params, updates), opt_state, value


def batches(count):
    """Each sequence counts up from some token."""
    for first in np.random.default_rng(0).integers(VOCABULARY, size=(count, 16, 1), dtype="int32"):
        yield (first + np.arange(17, dtype="int32")) % VOCABULARY


def initial_state():
    params = jax.jit(MODEL.init)(jax.random.key(0), next(batches(1)))
    return params, OPTIMIZER.init(params)


def train(train_step, steps=20):
    state, losses = initial_state(), []
    for tokens in batches(steps):
        *state, loss = train_step(*state, tokens)
        losses.append(float(loss))
    return losses


def sharded_step():
    source = tz.export(step, *initial_state(), next(batches(1)), donate_argnums=(0, 1))
    return tz.shard(source, tz.autoshard(source, 8, strategy={"fsdp": 2, "experts": 4}))


if __name__ == "__main__":
    for whole, sharded in zip(train(jax.jit(step)), train(sharded_step()), strict=True):
        print(f"one device {whole:.6f}   FSDP and expert parallelism {sharded:.6f}")
