"""Trains a small Llama in four pipeline stages on eight CPU devices. The model knows of no stages.

python examples/pipelined.py

On a cluster, let the planner write the plan: tz.autoshard(program, 64, hardware="h100").
"""

import jax
import numpy as np
from llama import Llama

import tenzr_mlir as tz

MODEL = Llama(layers=8, width=32, heads=4, kv_heads=2, hidden=64, vocabulary=64, attention="xla")
PLAN = tz.Plan(
    {"stage": 4, "data": 2},
    {
        "params/layers/*": ["stage"],
        "moments/*/**": {"like": "params/**"},
        "{tokens,labels}": ["data"],
    },
    unmatched="replicate",
    microbatches=tz.Microbatches(8, "{tokens,labels}"),
    pipeline=tz.Pipeline("stage", interleave=2),
)


def train(step, steps):
    """Teaches the model to count, and returns its losses."""
    state, losses = jax.jit(MODEL.init_training)(jax.random.key(0)), []
    tokens = (np.arange(16)[:, None] * 3 + np.arange(9)) % MODEL.vocabulary
    for _ in range(steps):
        *state, loss = step(*state, tokens[:, :-1], tokens[:, 1:])
        losses.append(float(loss))
    return losses


def main(steps=5):
    """Returns the losses on one device, and those in stages."""
    pipelined = tz.jit(MODEL.train_step, PLAN, donate_argnums=(0, 1))
    return train(jax.jit(MODEL.train_step), steps), train(pipelined, steps)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    for name, losses in zip(("one device", "four stages"), main(), strict=True):
        print(f"{name:12}", *(f"{loss:.3f}" for loss in losses))
