"""A training step of one or two stacks of layers and a head."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import optax

import tenzr_mlir as tz
from generated.draw import Draw, short_repr
from generated.training import counted
from generated.training.blocks import EXPERTS
from generated.training.heads import Head, random_head
from generated.training.stacks import Stack, random_stack

OPTIMIZERS = {
    "none": None,  # the step returns the gradients
    "momentum": optax.sgd(0.1, 0.9),
    "adam": optax.chain(optax.clip_by_global_norm(1), optax.adamw(0.01, eps=1e-3)),
}


@dataclass(frozen=True)
class Model:
    stacks: tuple[Stack, ...] = (Stack(),)
    head: Head = Head()  # noqa: RUF009 (it is frozen)
    batch: int = 8
    length: int = 12
    width: int = 16
    hidden: int = 24
    vocabulary: int = 40
    dtype: str = "float32"
    generator: str = "threefry2x32"
    optimizer: str = "none"
    accumulations: int = 1
    """With several, the source itself has a scan over parts of the batch."""
    frozen_embedding: bool = False

    __repr__ = short_repr

    def under(self, policy):
        """Returns the same model with another checkpoint policy, where JAX allows one."""
        stacks = (s if "effect" in s.blocks else replace(s, policy=policy) for s in self.stacks)
        return replace(self, stacks=tuple(stacks))

    def resized(self, **sizes):
        return replace(self, **sizes)

    def traceable(self):
        """Returns the step and its abstract arguments."""
        if any({"kernel", "effect"} & {*stack.blocks} for stack in self.stacks):
            counted.library()
        return self.step, self._shapes()

    def export(self):
        step, shapes = self.traceable()
        return tz.export(step, *shapes, kernels=[counted.TARGET], donate_argnums=(0, 1))

    def step(self, params, state, tokens, labels, seed):
        key = jax.random.key(seed, impl=self.generator)
        differentiate = jax.value_and_grad(self.loss, has_aux=True)
        if self.accumulations == 1:
            outputs, gradients = differentiate(params, tokens, labels, key)
        else:

            def add(total, part):
                outputs, gradients = differentiate(params, *part)
                return jax.tree.map(jnp.add, total, gradients), outputs

            parts = [ids.reshape(self.accumulations, -1, self.length) for ids in (tokens, labels)]
            keys = jax.random.split(key, self.accumulations)
            zeros = jax.tree.map(jnp.zeros_like, params)
            gradients, outputs = jax.lax.scan(add, zeros, (*parts, keys))
        if self.optimizer == "none":
            return gradients, outputs
        updates, state = OPTIMIZERS[self.optimizer].update(gradients, state, params)
        return optax.apply_updates(params, updates), state, outputs

    def loss(self, params, tokens, labels, key):
        table = params["embedding"]
        table = jax.lax.stop_gradient(table) if self.frozen_embedding else table
        x = memory = 4 * table.astype(self.dtype)[tokens]
        mask = jnp.tri(self.length, dtype=bool) & (tokens % 8 > 0)[:, None, None]
        total, metrics = 0, []
        for number, (stack, weights) in enumerate(zip(self.stacks, params["stacks"], strict=True)):
            if number and "cross_attention" in stack.blocks:  # a decoder has inputs of its own
                x = 4 * table.astype(self.dtype)[jnp.roll(labels, 1, 1)]
            with jax.named_scope(f"stack_{number}"):
                x, loss, of_layers = stack.apply(x, weights, memory, mask, key)
            memory, total, metrics = x, total + loss, [*metrics, of_layers]
        loss, of_head = self.head.apply(x, params, labels, labels % 4 > 0)
        return total + loss, (metrics, of_head)

    def _shapes(self):
        def array(*shape, dtype=jnp.float32):
            return jax.ShapeDtypeStruct(shape, dtype)

        sizes = {"d": self.width, "f": self.hidden, "e": EXPERTS}
        params = {
            "embedding": array(self.vocabulary, self.width),
            "stacks": [stack.shapes(sizes) for stack in self.stacks],
        }
        if not self.head.tied:
            params["head"] = array(self.width, self.vocabulary)
        if self.head.bias:
            params["bias"] = array(self.vocabulary)
        optimizer = OPTIMIZERS[self.optimizer]
        state = jax.eval_shape(optimizer.init, params) if optimizer else ()
        ids = array(self.batch, self.length, dtype=jnp.int32)
        return params, state, ids, ids, array(dtype=jnp.uint32)


def random_model(seed):
    """Draws a model. Its sizes often coincide, so that no analysis can go by them."""
    draw = Draw(seed)
    stacks = [random_stack(draw) for _ in range(draw.choice((1, 1, 1, 2)))]
    if len(stacks) == 2 and draw.chance(0.6):
        stacks[1] = replace(stacks[1], blocks=(*stacks[1].blocks[:2], "cross_attention"))
    head = random_head(draw)
    return Model(
        stacks=tuple(stacks),
        head=head,
        batch=draw.choice((4, 8, 8, 16)),
        length=draw.choice((8, 12, 16)) + (head.shift != "none" and draw.chance(0.3)),
        width=draw.choice((8, 16)),
        hidden=draw.choice((8, 16, 24)),
        vocabulary=draw.choice((16, 40, 40, 48)),
        dtype=draw.choice(("float32",) * 4 + ("bfloat16",)),
        generator=draw.choice(("threefry2x32", "threefry2x32", "rbg", "unsafe_rbg")),
        optimizer=draw.choice(("none", *OPTIMIZERS)),
        accumulations=draw.choice((1,) * 7 + (2,)),
        frozen_embedding=not head.frozen and draw.chance(0.1),
    )
