"""A Llama as it is trained and served on GPUs: in bf16, with Adam's state in f32."""

from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import tenzr_mlir as tz

BF16, F32 = jnp.bfloat16, jnp.float32
DATA, MODEL = "data", "model"


@dataclass(frozen=True)
class Llama:
    """The defaults are the sizes of Llama 3 8B. `data` and `model` are the sizes of the mesh."""

    layers: int = 32
    width: int = 4096
    heads: int = 32
    kv_heads: int = 8
    hidden: int = 14336
    vocabulary: int = 128256
    batch: int = 8
    length: int = 2048
    data: int = 1
    model: int = 1
    scanned: bool = True
    remat: bool = True
    fsdp: bool = True
    sequence_parallel: bool = False
    constrained: bool = True
    """Whether the source constrains activations, or shards only the arguments."""
    decodes: bool = False
    uses_cudnn: bool = False
    zero: bool = False
    """Whether Adam's state is split along `data` even if the weights are not, as in ZeRO-1."""
    microbatches: int = 1
    """With several, gradients are accumulated in the source."""
    experts: int = 0
    """With some, the MLP is a mixture of experts with GShard's dispatch, and picks two a token."""
    expert_parallel: bool = False
    """Whether `data` splits the experts, and not each one's rows."""

    @property
    def mesh(self):
        return AbstractMesh((self.data, self.model), (DATA, MODEL), (AxisType.Auto,) * 2)

    def export(self, platform="cuda"):
        step, arguments, donated = self._decoding() if self.decodes else self._training()
        state = jax.tree.map(lambda each: each.sharding, [arguments[n] for n in donated])
        jitted = jax.jit(step, donate_argnums=donated, out_shardings=(*state, self._on()))
        if self.uses_cudnn:
            return tz.export(jitted, *arguments, hardware="h100").to_exported()
        return jax.export.export(jitted, platforms=[platform])(*arguments)

    def recipes(self, devices):
        """Yields the published ways to shard this step, by name, with each tensor parallelism."""
        for tensor in (1, 2, 4, 8):
            if self.batch % (data := devices // tensor):
                continue
            base, name = replace(self, data=data, model=tensor), f"{data} x tensor {tensor}"
            if self.decodes:
                yield f"data {name}", base
                continue
            if self.batch > 8 * devices:  # far too much for one pass
                for rows in (2, 4, 8) if tensor == 1 else (8,) * (tensor == 2):
                    count = self.batch // data // rows
                    yield f"FSDP {name}, {count} microbatches", replace(base, microbatches=count)
                continue
            yield f"FSDP {name}", base
            if tensor > 1:
                yield f"FSDP {data} x sequence {tensor}", replace(base, sequence_parallel=True)
            if data > 1 and tensor <= 2:
                yield f"ZeRO-1 {name}", replace(base, fsdp=False, zero=True)
            if data > 1 and self.experts and self.experts % data == 0:
                yield f"experts {name}", replace(base, expert_parallel=True)

    def _on(self, *axes):
        return NamedSharding(self.mesh, P(*axes)) if self.mesh.size > 1 else None

    def _array(self, shape, dtype, *axes):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self._on(*axes))

    def _constrain(self, x, *axes):
        is_wanted = self.constrained and self.mesh.size > 1
        return jax.lax.with_sharding_constraint(x, self._on(*axes)) if is_wanted else x

    def _weights(self, dtype, is_split=False):
        width, size = self.width, self.width // self.heads
        rows = DATA if self.fsdp or is_split else None
        layer = {
            "attention_norm": ((width,),),
            "query": ((width, self.heads, size), rows, MODEL),
            "key": ((width, self.kv_heads, size), rows, MODEL),
            "value": ((width, self.kv_heads, size), rows, MODEL),
            "out": ((self.heads, size, width), MODEL, None, rows),
            "mlp_norm": ((width,),),
            "gate": ((width, self.hidden), rows, MODEL),
            "up": ((width, self.hidden), rows, MODEL),
            "down": ((self.hidden, width), MODEL, rows),
        }
        if self.experts:
            first = DATA if self.expert_parallel else None
            for name in ("gate", "up", "down"):
                shape, *axes = layer[name]
                axes = [None if axis == first else axis for axis in axes]
                layer[name] = ((self.experts, *shape), first, *axes)
            layer["router"] = ((width, self.experts),)
        one = {name: self._array(shape, dtype, *axes) for name, (shape, *axes) in layer.items()}
        stacked = {
            name: self._array((self.layers, *shape), dtype, None, *axes)
            for name, (shape, *axes) in layer.items()
        }
        return {
            "embedding": self._array((self.vocabulary, width), dtype, MODEL, rows),
            "layers": stacked if self.scanned else [one] * self.layers,
            "norm": self._array((width,), dtype),
            "head": self._array((width, self.vocabulary), dtype, rows, MODEL),
        }

    def _residual(self, x):
        return self._constrain(x, DATA, MODEL if self.sequence_parallel else None)

    def _normed(self, x, scale):
        x = x.astype(F32)
        x = x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-5) * scale
        return self._constrain(x.astype(BF16), DATA)

    def _fused_attention(self, *inputs):
        attend = partial(jax.nn.dot_product_attention, is_causal=True, implementation="cudnn")
        if self.mesh.size > 1:
            spec = P(DATA, None, MODEL)
            options = {"in_specs": spec, "out_specs": spec, "check_vma": False}
            attend = jax.shard_map(attend, mesh=self.mesh, **options)
        return attend(*inputs)

    def _attend(self, query, key, value, positions):
        if self.uses_cudnn:
            return self._fused_attention(query, key, value)
        grouped = query.reshape(*query.shape[:2], self.kv_heads, -1, query.shape[-1])
        scores = jnp.einsum("bskgd,btkd->bkgst", grouped, key) * query.shape[-1] ** -0.5
        scores = jnp.where(positions[:, None] >= jnp.arange(key.shape[1]), scores, -1e9)
        weights = jax.nn.softmax(scores.astype(F32)).astype(BF16)
        return jnp.einsum("bkgst,btkd->bskgd", weights, value).reshape(query.shape)

    def _layer(self, x, weights, positions, cache=None):
        def project(inputs, name):
            wide = jnp.tensordot(inputs, weights[name].astype(BF16), 1)
            return self._constrain(wide, DATA, None, MODEL)

        with jax.named_scope("attention"):
            inputs = self._normed(x, weights["attention_norm"])
            query, key = (_rotated(project(inputs, name), positions) for name in ("query", "key"))
            value = project(inputs, "value")
            if cache is not None:
                key, value = cache = tuple(
                    jax.lax.dynamic_update_slice_in_dim(old, new, positions[0], axis=1)
                    for old, new in zip(cache, (key, value), strict=True)
                )
            context = self._attend(query, key, value, positions)
            x = self._residual(x + jnp.tensordot(context, weights["out"].astype(BF16), 2))
        with jax.named_scope("mlp"):
            inputs = self._normed(x, weights["mlp_norm"])
            if self.experts:
                return self._residual(x + self._mixture(inputs, weights)), cache
            hidden = jax.nn.silu(project(inputs, "gate")) * project(inputs, "up")
            return self._residual(x + hidden @ weights["down"].astype(BF16)), cache

    def _mixture(self, x, weights):
        capacity = 2 * self.length // self.experts
        gates = jax.nn.softmax(self._constrain(x @ weights["router"].astype(BF16), DATA))
        _, best = jax.lax.top_k(jax.lax.stop_gradient(gates), 2)
        chosen = jax.nn.one_hot(best, self.experts, dtype=jnp.int32).sum(2)
        # Without a GPU, XLA compiles a cumsum as a loop over the tokens.
        slots = (jnp.tri(self.length) @ chosen).astype(jnp.int32) * chosen - 1
        dispatch = self._constrain(jax.nn.one_hot(slots, capacity, dtype=BF16), DATA)
        at_experts = (DATA, None) if self.expert_parallel else (None, DATA)

        def product(inputs, name, last):
            made = jnp.einsum("egci,eio->egco", inputs, weights[name].astype(BF16))
            return self._constrain(made, *at_experts, None, last)

        x = self._constrain(jnp.einsum("gsec,gsd->egcd", dispatch, x), None, DATA)
        x = self._constrain(x, *at_experts)
        x = product(jax.nn.silu(product(x, "gate", MODEL)) * product(x, "up", MODEL), "down", None)
        x = self._constrain(x, None, DATA)
        return jnp.einsum("gsec,egcd->gsd", dispatch * gates[..., None], x)

    def _logits(self, weights, tokens, positions, caches=None):
        def layer(x, inputs):
            return self._layer(x, inputs[0], positions, inputs[1])

        if self.remat and not self.decodes:
            layer = jax.checkpoint(layer, prevent_cse=not self.scanned)
        x = self._residual(weights["embedding"].astype(BF16)[tokens])
        if self.scanned:
            x, caches = jax.lax.scan(layer, x, (weights["layers"], caches))
        else:
            caches = list(caches or [None] * self.layers)
            for index, each in enumerate(weights["layers"]):
                x, caches[index] = layer(x, (each, caches[index]))
        logits = self._normed(x, weights["norm"]) @ weights["head"].astype(BF16)
        return self._constrain(logits, DATA, None, MODEL).astype(F32), caches

    def _training(self):
        def loss(weights, tokens, targets):
            logits, _ = self._logits(weights, tokens, jnp.arange(self.length))
            wanted = jax.nn.one_hot(targets, self.vocabulary)
            return -(jax.nn.log_softmax(logits) * wanted).sum(-1).mean()

        def accumulated(weights, *batch):
            def add(total, ids):
                ids = (self._constrain(each, DATA) for each in ids)
                return jax.tree.map(jnp.add, total, jax.value_and_grad(loss)(weights, *ids)), None

            count, zeros = self.microbatches, (0.0, jax.tree.map(jnp.zeros_like, weights))
            parts = [each.reshape(-1, count, self.length).swapaxes(0, 1) for each in batch]
            return jax.tree.map(lambda each: each / count, jax.lax.scan(add, zeros, parts)[0])

        def step(weights, mean, variance, tokens, targets):
            differentiate = accumulated if self.microbatches > 1 else jax.value_and_grad(loss)
            value, gradient = differentiate(weights, tokens, targets)
            mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, mean, gradient)
            variance = jax.tree.map(lambda v, g: 0.95 * v + 0.05 * g * g, variance, gradient)
            weights = jax.tree.map(
                lambda w, m, v: w - 3e-4 * m / (jnp.sqrt(v) + 1e-8), weights, mean, variance
            )
            return weights, mean, variance, value

        state, ids = self._weights(F32), self._array((self.batch, self.length), jnp.int32, DATA)
        moments = self._weights(F32, is_split=self.zero)
        return step, (state, moments, moments, ids, ids), (0, 1, 2)

    def _decoding(self):
        def step(weights, caches, tokens, position):
            logits, caches = self._logits(weights, tokens, position[None], caches)
            return caches, logits.argmax(-1)

        shape = self.batch, self.length, self.kv_heads, self.width // self.heads
        if self.scanned:
            caches = (self._array((self.layers, *shape), BF16, None, DATA, None, MODEL),) * 2
        else:
            caches = [(self._array(shape, BF16, DATA, None, MODEL),) * 2] * self.layers
        tokens, position = self._array((self.batch, 1), jnp.int32, DATA), self._array((), jnp.int32)
        return step, (self._weights(BF16), caches, tokens, position), (1,)


def _rotated(x, positions):
    """Rotary position embedding."""
    first, second = jnp.split(x.astype(F32), 2, axis=-1)
    angles = positions[:, None, None] * 5e5 ** -jnp.linspace(0, 1, first.shape[-1], endpoint=False)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(
        BF16
    )
