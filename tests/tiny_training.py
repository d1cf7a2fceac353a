"""A train step that is planned in a second. It has no scopes, as a model in Flax NNX has none."""

from functools import cache

import jax
import jax.numpy as jnp
from support import normal

import tenzr_mlir as tz

BATCH, LENGTH, WIDTH, HIDDEN, VOCABULARY, LAYERS = 8, 6, 16, 64, 40, 2
SLOW = tz.Hardware(flops=1e9, bandwidth=1e9, name="slow")
"""On this, splitting the step pays."""


def step(params, tokens):
    def loss(params):
        def layer(x, weights):
            return x + jnp.tanh(x @ weights["up"]) @ weights["down"], None

        x, layers = params["embedding"][tokens], params["layers"]
        if isinstance(layers, dict):
            x, _ = jax.lax.scan(layer, x, layers)
        for weights in layers if isinstance(layers, list) else ():
            x, _ = layer(x, weights)
        return jax.nn.logsumexp(x @ params["head"], -1).mean()

    value, gradient = jax.value_and_grad(loss)(params)
    return jax.tree.map(lambda w, g: w - 0.1 * g, params, gradient), value


@cache
def training_step(scanned=False):
    layers = [{"up": normal(WIDTH, HIDDEN), "down": normal(HIDDEN, WIDTH)}] * LAYERS
    params = {
        "embedding": normal(VOCABULARY, WIDTH),
        "layers": jax.tree.map(lambda *each: jnp.stack(each), *layers) if scanned else layers,
        "head": normal(WIDTH, VOCABULARY),
    }
    return tz.export(step, params, jnp.zeros((BATCH, LENGTH), int), donate_argnums=0)
