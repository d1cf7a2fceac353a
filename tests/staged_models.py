"""Steps with scanned layers, for the tests of pipelines."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from support import normal

import tenzr_mlir as tz

LENGTH, WIDTH, HIDDEN, VOCABULARY = 4, 8, 16, 12


@dataclass(frozen=True)
class Decoder:
    """A tied embedding, dropout, a mask, a rate for each layer, an auxiliary loss and clipping."""

    layers: int = 4
    batch: int = 16
    dtype: str = "float32"
    is_adapted: bool = False
    """Whether only a low-rank adapter of each layer is trained, as in LoRA."""

    def inputs(self):
        shapes = {"up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH), "a": (WIDTH, 2), "b": (2, WIDTH)}
        layers = {name: normal(self.layers, *shape) for name, shape in shapes.items()}
        ids = np.random.default_rng(0).integers(0, VOCABULARY, (2, self.batch, LENGTH), np.int32)
        params = {"embedding": normal(VOCABULARY, WIDTH), "layers": layers}
        return params, *ids, np.array([0, 1], np.uint32)

    def loss(self, params, tokens, labels, key):
        mask = jnp.tri(LENGTH, dtype=bool) & ((tokens > 0)[:, None] | jnp.eye(LENGTH, dtype=bool))

        def layer(x, inputs):
            weights, rate, key = inputs
            weights = {name: w.astype(x.dtype) for name, w in weights.items()}
            scores = jnp.where(mask, x @ x.mT, -1e9)
            # The norm makes NaN of the zeros that an idle stage works on.
            normed = x / jnp.linalg.norm(x, axis=-1, keepdims=True)
            hidden = jnp.tanh(jax.nn.softmax(scores) @ normed @ weights["up"])
            kept = jnp.where(jax.random.bernoulli(key, 1 - rate, hidden.shape), hidden, 0)
            x += kept @ weights["down"] + x @ weights["a"] @ weights["b"]
            return x, jnp.square(hidden.astype(float)).mean()

        table = params["embedding"].astype(self.dtype)
        each = (
            params["layers"],
            jnp.linspace(0, 0.3, self.layers),
            jax.random.split(key, self.layers),
        )
        x, penalties = jax.lax.scan(layer, table[tokens], each)
        scores = jax.nn.log_softmax((x @ table.T).astype(float))
        losses = -jnp.take_along_axis(scores, labels[..., None], -1)[..., 0]
        mean = (losses * (labels > 0)).sum() / (labels > 0).sum()
        return mean + penalties.mean(), (losses.mean(1), penalties)

    def step(self, params, tokens, labels, key):
        def loss(params):
            if self.is_adapted:
                adapters = {name: params["layers"][name] for name in "ab"}
                params = jax.lax.stop_gradient(params)
                params["layers"] |= adapters
            return self.loss(params, tokens, labels, key)

        metrics, gradient = jax.value_and_grad(loss, has_aux=True)(params)
        norm = jnp.sqrt(sum(jnp.vdot(g, g) for g in jax.tree.leaves(gradient)))
        return jax.tree.map(lambda w, g: w - g / jnp.maximum(norm, 1), params, gradient), metrics

    def export(self):
        return tz.export(self.step, *self.inputs())


def staged(mesh, count, interleave=1, args=None, batch="{tokens,labels}", **tables):
    """Returns a plan with stages along "stage", and the batch along any axis "data"."""
    rules = {"params/layers/**": ["stage"]} if args is None else args
    return tz.Plan(
        mesh,
        rules | ({batch: ["data"]} if "data" in mesh else {}),
        microbatches=tz.Microbatches(count, batch),
        pipeline=tz.Pipeline("stage", interleave),
        **tables,
    )


def train(step, params, *batch):
    losses = []
    for _ in range(4):
        params, (loss, _) = step(params, *batch)
        losses.append(float(loss))
    return losses
