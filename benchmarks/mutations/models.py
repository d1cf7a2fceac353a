"""Small models of several kinds, each with its inputs and its tensor-parallel rules."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

BATCH, LENGTH, WIDTH, HEADS, VOCABULARY, EXPERTS = 16, 8, 32, 4, 128, 4


class Model(NamedTuple):
    params: dict
    batch: dict
    losses: Callable
    """Takes the parameters and the batch, and returns the loss of each example."""
    tensor_rules: dict


def weight(random, *shape, fan_in=None):
    return random.normal(0, (fan_in or shape[-2]) ** -0.5, shape).astype(np.float32)


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy(
        logits.astype("float32"), jax.nn.one_hot(labels, logits.shape[-1])
    )


def mlp(random):
    def losses(params, batch):
        hidden = jax.nn.relu(batch["x"].astype(params["up"].dtype) @ params["up"] + params["bias"])
        hidden = jnp.tanh(hidden @ params["down"])
        return cross_entropy(hidden @ params["head"], batch["labels"])

    params = {
        "up": weight(random, WIDTH, 4 * WIDTH),
        "bias": np.zeros(4 * WIDTH, np.float32),
        "down": weight(random, 4 * WIDTH, WIDTH),
        "head": weight(random, WIDTH, VOCABULARY),
    }
    batch = {
        "x": weight(random, BATCH, WIDTH, fan_in=1),
        "labels": random.integers(VOCABULARY, size=BATCH, dtype=np.int32),
    }
    rules = {"params/{up,head}": [None, "model"], "params/down": ["model"]}
    return Model(params, batch, losses, rules)


def conv(random):
    def losses(params, batch):
        x = batch["x"].astype(params["up"].dtype)
        for name in ("up", "down"):
            layout = ("NHWC", "HWIO", "NHWC")
            x = jax.lax.conv_general_dilated(x, params[name], (1, 1), "SAME", None, None, layout)
            x = jax.nn.relu(x)
        return cross_entropy(x.mean((1, 2)) @ params["head"], batch["labels"])

    params = {
        "up": weight(random, 3, 3, 4, 16, fan_in=36),
        "down": weight(random, 3, 3, 16, 16, fan_in=144),
        "head": weight(random, 16, 16),
    }
    batch = {
        "x": weight(random, BATCH, 4, 4, 4, fan_in=1),
        "labels": random.integers(16, size=BATCH, dtype=np.int32),
    }
    rules = {"params/up": [..., "model"], "params/down": [None, None, "model"]}
    return Model(params, batch, losses, rules)


def norm(x, gain):
    return jax.nn.standardize(x.astype("float32")).astype(x.dtype) * gain


def attend(query, key, value, mask):
    query, key, value = (a.reshape(*a.shape[:2], HEADS, -1) for a in (query, key, value))
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key).astype("float32") * query.shape[-1] ** -0.5
    weights = jax.nn.softmax(jnp.where(mask, scores, -1e9)).astype(value.dtype)
    return jnp.einsum("bhqk,bkhd->bqhd", weights, value).reshape(*query.shape[:2], -1)


def dense(x, layer):
    return jax.nn.gelu(x @ layer["up"]) @ layer["down"]


def experts(x, layer):
    gates, chosen = jax.lax.top_k(jax.nn.softmax(x @ layer["router"]), 2)
    gates = (jax.nn.one_hot(chosen, EXPERTS, dtype=x.dtype) * gates[..., None]).sum(-2)
    hidden = jax.nn.gelu(jnp.einsum("bsd,edf->bsef", x, layer["up"])) * gates[..., None]
    return jnp.einsum("bsef,efd->bsd", hidden, layer["down"])


def transformer_params(random, layers, has_experts=False):
    stack = (layers, EXPERTS) if has_experts else (layers,)
    stacked = {
        name: weight(random, layers, WIDTH, WIDTH) for name in ("query", "key", "value", "out")
    } | {
        "gain": np.ones((layers, WIDTH), np.float32),
        "key_bias": np.zeros((layers, WIDTH), np.float32),  # its gradient is 0 but for rounding
        "up": weight(random, *stack, WIDTH, 2 * WIDTH),
        "down": weight(random, *stack, 2 * WIDTH, WIDTH),
    }
    if has_experts:
        stacked["router"] = weight(random, layers, WIDTH, EXPERTS)
    return {
        "embedding": weight(random, VOCABULARY, WIDTH, fan_in=1),
        "layers": stacked,
        "gain": np.ones(WIDTH, np.float32),
        "head": weight(random, WIDTH, VOCABULARY),
    }


TRANSFORMER_RULES = {
    "params/**/{query,key,value,up,head}": [..., "model"],
    "params/**/{out,down,embedding}": [..., "model", None],
}


def transformer(random, layers=2, is_scanned=True, has_experts=False):
    def losses(params, batch):
        segments, positions = batch["segments"], jnp.arange(LENGTH)
        mask = (segments[:, None, :, None] == segments[:, None, None]) & np.tri(LENGTH, dtype=bool)

        def block(x, layer):
            normed = norm(x, layer["gain"])
            query, key, value = (normed @ layer[name] for name in ("query", "key", "value"))
            x = x + attend(query, key + layer["key_bias"], value, mask) @ layer["out"]
            return x + (experts if has_experts else dense)(norm(x, 1), layer), None

        x = params["embedding"][batch["tokens"][:, :-1]]
        if is_scanned:
            x, _ = jax.lax.scan(jax.checkpoint(block), x, params["layers"])
        else:
            for layer in params["layers"]:
                x, _ = block(x, layer)
        logits = norm(x, params["gain"]) @ params["head"]
        counts = positions < batch["lengths"][:, None]
        return (cross_entropy(logits, batch["tokens"][:, 1:]) * counts).mean(1)

    params = transformer_params(random, layers, has_experts)
    if not is_scanned:
        stacked = params["layers"]
        params["layers"] = [{name: stacked[name][n] for name in stacked} for n in range(layers)]
    batch = {
        "tokens": random.integers(VOCABULARY, size=(BATCH, LENGTH + 1), dtype=np.int32),
        "segments": np.sort(random.integers(1, 3, (BATCH, LENGTH), np.int32)),
        "lengths": random.integers(LENGTH // 2, LENGTH + 1, BATCH, np.int32),
    }
    return Model(params, batch, losses, TRANSFORMER_RULES)


MODELS = {
    "mlp": mlp,
    "conv": conv,
    "unrolled": partial(transformer, is_scanned=False),
    "scanned": partial(transformer, layers=4),
    "moe": partial(transformer, has_experts=True),
}
