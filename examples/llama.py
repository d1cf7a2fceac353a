"""Llama 3 for training and for serving, written for one device. Exporting it needs no weights.

python examples/llama.py llama70b.jaxexport
tenzr auto llama70b.jaxexport --mesh 64 --hardware h100 -o plan.toml
"""

import sys
from dataclasses import dataclass

import jax
import jax.numpy as jnp

import tenzr_mlir as tz

BF16, F32 = jnp.bfloat16, jnp.float32


@dataclass(frozen=True)
class Llama:
    """The defaults are the sizes of the 70B model. Its layers are stacked, and scanned."""

    layers: int = 80
    width: int = 8192
    heads: int = 64
    kv_heads: int = 8
    hidden: int = 28672
    vocabulary: int = 128256
    attention: str = "cudnn"
    """The implementation of `jax.nn.dot_product_attention` in training."""

    def init(self, key, dtype=F32):
        width, size = self.width, self.width // self.heads
        layer = {
            "query": (width, self.heads, size),
            "key": (width, self.kv_heads, size),
            "value": (width, self.kv_heads, size),
            "out": (self.heads, size, width),
            "gate": (width, self.hidden),
            "up": (width, self.hidden),
            "down": (self.hidden, width),
        }
        keys = iter(jax.random.split(key, len(layer) + 2))

        def random(*shape):
            return jax.random.normal(next(keys), shape, dtype) * 0.02

        norms = dict.fromkeys(("attention_norm", "mlp_norm"), jnp.ones((self.layers, width), dtype))
        return {
            "embedding": random(self.vocabulary, width),
            "layers": {name: random(self.layers, *shape) for name, shape in layer.items()} | norms,
            "norm": jnp.ones(width, dtype),
            "head": random(width, self.vocabulary),
        }

    def init_training(self, key):
        """Returns the weights, and Adam's two moments."""
        params = self.init(key)
        return params, dict.fromkeys(("mu", "nu"), jax.tree.map(jnp.zeros_like, params))

    def init_cache(self, batch, length):
        shape = self.layers, batch, length, self.kv_heads, self.width // self.heads
        return {"key": jnp.zeros(shape, BF16), "value": jnp.zeros(shape, BF16)}

    def train_step(self, params, moments, tokens, labels):
        loss, grads = jax.value_and_grad(self._loss)(params, tokens, labels)
        mu = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, moments["mu"], grads)
        nu = jax.tree.map(lambda v, g: 0.95 * v + 0.05 * g * g, moments["nu"], grads)
        params = jax.tree.map(lambda w, m, v: w - 1e-3 * m / (jnp.sqrt(v) + 1e-8), params, mu, nu)
        return params, {"mu": mu, "nu": nu}, loss

    def serve_step(self, params, cache, tokens, start):
        """Adds the tokens to the cache, from the position `start`, and picks the next ones."""
        positions = start + jnp.arange(tokens.shape[1])
        visible = positions[:, None] >= jnp.arange(cache["key"].shape[2])

        def layer(carry, inputs):
            (x, cache), (index, weights) = carry, inputs

            def attend(query, key, value):
                for name, new in (("key", key), ("value", value)):
                    at = index, 0, start, 0, 0
                    cache[name] = jax.lax.dynamic_update_slice(cache[name], new[None], at)
                seen = cache["key"][index], cache["value"][index]
                return jax.nn.dot_product_attention(query, *seen, mask=visible[None, None])

            return (_block(x, weights, positions, attend), cache), None

        x, stacked = params["embedding"][tokens], (jnp.arange(self.layers), params["layers"])
        (x, cache), _ = jax.lax.scan(layer, (x, cache), stacked)
        return cache, _logits(x[:, -1:], params).argmax(-1)

    def _loss(self, params, tokens, labels):
        def attend(*inputs):
            return jax.nn.dot_product_attention(
                *inputs, is_causal=True, implementation=self.attention
            )

        @jax.checkpoint
        def layer(x, weights):
            return _block(x, weights, jnp.arange(x.shape[1]), attend), None

        x, _ = jax.lax.scan(layer, params["embedding"].astype(BF16)[tokens], params["layers"])
        scores = jax.nn.log_softmax(_logits(x, params))
        return -(scores * jax.nn.one_hot(labels, self.vocabulary)).sum(-1).mean()


def _block(x, weights, positions, attend):
    def project(inputs, name, axes=1):
        return jnp.tensordot(inputs, weights[name].astype(BF16), axes)

    with jax.named_scope("attention"):
        normed = _rms_norm(x, weights["attention_norm"])
        query, key = (_rotate(project(normed, name), positions) for name in ("query", "key"))
        x += project(attend(query, key, project(normed, "value")), "out", axes=2)
    with jax.named_scope("mlp"):
        normed = _rms_norm(x, weights["mlp_norm"])
        return x + project(jax.nn.silu(project(normed, "gate")) * project(normed, "up"), "down")


def _logits(x, params):
    with jax.named_scope("head"):
        return (_rms_norm(x, params["norm"]) @ params["head"].astype(BF16)).astype(F32)


def _rms_norm(x, scale):
    x = x.astype(F32)
    return (x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-5) * scale).astype(BF16)


def _rotate(x, positions):
    first, second = jnp.split(x.astype(F32), 2, axis=-1)
    angles = positions[:, None, None] * 5e5 ** -jnp.linspace(0, 1, first.shape[-1], endpoint=False)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    rotated = first * cos - second * sin, second * cos + first * sin
    return jnp.concatenate(rotated, -1).astype(BF16)


if __name__ == "__main__":
    model = Llama()
    state = jax.eval_shape(model.init_training, jax.random.key(0))
    ids = jax.ShapeDtypeStruct((512, 4096), "int32")
    program = tz.export(model.train_step, *state, ids, ids, hardware="h100", donate_argnums=(0, 1))
    program.save(sys.argv[1])
