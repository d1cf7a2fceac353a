"""The planner against published recipes on H100s, both compiled and replayed by `gpu.replay`.

PYTHONPATH=benchmarks python -m gpu.planned [--arguments-only] [--recipes] [--cache FILE] [WORD ...]
"""

import argparse
import statistics
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import jax
from reporting import header, parse_cases, row, table

import tenzr_mlir as tz
from gpu import recipes, replay
from gpu.llama import LLAMA_8B, LLAMA_70B, LLAMA_405B
from gpu.stencil import ShallowWater, Stencil


class Case(NamedTuple):
    model: object
    devices: int
    network: float = replay.NETWORK
    """One GPU's rate between nodes, in bytes a second."""


_GBIT_A_NODE = 1e9 / 8 / 8  # eight bits a byte, and eight GPUs a node
_CUDNN = {"uses_cudnn": True, "length": 4096}
_8B, _70B = LLAMA_8B, LLAMA_70B
_128K = replace(_8B, uses_cudnn=True, batch=1, length=131072)
_MIXTURE = replace(_8B, layers=8, experts=8, vocabulary=32000)
_DECODE = replace(_8B, layers=8, scanned=False, decodes=True, fsdp=False, length=4096)
CASES = {
    "8B, scanned, 8 GPUs": Case(replace(_8B, batch=16), 8),
    "8B, scanned, cuDNN, 8 GPUs": Case(replace(_8B, **_CUDNN), 8),
    "8B, scanned, cuDNN, 8 GPUs, 256 sequences": Case(replace(_8B, batch=256, **_CUDNN), 8),
    "8B, scanned, 32 GPUs": Case(replace(_8B, batch=32), 32),
    "8B, scanned, 32 GPUs, 8 sequences": Case(_8B, 32),
    "8B, scanned, cuDNN, 32 GPUs, 16 sequences": Case(replace(_8B, batch=16, **_CUDNN), 32),
    "70B, scanned, 64 GPUs": Case(replace(_70B, batch=64), 64),
    "70B, scanned, cuDNN, 64 GPUs, 16 sequences": Case(replace(_70B, batch=16, **_CUDNN), 64),
    "405B, scanned, cuDNN, 1,024 GPUs, 256 sequences": Case(
        replace(LLAMA_405B, batch=256, **_CUDNN), 1024
    ),
    "8B, 1 sequence of 128k, 32 GPUs": Case(_128K, 32),
    "8B, 1 sequence of 128k, 64 GPUs": Case(_128K, 64),
    "8B, 4 sequences of 32k, 32 GPUs": Case(replace(_128K, batch=4, length=32768), 32),
    "8B, scanned, 32 GPUs, 100 Gbit/s a node": Case(replace(_8B, batch=32), 32, 100 * _GBIT_A_NODE),
    "70B, scanned, 64 GPUs, 200 Gbit/s a node": Case(
        replace(_70B, batch=64), 64, 200 * _GBIT_A_NODE
    ),
    "4 layers, unrolled, 8 GPUs": Case(replace(_8B, layers=4, scanned=False, batch=16), 8),
    "4 layers, unrolled, cuDNN, 8 GPUs, 4 sequences": Case(
        replace(_8B, layers=4, scanned=False, batch=4, **_CUDNN), 8
    ),
    "8 experts, scanned, 8 GPUs": Case(replace(_MIXTURE, batch=8), 8),
    "8 experts, scanned, 32 GPUs": Case(replace(_MIXTURE, batch=32), 32),
    "Decoding, batch 1, 8 GPUs": Case(replace(_DECODE, batch=1), 8),
    "Decoding, batch 64, 8 GPUs": Case(replace(_DECODE, batch=64), 8),
    "Stencil, periodic, 8 GPUs": Case(Stencil(), 8),
    "Stencil, padded, 32 GPUs": Case(Stencil(periodic=False), 32),
    "Shallow water, 8 GPUs": Case(ShallowWater(), 8),
    "Shallow water, 32 GPUs": Case(ShallowWater(), 32),
}


def milliseconds(seconds):
    return f"{seconds * 1e3:,.2f}"


def strategy_of(plan):
    return plan.comment.splitlines()[0].removeprefix("Strategy: ").removesuffix(".")


def ranked_recipes(case, cache, arguments_only):
    model = replace(case.model, constrained=not arguments_only)
    return recipes.ranked(model, case.devices, case.network, cache)


def print_recipes(name, results):
    rows = [
        (result.name, result.options, milliseconds(result.seconds), f"{result.peak / 2**30:.1f}")
        for result in results
    ]
    table((name, "Options", "ms", "Peak, GiB"), rows)


def compare(name, case, best, arguments_only):
    """Prints a row of the table, and returns the plan's time over the best recipe's."""
    source = case.model.export()
    hardware = tz.Hardware.preset("h100", network_bandwidth=case.network)
    start = time.perf_counter()
    plan = tz.autoshard(source, case.devices, hardware=hardware, arguments_only=arguments_only)
    planning = time.perf_counter() - start

    program = tz.shard(source, plan)
    sizes = dict(zip(plan.mesh.axis_names, plan.mesh.shape, strict=True))
    seconds, peak = recipes.measure(program, sizes, plan.compiler_options, case.network)
    if peak > recipes.MEMORY:
        raise SystemExit(f"{name}: the plan is over the memory limit.")
    promised = tz.explain(program, hardware=hardware, compiled=True).step_seconds
    estimated = tz.explain(program, hardware=hardware).step_seconds
    row(
        name,
        best.name + (", O1" if best.options == "O1" else ""),
        milliseconds(best.seconds),
        strategy_of(plan),
        milliseconds(seconds),
        f"{seconds / best.seconds:.3f}",
        f"{milliseconds(promised)} ({promised / seconds - 1:+.0%})",
        f"{milliseconds(estimated)} ({estimated / promised - 1:+.0%})",
        len(plan.dumps().splitlines()),
        f"{planning:.0f} s",
    )
    return seconds / best.seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--arguments-only", action="store_true", help="constrain no activations")
    parser.add_argument("--recipes", action="store_true", help="list the recipes, and do not plan")
    parser.add_argument("--cache", type=Path, metavar="FILE", help="keep the recipes' results here")
    args, names = parse_cases(parser, CASES)
    jax.config.update("jax_platforms", "cpu")
    cache = recipes.Cache(args.cache)
    if args.recipes:
        for name in names:
            print_recipes(name, ranked_recipes(CASES[name], cache, args.arguments_only))
        return

    header(
        *("Case", "Best recipe", "Its ms", "The plan's strategy", "Its ms", "Ratio"),
        *("Promised ms", "Estimated ms", "Lines", "Planning"),
    )
    ratios = []
    for name in names:
        best = ranked_recipes(CASES[name], cache, args.arguments_only)[0]
        ratios.append(compare(name, CASES[name], best, args.arguments_only))
    print(f"\nWorst {max(ratios):.3f}, geometric mean {statistics.geometric_mean(ratios):.3f}.")


if __name__ == "__main__":
    main()
