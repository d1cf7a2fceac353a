"""Dropless mixtures of experts, planned from a source for one device, against layers under a
shard_map. Both are compiled for H100s, and replayed by `gpu.replay`.

PYTHONPATH=benchmarks python -m gpu.experts [--strategy experts=4] [--cache FILE] [WORD ...]
"""

import argparse
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
from reporting import cpu_seconds, header, parse_cases, row

import tenzr_mlir as tz
from gpu import recipes, replay, stock
from gpu.llama import BATCH, BF16, F32, Llama
from gpu.planned import milliseconds, strategy_of

DEVICES = 32
BLOCKS = (256, 512, 1024)
_MATRICES = ("gate", "up", "down")


@dataclass(frozen=True)
class Dropless(Llama):
    """For one device, each layer sorts all tokens by expert and uses `ragged_dot`.

    With a `block`, it is the recipe: FSDP, in which each device routes its own tokens under a
    shard_map, and pads each expert's rows to whole blocks for a batched matmul, as MegaBlocks does.
    """

    top: int = 2
    size: int = 128
    """That of a head."""
    block: int = 0

    @property
    def head_size(self):
        return self.size

    def _mixture(self, x, weights):
        weights = {name: weights[name].astype(BF16) for name in ("router", *_MATRICES)}
        if not self.block:
            return self._routed(x, weights)
        tokens = self._spec(BATCH)
        local = jax.shard_map(
            self._routed, mesh=self.mesh, in_specs=(tokens, self._spec()), out_specs=tokens
        )
        return local(x, weights)

    def _routed(self, x, weights):
        tokens = x.reshape(-1, self.width)
        scores = jax.nn.softmax((tokens @ weights["router"]).astype(F32))
        gates, chosen = jax.lax.top_k(scores, self.top)
        order = jnp.argsort(chosen.ravel())
        sizes = jnp.bincount(chosen.ravel(), length=self.experts)
        rows = tokens[order // self.top]
        if self.block:
            rows = self._in_blocks(rows, chosen.ravel()[order], sizes, weights)
        else:
            rows = _mlp(partial(jax.lax.ragged_dot, group_sizes=sizes), rows, weights)
        rows = rows[jnp.argsort(order)].reshape(-1, self.top, self.width)
        return (rows * gates[..., None].astype(BF16)).sum(1).reshape(x.shape)

    def _in_blocks(self, rows, experts, sizes, weights):
        # Without a GPU, XLA compiles a cumsum as a loop.
        earlier = jnp.tri(self.experts, k=-1, dtype=jnp.int32)
        padding = -sizes % self.block
        places = jnp.arange(len(rows)) + (earlier * padding).sum(1)[experts]
        firsts = (earlier * (sizes + padding)).sum(1) // self.block
        count = len(rows) // self.block + self.experts
        owners = (firsts <= jnp.arange(count)[:, None]).sum(1) - 1
        padded = jnp.zeros((count * self.block, self.width), BF16)
        padded = padded.at[places].set(rows, unique_indices=True).reshape(count, self.block, -1)
        made = _mlp(lambda blocks, matrices: blocks @ matrices[owners], padded, weights)
        return made.reshape(-1, self.width)[places]


def _mlp(matmul, rows, weights):
    gate, up, down = (weights[name] for name in _MATRICES)
    return matmul(jax.nn.silu(matmul(rows, gate)) * matmul(rows, up), down)


_MIXTRAL = Dropless(experts=8, vocabulary=32000, batch=DEVICES, length=8192, uses_cudnn=True)
_QWEN = replace(
    _MIXTRAL, layers=48, width=2048, kv_heads=4, hidden=768, experts=128, top=8, vocabulary=151936
)
CASES = {
    "Mixtral-8x7B, 8k": _MIXTRAL,
    "Qwen3-30B-A3B, 8k": _QWEN,
    "Qwen3-30B-A3B, 1k": replace(_QWEN, length=1024),
}


def best_recipe(model, cache):
    """Tries each size of block, and O1 on the best."""

    def result(block, label, options):
        recipe = replace(model, data=DEVICES, block=block)
        seconds, peak = cache.measure(recipe, stock.OPTIONS | options, replay.NETWORK)
        return recipes.Result(seconds, peak, block, label)

    def fastest(results):
        return min(results, key=lambda each: (each.peak > recipes.MEMORY, each.seconds))

    best = fastest([result(block, "default", {}) for block in BLOCKS])
    return fastest([best, result(best.name, "O1", recipes.O1)])


def compare(name, model, recipe, strategy):
    source = model.export()
    began = cpu_seconds()
    plan = tz.autoshard(source, DEVICES, hardware="h100", strategy=strategy)
    planning = cpu_seconds() - began
    program = tz.shard(source, plan)
    sizes = dict(zip(plan.mesh.axis_names, plan.mesh.shape, strict=True))
    seconds, peak = recipes.measure(program, sizes, plan.compiler_options, replay.NETWORK)
    if peak > recipes.MEMORY:
        raise SystemExit(f"{name}: the plan is over the memory limit.")
    estimate = tz.explain(program, hardware="h100")
    row(
        name,
        f"blocks of {recipe.name}, {recipe.options}",
        milliseconds(recipe.seconds),
        f"{recipe.peak / 2**30:.1f}",
        strategy_of(plan),
        milliseconds(seconds),
        f"{peak / 2**30:.1f}",
        f"{seconds / recipe.seconds:.3f}",
        f"{milliseconds(estimate.step_seconds)} ({estimate.step_seconds / seconds - 1:+.0%})",
        f"{estimate.memory.peak / 2**30:.1f}",
        len(plan.dumps().splitlines()),
        f"{planning:.0f} s",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition(".")[0])
    parser.add_argument("--strategy", metavar="JOB=DEGREE,...", help="pin these degrees")
    parser.add_argument("--cache", type=Path, metavar="FILE", help="keep the recipes' results here")
    args, names = parse_cases(parser, CASES)
    pins = (pin.split("=") for pin in args.strategy.split(",")) if args.strategy else ()
    strategy = {job: int(degree) for job, degree in pins}
    jax.config.update("jax_platforms", "cpu")
    cache = recipes.Cache(args.cache)
    header(
        *("Case", "Best recipe", "Its ms", "GiB", "The plan's strategy", "Its ms", "GiB", "Ratio"),
        *("Estimated ms", "GiB", "Lines", "Planning CPU"),
    )
    for name in names:
        compare(name, CASES[name], best_recipe(CASES[name], cache), strategy)


if __name__ == "__main__":
    main()
