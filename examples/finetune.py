"""Fine-tunes distilgpt2 with Equinox and Optax, on one device and under a plan from the planner.

pip install equinox optax huggingface_hub "tokenizers>=1"
JAX_PLATFORMS=cpu JAX_NUM_CPU_DEVICES=4 python examples/finetune.py
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import tenzr_mlir as tz

MODEL, LAYERS, HEADS = "distilbert/distilgpt2", 6, 12
DEVICES, BATCH, LENGTH = 4, 4, 16
# The weights and Adam's two moments take 940 MiB, so no device can hold them whole.
MEMORY_LIMIT = "700MiB"
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1), optax.adamw(1e-4))
TEXT = (
    "A mesh arranges devices along named axes. A sharding says which axes split each dimension of "
    "a tensor. The compiler propagates shardings through the program, and adds a collective "
    "wherever two of them disagree. An all-gather joins the pieces of a tensor, and an all-reduce "
    "adds up partial sums. A good plan keeps every device busy, and sends few bytes between them."
)


class Dense(eqx.Module):
    weight: jax.Array
    bias: jax.Array

    def __call__(self, x):
        return x @ self.weight + self.bias


class Norm(eqx.Module):
    weight: jax.Array
    bias: jax.Array

    def __call__(self, x):
        return jax.nn.standardize(x, epsilon=1e-5) * self.weight + self.bias


class Block(eqx.Module):
    attention_norm: Norm
    qkv: Dense
    out: Dense
    mlp_norm: Norm
    up: Dense
    down: Dense

    def __call__(self, x):
        with jax.named_scope("attention"):
            heads = self.qkv(self.attention_norm(x)).reshape(*x.shape[:2], 3 * HEADS, -1)
            mixed = jax.nn.dot_product_attention(*jnp.split(heads, 3, axis=2), is_causal=True)
            x += self.out(mixed.reshape(x.shape))
        with jax.named_scope("mlp"):
            return x + self.down(jax.nn.gelu(self.up(self.mlp_norm(x))))


class Gpt2(eqx.Module):
    embedding: jax.Array
    positions: jax.Array
    blocks: Block
    """The weights of all layers, stacked along a first dimension."""
    norm: Norm

    def __call__(self, tokens):
        x = self.embedding[tokens] + self.positions[: tokens.shape[1]]
        x, _ = jax.lax.scan(lambda x, block: (block(x), None), x, self.blocks)
        return self.norm(x) @ self.embedding.T


def pretrained():
    """Returns the model with its weights in NumPy, so that they are on no device yet."""
    stored = load_file(hf_hub_download(MODEL, "model.safetensors"))

    def layer(kind, name):
        return kind(stored[f"transformer.{name}.weight"], stored[f"transformer.{name}.bias"])

    blocks = (
        Block(
            attention_norm=layer(Norm, f"h.{index}.ln_1"),
            qkv=layer(Dense, f"h.{index}.attn.c_attn"),
            out=layer(Dense, f"h.{index}.attn.c_proj"),
            mlp_norm=layer(Norm, f"h.{index}.ln_2"),
            up=layer(Dense, f"h.{index}.mlp.c_fc"),
            down=layer(Dense, f"h.{index}.mlp.c_proj"),
        )
        for index in range(LAYERS)
    )
    stacked = jax.tree.map(lambda *each: np.stack(each), *blocks)
    tables = stored["transformer.wte.weight"], stored["transformer.wpe.weight"]
    return Gpt2(*tables, stacked, layer(Norm, "ln_f"))


def training_tokens():
    ids = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile().encode(TEXT).ids
    return np.array(ids[: BATCH * (LENGTH + 1)], np.int32).reshape(BATCH, LENGTH + 1)


def train_step(model, opt_state, tokens):
    def loss(model):
        logits = model(tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    value, gradient = jax.value_and_grad(loss)(model)
    updates, opt_state = OPTIMIZER.update(gradient, opt_state, model)
    return optax.apply_updates(model, updates), opt_state, value


def train(step, model, opt_state, tokens, steps):
    losses = []
    for _ in range(steps):
        model, opt_state, loss = step(model, opt_state, tokens)
        losses.append(float(loss))
    return losses


def main(steps=5):
    """Returns the plan, the share of the state that one device holds, and both lists of losses."""
    model, tokens = pretrained(), training_tokens()
    shapes = model, jax.eval_shape(OPTIMIZER.init, model), tokens

    step = jax.jit(train_step, donate_argnums=(0, 1))
    whole = train(step, jax.device_put(model), OPTIMIZER.init(model), tokens, steps)

    # The plan is for four H100s. Virtual CPU devices run it just the same.
    program = tz.export(train_step, *shapes, donate_argnums=(0, 1))
    plan = tz.autoshard(program, DEVICES, MEMORY_LIMIT, "h100", compiler="none")
    step = tz.jit(train_step, plan, donate_argnums=(0, 1))
    of_model, of_opt_state, _ = step.program(*shapes).in_shardings()
    model = jax.device_put(model, of_model)
    opt_state = jax.jit(OPTIMIZER.init, out_shardings=of_opt_state)(model)
    state = jax.tree.leaves((model, opt_state))
    share = sum(a.addressable_shards[0].data.nbytes for a in state) / sum(a.nbytes for a in state)
    return plan, share, whole, train(step, model, opt_state, tokens, steps)


if __name__ == "__main__":
    plan, share, whole, sharded = main()
    print(f"{plan.dumps()}\nEach device holds {share:.0%} of the weights and of Adam's state.")
    for losses in zip(whole, sharded, strict=True):
        print("one device {:.5f}   four devices {:.5f}".format(*losses))
