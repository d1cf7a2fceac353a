"""Dropless mixtures of experts, in the spellings that models use."""

from dataclasses import dataclass
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from support import assert_close, normal

from tenzr_mlir.ir.ops import nested_ops

BATCH, LENGTH, WIDTH, HIDDEN, EXPERTS, LAYERS = 8, 6, 16, 32, 4, 2


def _mlp(rows, w, sizes, activation=jax.nn.silu):
    dot = partial(jax.lax.ragged_dot, group_sizes=sizes)
    return dot(activation(dot(rows, w["gate"])) * dot(rows, w["up"]), w["down"])


def _weighted(rows, gates):
    return (rows.reshape(*gates.shape, -1) * gates[..., None]).sum(1)


def divided_index(x, w, gates, chosen):
    order, sizes = jnp.argsort(chosen.ravel()), jnp.bincount(chosen.ravel(), length=len(w["up"]))
    return _weighted(_mlp(x[order // gates.shape[1]], w, sizes)[jnp.argsort(order)], gates)


@jax.custom_vjp
def _permuted(rows, order):
    return rows[order]


_permuted.defvjp(
    lambda rows, order: (rows[order], order),
    lambda order, cotangent: (cotangent[jnp.argsort(order)], None),
)


def custom_gradient(x, w, gates, chosen):
    """As in MaxText: repeated tokens, a permutation with its own gradient, and biases."""
    order = jnp.argsort(chosen.ravel())
    rows = _permuted(jnp.repeat(x, gates.shape[1], axis=0), order)
    experts = jnp.take(chosen.ravel(), order)
    rows = _mlp(rows, w, jnp.bincount(experts, length=len(w["up"]))) + w["bias"][experts]
    rows = _permuted(rows, jnp.argsort(order)).reshape(*gates.shape, -1)
    return jnp.einsum("tkd,tk->td", rows, gates)


def one_hots(x, w, gates, chosen):
    """As in tunix's Gemma: counts of one-hots, a fused first matrix, and a scale by `repeat`."""
    order, count = chosen.ravel().argsort(), len(w["up"])
    sizes = jax.nn.one_hot(chosen, count, dtype="int32").sum((0, 1))
    rows = x[jnp.repeat(jnp.arange(len(x)), gates.shape[1])[order], :]
    both = jax.lax.ragged_dot(rows, jnp.concatenate([w["gate"], w["up"]], -1), sizes)
    both = both.reshape(len(rows), 2, -1)
    hidden = jax.nn.gelu(both[:, 0], approximate=False) * both[:, 1]
    experts = jnp.repeat(jnp.arange(count), sizes, total_repeat_length=len(rows))
    rows = jax.lax.ragged_dot(hidden, w["down"], sizes) * w["bias"][:, 0][experts, None]
    return _weighted(rows[order.argsort()], gates)


def scatter_add(x, w, gates, chosen):
    """One sort carries the tokens' numbers and their gates along."""
    tokens = jnp.arange(chosen.size) // gates.shape[1]
    experts, tokens, gates = jax.lax.sort((chosen.ravel(), tokens, gates.ravel()), num_keys=1)
    sizes = jnp.zeros(len(w["up"]), "int32").at[experts].add(1)
    rows = _mlp(jnp.take(x, tokens, axis=0), w, sizes) * gates[:, None]
    rows = jnp.where(jnp.arange(len(rows))[:, None] < sizes.sum(), rows, 0)
    return jnp.zeros_like(x).at[tokens].add(rows)


def scatter_set(x, w, gates, chosen):
    order = jnp.argsort(chosen.ravel(), stable=False)
    sizes = jax.nn.one_hot(chosen.ravel(), len(w["up"])).sum(0).astype("int32")
    rows = _mlp(jnp.take_along_axis(x, order[:, None] // gates.shape[1], 0), w, sizes)
    rows *= gates[order // gates.shape[1], order % gates.shape[1]][:, None]
    return jnp.zeros_like(rows).at[order].set(rows).reshape(*gates.shape, -1).sum(1)


def choices_first(x, w, gates, chosen):
    """All first choices come before all second ones, and the inverse is a scatter."""
    order = jnp.argsort(chosen.T.ravel())
    inverse = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)))
    rows = _mlp(x[order % len(x)], w, jnp.bincount(chosen.ravel(), length=len(w["up"])))
    return (rows[inverse.reshape(-1, len(x))] * gates.T[..., None]).sum(0)


def padded(x, w, gates, chosen):
    """As in MaxText, each ragged dot gets whole tiles of rows."""
    order, sizes = jnp.argsort(chosen.ravel()), jnp.bincount(chosen.ravel(), length=len(w["up"]))

    def dot(rows, matrices):
        tiles = jnp.pad(rows, [(0, -len(rows) % 512), (0, 0)]).astype("float32")
        return jax.lax.ragged_dot(tiles, matrices.astype("float32"), sizes)[: len(rows)]

    rows = dot(jnp.tanh(dot(x[order // gates.shape[1]], w["up"])), w["down"]).astype(x.dtype)
    return _weighted(rows[jnp.argsort(order)], gates)


SPELLINGS = (divided_index, custom_gradient, one_hots, scatter_add, scatter_set, choices_first)


@dataclass(frozen=True)
class Mixture:
    """The gradient of a few layers, each with a shared expert beside the routed ones."""

    spelling: object = divided_index
    scanned: bool = True
    remat: bool = False
    top: int = 2
    balancing: str | None = "sequence"
    """Over what the load-balancing loss counts: each "sequence", or the "batch"."""
    dtype: str = "float32"
    layers: int = LAYERS
    unroll: int = 1
    length: int = LENGTH
    scale: float = 4
    """That of the input. Each layer squares it, so more layers need a smaller one."""

    def layer(self, x, w):
        w = jax.tree.map(lambda weight: weight.astype(self.dtype), w)
        tokens = x.reshape(-1, WIDTH)
        with jax.named_scope("router"):
            scores = jax.nn.softmax((tokens @ w["router"] + w["skew"]).astype("float32"))
            gates, chosen = jax.lax.top_k(scores, self.top)
        with jax.named_scope("experts"):
            mixed = self.spelling(tokens, w, gates.astype(self.dtype), chosen)
        with jax.named_scope("shared"):
            shared = jnp.tanh(x @ w["shared_up"]) @ w["shared_down"]
        groups = (len(x) if self.balancing == "sequence" else 1, -1, EXPERTS)
        load = jax.nn.one_hot(chosen, EXPERTS).sum(1).reshape(groups).mean(1)
        imbalance = (load * scores.reshape(groups).mean(1)).mean() if self.balancing else 0.0
        return x + shared + mixed.reshape(x.shape), imbalance

    def loss(self, params, x):
        layer = jax.checkpoint(self.layer) if self.remat else self.layer
        x, imbalance = x.astype(self.dtype), 0
        if self.scanned:
            x, each = jax.lax.scan(layer, x, params, unroll=self.unroll)
            imbalance = each.sum()
        for number, w in enumerate(() if self.scanned else params):
            with jax.named_scope(f"layer_{number}"):
                x, each = layer(x, w)
            imbalance += each
        return jnp.square(x.astype("float32")).mean() + imbalance

    def step(self, params, x):
        return jax.value_and_grad(self.loss)(params, x)

    def inputs(self, skew=(0, 0, 0, 0)):
        shapes = {
            "router": (WIDTH, EXPERTS),
            "gate": (EXPERTS, WIDTH, HIDDEN),
            "up": (EXPERTS, WIDTH, HIDDEN),
            "down": (EXPERTS, HIDDEN, WIDTH),
            "bias": (EXPERTS, WIDTH),
            "shared_up": (WIDTH, HIDDEN),
            "shared_down": (HIDDEN, WIDTH),
        }
        layers = [
            {name: normal(*shapes[name], seed=10 * layer + n) for n, name in enumerate(shapes)}
            | {"skew": np.float32(skew)}
            for layer in range(self.layers)
        ]
        params = jax.tree.map(lambda *each: np.stack(each), *layers) if self.scanned else layers
        return params, self.scale * normal(BATCH, self.length, WIDTH)

    def routings(self):
        """Balanced, with two experts that get nothing, and with one that every token chooses."""
        return [self.inputs(skew) for skew in ((0, 0, 0, 0), (0, -30, 0, -30), (0, 0, 30, 0))]

    def export(self, *platforms):
        return export_for(platforms, self.step, *self.inputs())


def export_for(platforms, function, *arguments):
    """An export for an accelerator may run on the CPU too."""
    checks = [jax.export.DisabledSafetyCheck.platform()]
    exporter = jax.export.export(jax.jit(function), platforms=platforms, disabled_checks=checks)
    return exporter(*arguments)


@cache
def inputs_and_results(model):
    source = jax.jit(model.step)
    return [(inputs, source(*inputs)) for inputs in model.routings()]


def assert_same_results(program, model):
    for inputs, expected in inputs_and_results(model):
        assert_close(program(*inputs), expected, 1e-4)


def sorted_lengths(program):
    """Returns how many rows each sort by expert has. A top-k sorts a matrix."""
    module = program.to_module()
    sorts = (op for op in nested_ops(module.operation) if op.name == "stablehlo.sort")
    return {op.results[0].type.shape[0] for op in sorts if op.results[0].type.rank == 1}
