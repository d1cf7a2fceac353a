"""distilgpt2 with its real weights: exported once, then run whole and with tensor parallelism.

pip install huggingface_hub "tokenizers>=1"
JAX_NUM_CPU_DEVICES=4 python examples/distilgpt2.py
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import tenzr_mlir as tz

MODEL, LAYERS, HEADS, LENGTH = "distilbert/distilgpt2", 6, 12, 24
PROMPT = "The best way to learn about compilers is"


def load_params():
    stored = load_file(hf_hub_download(MODEL, "model.safetensors"))

    def layer(name):
        return {part: stored[f"transformer.{name}.{part}"] for part in ("weight", "bias")}

    def block(index):
        names = {
            "norm_1": "ln_1",
            "norm_2": "ln_2",
            "out": "attn.c_proj",
            "up": "mlp.c_fc",
            "down": "mlp.c_proj",
        }
        own = {ours: layer(f"h.{index}.{theirs}") for ours, theirs in names.items()}
        # The checkpoint fuses these three. Apart, each splits by whole heads.
        fused = layer(f"h.{index}.attn.c_attn")
        for third, name in enumerate(("query", "key", "value")):
            own[name] = {part: np.split(array, 3, axis=-1)[third] for part, array in fused.items()}
        return own

    return {
        "embedding": stored["transformer.wte.weight"],
        "positions": stored["transformer.wpe.weight"],
        "blocks": [block(index) for index in range(LAYERS)],
        "norm": layer("ln_f"),
    }


def next_token(params, tokens, length):
    def dense(layer, x):
        return x @ layer["weight"] + layer["bias"]

    def norm(layer, x):
        return jax.nn.standardize(x, epsilon=1e-5) * layer["weight"] + layer["bias"]

    x = params["embedding"][tokens] + params["positions"][:LENGTH]
    for index, block in enumerate(params["blocks"]):
        with jax.named_scope(f"block_{index}"):
            normed = norm(block["norm_1"], x)
            heads = (
                dense(block[name], normed).reshape(LENGTH, HEADS, -1)
                for name in ("query", "key", "value")
            )
            x += dense(
                block["out"], jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape)
            )
            x += dense(block["down"], jax.nn.gelu(dense(block["up"], norm(block["norm_2"], x))))
    return jnp.argmax(params["embedding"] @ norm(params["norm"], x[length - 1]))


def generate(program, params):
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    prompt = tokenizer.encode(PROMPT).ids
    tokens = np.pad(prompt, (0, LENGTH - len(prompt))).astype(np.int32)
    for length in range(len(prompt), LENGTH):
        tokens[length] = program(params, tokens.copy(), np.int32(length))
    return tokenizer.decode(tokens.tolist())


def main():
    """Return both texts, and the share of the blocks' weights that one device holds."""
    params = load_params()
    exported = jax.export.export(jax.jit(next_token))(
        params, np.zeros(LENGTH, np.int32), np.int32(1)
    )
    sharded = tz.shard(exported, tz.Plan.load(Path(__file__).with_suffix(".toml")))
    shardings = sharded.to_exported().in_shardings_jax(sharded.mesh.to_jax())
    placed = jax.device_put(params, exported.in_tree.unflatten(shardings)[0][0])
    blocks = jax.tree.leaves(placed["blocks"])
    share = sum(a.addressable_shards[0].data.nbytes for a in blocks) / sum(a.nbytes for a in blocks)
    return generate(tz.load(exported), jax.device_put(params)), generate(sharded, placed), share


if __name__ == "__main__":
    print("one device: {!r}\nfour devices: {!r}\nblock weights on each: {:.1%}".format(*main()))
