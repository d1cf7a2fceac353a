"""Steps that fit one GPU of 80 GB. Each returns its new state first, as `on_device.py` expects."""

from functools import partial

import jax
import jax.numpy as jnp
from gpu.llama import Llama

import tenzr_mlir as tz

BF16, F32 = jnp.bfloat16, jnp.float32
array = jax.ShapeDtypeStruct


def exported(step, *shapes):
    return tz.export(step, *shapes, hardware="h100", donate_argnums=0)


def descent(loss):
    def step(weights, *batch):
        value, gradient = jax.value_and_grad(loss)(weights, *batch)
        return jax.tree.map(lambda w, g: w - 1e-4 * g, weights, gradient), value

    return step


def llama(**sizes):
    return tz.load(Llama(**sizes).export())


def stencil(*shape):
    """Ten steps of the heat equation, with periodic boundaries."""

    def diffuse(_, u):
        around = sum(jnp.roll(u, by, axis) for axis in range(u.ndim) for by in (-1, 1))
        return u + 0.1 * (around - 2 * u.ndim * u)

    return exported(lambda u: jax.lax.fori_loop(0, 10, diffuse, u), array(shape, F32))


def conv_net(batch, side, widths):
    """Trains residual blocks of 3x3 convolutions with batch norm, in bf16."""

    def layer(x, kernel, stride=1):
        numbers = ("NHWC", "HWIO", "NHWC")
        x = jax.lax.conv_general_dilated(
            x, kernel.astype(BF16), (stride, stride), "SAME", dimension_numbers=numbers
        )
        return jax.nn.relu(jax.nn.standardize(x.astype(F32), (0, 1, 2))).astype(BF16)

    def loss(weights, x, labels):
        for down, first, second in weights["stages"]:
            x = layer(x, down, 2)
            x += layer(layer(x, first), second)
        logits = x.astype(F32).mean((1, 2)) @ weights["head"]
        return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(labels, 1000)).sum(-1).mean()

    stages = [
        [array((3, 3, inputs, width), F32) for inputs in (before, width, width)]
        for before, width in zip((8, *widths), widths, strict=False)
    ]
    weights = {"stages": stages, "head": array((widths[-1], 1000), F32)}
    images, labels = array((batch, side, side, 8), BF16), array((batch,), jnp.int32)
    return exported(descent(loss), weights, images, labels)


def experts(tokens, width, hidden, count, layers=4):
    """Trains layers that route each token to two experts, each of which has a fixed capacity."""
    capacity = 2 * tokens // count * 5 // 4

    def layer(x, weights):
        normed = jax.nn.standardize(x.astype(F32)).astype(BF16)
        gates, chosen = jax.lax.top_k(jax.nn.softmax(normed @ weights["router"].astype(BF16)), 2)
        wanted = jax.nn.one_hot(chosen.ravel(), count, dtype=jnp.int32)
        slots = ((wanted.cumsum(0) - 1) * wanted).sum(-1).reshape(chosen.shape)
        routed = jnp.zeros((count, capacity, width), BF16).at[chosen, slots].add(normed[:, None])
        wide = jax.nn.gelu(routed @ weights["up"].astype(BF16))
        answers = (wide @ weights["down"].astype(BF16)).at[chosen, slots].get(fill_value=0)
        return x + (answers * gates[..., None]).sum(1), None

    def loss(weights, x):
        return jnp.square(jax.lax.scan(layer, x, weights)[0].astype(F32)).mean()

    weights = {
        "router": array((layers, width, count), F32),
        "up": array((layers, count, width, hidden), F32),
        "down": array((layers, count, hidden, width), F32),
    }
    return exported(descent(loss), weights, array((tokens, width), BF16))


def mlp(batch, width, precision=None, layers=4):
    """Trains dense layers in f32, which a GPU multiplies in TF32 unless `precision` forbids it."""

    def loss(weights, x):
        for each in weights:
            x = jnp.tanh(jnp.dot(x, each, precision=precision))
        return jnp.square(x).mean()

    weights = [array((width, width), F32)] * layers
    return exported(descent(loss), weights, array((batch, width), F32))


_1B = {"layers": 16, "width": 2048, "hidden": 8192, "heads": 16, "vocabulary": 32000}
_150M = {"layers": 12, "width": 768, "hidden": 3072, "heads": 12, "kv_heads": 4}
_3B = {"layers": 28, "width": 3072, "hidden": 8192, "heads": 24}
_train = partial(partial, llama, batch=4)
_decode = partial(partial, llama, decodes=True)

STEPS = {
    "Llama 1B, scanned": _train(**_1B),
    "Llama 1B, scanned, cuDNN": _train(**_1B, uses_cudnn=True),
    "4 layers of Llama 8B, unrolled": _train(layers=4, scanned=False, vocabulary=32000),
    "4 layers of Llama 8B, unrolled, cuDNN, no remat": _train(
        layers=4, scanned=False, uses_cudnn=True, remat=False
    ),
    "Decoding Llama 8B, unrolled, batch 1": _decode(scanned=False, batch=1),
    "Decoding Llama 8B, unrolled, batch 64": _decode(scanned=False, batch=64),
    "Decoding Llama 8B, scanned, batch 1": _decode(batch=1),
    "Stencil, 2D": partial(stencil, 16384, 16384),
    "Conv net, 224 pixels": partial(conv_net, 128, 224, (64, 128, 256, 512)),
    "8 experts": partial(experts, 16384, 2048, 4096, 8),
    "MLP in f32": partial(mlp, 8192, 8192),
    "MLP in f32, highest precision": partial(mlp, 4096, 4096, "highest"),
    "Llama 150M, scanned, cuDNN": _train(
        **_150M, vocabulary=50304, batch=32, length=1024, uses_cudnn=True
    ),
    "8 layers of Llama 3B, scanned, 4,096 tokens": _train(
        **_3B | {"layers": 8}, batch=2, length=4096
    ),
    "Decoding Llama 3B, unrolled, batch 1": _decode(**_3B, scanned=False, batch=1, length=8192),
    "Decoding Llama 3B, scanned, batch 64": _decode(**_3B, batch=64, length=1024),
    "Stencil, 3D": partial(stencil, 512, 768, 768),
    "Conv net, 64 pixels": partial(conv_net, 512, 64, (128, 384, 768)),
    "32 experts": partial(experts, 32768, 1024, 2048, 32),
    "Narrow MLP in f32, highest precision": partial(mlp, 16384, 2048, "highest", 6),
}
"""Each makes a `Program`."""
