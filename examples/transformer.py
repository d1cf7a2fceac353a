"""A transformer's Adam train step, unrolled or scanned with remat, and its export.

python examples/transformer.py step.jaxexport
tenzr shard step.jaxexport --plan examples/megatron.toml -o sharded.jaxexport
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

HEADS = 4


def example_inputs(layers=2, scanned=False, width=64, vocabulary=128, batch=8, length=16):
    random = np.random.default_rng(0)

    def weight(*shape):
        return random.normal(0, shape[0] ** -0.5, shape).astype(np.float32)

    blocks = [
        {name: weight(width, width) for name in ("query", "key", "value", "out")}
        | {"up": weight(width, 4 * width), "down": weight(4 * width, width)}
        for _ in range(layers)
    ]
    if scanned:
        blocks = jax.tree.map(lambda *each: np.stack(each), *blocks)
    params = {"embedding": weight(vocabulary, width), "blocks": blocks}
    moments = {
        "mu": jax.tree.map(np.zeros_like, params),
        "nu": jax.tree.map(lambda each: np.full_like(each, 1e-4), params),
        "count": np.int32(0),
    }
    return params, moments, random.integers(vocabulary, size=(batch, length + 1), dtype=np.int32)


def make_step(constrain=lambda name, value: value):
    """`constrain` exists only so that a benchmark can write the same shardings in the source."""

    def block(x, weights):
        with jax.named_scope("attention"):
            normed = jax.nn.standardize(x)
            query, key, value = (
                (normed @ weights[name]).reshape(*x.shape[:2], HEADS, -1)
                for name in ("query", "key", "value")
            )
            mixed = jax.nn.dot_product_attention(query, key, value, is_causal=True)
            update = mixed.reshape(x.shape) @ weights["out"]
        x = x + update
        with jax.named_scope("mlp"):
            normed = jax.nn.standardize(x)
            with jax.named_scope("up"):
                hidden = constrain("hidden", normed @ weights["up"])
            update = jax.nn.gelu(hidden) @ weights["down"]
        return constrain("residual", x + update)

    def loss(params, tokens):
        with jax.named_scope("embed"):
            x = constrain("residual", params["embedding"][tokens[:, :-1]])
        if isinstance(params["blocks"], dict):
            layer = jax.checkpoint(jax.named_scope("block")(block))
            x, _ = jax.lax.scan(lambda x, weights: (layer(x, weights), None), x, params["blocks"])
        else:
            for index, weights in enumerate(params["blocks"]):
                with jax.named_scope(f"block_{index}"):
                    x = block(x, weights)
        scores = jax.nn.log_softmax(jax.nn.standardize(x) @ params["embedding"].T)
        return -(scores * jax.nn.one_hot(tokens[:, 1:], scores.shape[-1])).sum(-1).mean()

    def step(params, opt, tokens):
        value, grads = jax.value_and_grad(loss)(params, tokens)
        count = opt["count"] + 1
        mu = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, opt["mu"], grads)
        nu = jax.tree.map(lambda n, g: 0.999 * n + 0.001 * g * g, opt["nu"], grads)
        rate = 1e-2 * jnp.sqrt(1 - 0.999**count) / (1 - 0.9**count)
        params = jax.tree.map(lambda p, m, n: p - rate * m / (jnp.sqrt(n) + 1e-8), params, mu, nu)
        return params, {"mu": mu, "nu": nu, "count": count}, value

    return step


if __name__ == "__main__":
    exported = jax.export.export(jax.jit(make_step()))(*example_inputs())
    Path(sys.argv[1]).write_bytes(exported.serialize())
