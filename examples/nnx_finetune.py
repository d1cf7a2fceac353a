"""Fine-tunes a Flax NNX model from an Orbax checkpoint under a plan, then resumes on fewer devices.

pip install flax optax orbax-checkpoint
JAX_PLATFORMS=cpu JAX_NUM_CPU_DEVICES=8 python examples/nnx_finetune.py NEW_FOLDER

The model and its step are written for one device. Each array is read from the checkpoint straight
into its shards, so no device ever holds the whole model. For a model of your own, replace `Model`,
`write_pretrained` and `batch_for`.
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx

import tenzr_mlir as tz

LAYERS, WIDTH, HEADS, VOCABULARY = 2, 128, 4, 256
BATCH, LENGTH = 16, 32
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1), optax.adamw(1e-3))
DONATED = ("model", "optimizer")
# The weights and Adam's two moments take 5.3 MiB, so no device can hold them whole. For a real
# model, leave the limit out: it is then the hardware's memory.
MEMORY_LIMIT = "5MiB"
TEXT = (
    b"A mesh arranges devices along named axes. A sharding says which axes split each dimension of "
    b"a tensor. A good plan keeps every device busy, and sends few bytes between them. "
)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.attention_norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(
            HEADS, WIDTH, use_bias=False, decode=False, rngs=rngs
        )
        self.mlp_norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, use_bias=False, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, use_bias=False, rngs=rngs)

    def __call__(self, x):
        x += self.attention(
            self.attention_norm(x), mask=jnp.tri(x.shape[1], dtype=bool)[None, None]
        )
        return x + self.down(nnx.gelu(self.up(self.mlp_norm(x))))


class Model(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.blocks = nnx.List([Block(rngs) for _ in range(LAYERS)])
        self.norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.head = nnx.Linear(WIDTH, VOCABULARY, use_bias=False, rngs=rngs)

    def __call__(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def new_optimizer(model):
    return nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param)


def train_step(model, optimizer, tokens):
    def loss(model):
        logits = model(tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    value, gradient = nnx.value_and_grad(loss)(model)
    optimizer.update(model, gradient)
    return value


def batch_for(step):
    """A batch depends only on the step's number, so a resumed run reads on where it stopped."""
    starts = np.random.default_rng(step).integers(len(TEXT) - LENGTH, size=(BATCH, 1))
    return np.frombuffer(TEXT, np.uint8)[starts + np.arange(LENGTH + 1)].astype(np.int32)


def save(path, objects):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, nnx.state(objects))


def restore(path, abstract, shardings):
    """Returns NNX objects like the `abstract` ones, whose arrays are read into the `shardings`."""

    def placed(array, sharding):
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

    graph, wanted = nnx.split(jax.tree.map(placed, abstract, shardings))
    with ocp.StandardCheckpointer() as checkpointer:
        return nnx.merge(graph, checkpointer.restore(path, wanted))


def write_pretrained(path):
    """Stands in for a published checkpoint, which has the weights and no optimizer."""
    save(path, Model(nnx.Rngs(0)))


def planned_step(devices):
    """Returns the sharded step, its plan, and its abstract arguments. It needs no weights."""
    model = nnx.eval_shape(lambda: Model(nnx.Rngs(0)))
    shapes = model, nnx.eval_shape(new_optimizer, model), batch_for(0)
    # The plan is for H100s. Virtual CPU devices run it just the same.
    program = tz.export(train_step, *shapes, donate_argnames=DONATED)
    plan = tz.autoshard(program, devices, MEMORY_LIMIT, "h100", compiler="none")
    return tz.jit(train_step, plan, donate_argnames=DONATED), plan, shapes


def train(step, model, optimizer, steps):
    """The step updates the model and the optimizer in place, as it does under `nnx.jit`."""
    first = int(optimizer.step[...])
    return [float(step(model, optimizer, batch_for(n))) for n in range(first, first + steps)]


def main(folder, steps=3):
    """Returns the first plan, the share of the state on one device, and the losses of both runs."""
    pretrained, tuned = folder.absolute() / "pretrained", folder.absolute() / "tuned"
    write_pretrained(pretrained)

    step, plan, shapes = planned_step(8)
    of_model, of_optimizer, _ = step.program(*shapes).in_shardings()
    model = restore(pretrained, shapes[0], of_model)
    optimizer = jax.jit(new_optimizer, out_shardings=of_optimizer)(model)
    losses = train(step, model, optimizer, steps)
    state = jax.tree.leaves((model, optimizer))
    share = sum(a.addressable_shards[0].data.nbytes for a in state) / sum(a.nbytes for a in state)
    save(tuned, (model, optimizer))

    # The checkpoint does not depend on the plan, so the job can go on with half the devices.
    step, _, shapes = planned_step(4)
    model, optimizer = restore(tuned, shapes[:2], step.program(*shapes).in_shardings()[:2])
    return plan, share, losses + train(step, model, optimizer, steps)


if __name__ == "__main__":
    plan, share, losses = main(Path(sys.argv[1]))
    print(
        f"{plan.dumps()}\nEach of 8 devices holds {share:.0%} of the weights and of Adam's state."
    )
    model = Model(nnx.Rngs(0))
    whole = train(nnx.jit(train_step), model, new_optimizer(model), len(losses))
    for number, pair in enumerate(zip(whole, losses, strict=True)):
        print("step {}   one device {:.5f}   sharded {:.5f}".format(number, *pair))
