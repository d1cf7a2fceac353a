"""The demo's model: a small causal transformer that knows nothing of sharding."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

LAYERS, WIDTH, HEADS, VOCABULARY, BATCH, LENGTH = 2, 128, 8, 256, 8, 32


def example_inputs() -> tuple[dict[str, Any], Any]:
    random = np.random.default_rng(0)

    def weight(rows: int, columns: int) -> Any:
        return random.normal(0, rows**-0.5, (rows, columns)).astype(np.float32)

    blocks = [
        {
            "attention": {name: weight(WIDTH, WIDTH) for name in ("query", "key", "value", "out")},
            "mlp": {"up": weight(WIDTH, 4 * WIDTH), "down": weight(4 * WIDTH, WIDTH)},
        }
        for _ in range(LAYERS)
    ]
    tokens = random.integers(VOCABULARY, size=(BATCH, LENGTH), dtype=np.int32)
    return {"embedding": weight(VOCABULARY, WIDTH), "blocks": blocks}, tokens


def transformer(params: dict[str, Any], tokens: jax.Array) -> jax.Array:
    x: jax.Array = params["embedding"][tokens]
    for index, block in enumerate(params["blocks"]):
        with jax.named_scope(f"block_{index}"):
            x += _attention(block["attention"], jax.nn.standardize(x))
            x += _mlp(block["mlp"], jax.nn.standardize(x))
    return jnp.dot(jax.nn.standardize(x), params["embedding"].T)


def _attention(params: dict[str, jax.Array], x: jax.Array) -> jax.Array:
    with jax.named_scope("attention"):
        names = ("query", "key", "value")
        query, key, value = ((x @ params[n]).reshape(BATCH, LENGTH, HEADS, -1) for n in names)
        mixed = jax.nn.dot_product_attention(query, key, value, is_causal=True)
        return mixed.reshape(x.shape) @ params["out"]


def _mlp(params: dict[str, jax.Array], x: jax.Array) -> jax.Array:
    with jax.named_scope("mlp"):
        with jax.named_scope("up"):
            hidden = x @ params["up"]
        with jax.named_scope("down"):
            return jax.nn.gelu(hidden) @ params["down"]
