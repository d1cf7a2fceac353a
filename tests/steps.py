"""Training steps whose examples do not interact, for the tests of microbatches."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from support import normal

BATCH, LENGTH, WIDTH, VOCABULARY, LAYERS = 16, 6, 8, 12, 2


def dropout(x, key):
    return jnp.where(jax.random.bernoulli(key, 0.8, x.shape), x / 0.8, 0)


@jax.custom_vjp
def scaled(x, scale):
    return x * scale


scaled.defvjp(
    lambda x, scale: (x * scale, (x, scale)),
    lambda saved, g: (g * saved[1], (g * saved[0]).sum((0, 1))),
)


def layer(gain, x, inputs):
    weights, key = inputs
    with jax.named_scope("attention"):
        scores = jnp.einsum("bsd,btd->bst", x, x)
        x = scaled(x + jax.nn.softmax(scores) @ x, gain)
    with jax.named_scope("mlp"):
        hidden = jax.nn.relu(x.reshape(-1, WIDTH) @ weights["up"] + weights["bias"])
        return x + (dropout(hidden, key) @ weights["down"]).reshape(x.shape), None


def language_model(scanned, remat):
    """Returns a step with a tied embedding, dropout, a masked mean and clipping."""

    @jax.jit
    def masked_mean(losses, mask):
        return (losses * mask).sum() / mask.sum()

    def loss(params, tokens, labels, key):
        body = partial(layer, params["gain"])
        body = jax.checkpoint(body) if remat else body
        x, stacked = params["embedding"][tokens], (params["layers"], jax.random.split(key, LAYERS))
        if scanned:
            x, _ = jax.lax.scan(body, x, stacked)
        for index in () if scanned else range(LAYERS):
            with jax.named_scope(f"layer_{index}"):
                x, _ = body(x, jax.tree.map(lambda each: each[index], stacked))  # noqa: B023
        logits = jax.nn.log_softmax(x @ params["embedding"].T)
        losses = -jnp.take_along_axis(logits, labels[..., None], -1)[..., 0]
        return masked_mean(losses, labels > 0), losses.mean(1)

    def step(params, tokens, labels, key):
        (value, each), gradient = jax.value_and_grad(loss, has_aux=True)(
            params, tokens, labels, key
        )
        norm = jnp.sqrt(sum(jnp.vdot(g, g) for g in jax.tree.leaves(gradient)))
        return (
            jax.tree.map(lambda w, g: w - g / jnp.maximum(norm, 1), params, gradient),
            value,
            each,
        )

    return step


def language_inputs():
    layers = {
        "up": normal(LAYERS, WIDTH, 16),
        "bias": normal(LAYERS, 16),
        "down": normal(LAYERS, 16, WIDTH),
    }
    params = {"embedding": normal(VOCABULARY, WIDTH), "gain": 1 + normal(WIDTH), "layers": layers}
    tokens, labels = np.random.default_rng(0).integers(0, VOCABULARY, (2, BATCH, LENGTH), np.int32)
    return params, tokens, labels, jax.random.key(1)
