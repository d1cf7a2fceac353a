"""The planner against published recipes on H100s, both compiled and replayed by `gpu.replay`.

PYTHONPATH=benchmarks python -m gpu.planned [--arguments-only] [WORD ...]
"""

import math
import statistics
import sys
import time
from dataclasses import replace

import jax
from reporting import header, row

import tenzr_mlir as tz
from gpu import replay, stock
from gpu.llama import Llama
from gpu.stencil import Stencil

_8B = Llama()
_70B = Llama(layers=80, width=8192, heads=64, hidden=28672)
_CUDNN = {"uses_cudnn": True, "length": 4096}
_MIXTURE = replace(_8B, layers=8, experts=8, vocabulary=32000)
_DECODE = replace(_8B, layers=8, scanned=False, decodes=True, fsdp=False, length=4096)
CASES = {
    "8B, scanned, 8 GPUs": (replace(_8B, batch=16), 8),
    "8B, scanned, cuDNN, 8 GPUs": (replace(_8B, **_CUDNN), 8),
    "8B, scanned, cuDNN, 8 GPUs, 256 sequences": (replace(_8B, batch=256, **_CUDNN), 8),
    "8B, scanned, 32 GPUs": (replace(_8B, batch=32), 32),
    "8B, scanned, 32 GPUs, 8 sequences": (_8B, 32),
    "8B, scanned, cuDNN, 32 GPUs, 16 sequences": (replace(_8B, batch=16, **_CUDNN), 32),
    "70B, scanned, 64 GPUs": (replace(_70B, batch=64), 64),
    "70B, scanned, cuDNN, 64 GPUs, 16 sequences": (replace(_70B, batch=16, **_CUDNN), 64),
    "4 layers, unrolled, 8 GPUs": (replace(_8B, layers=4, scanned=False, batch=16), 8),
    "4 layers, unrolled, cuDNN, 8 GPUs, 4 sequences": (
        replace(_8B, layers=4, scanned=False, batch=4, **_CUDNN),
        8,
    ),
    "8 experts, scanned, 8 GPUs": (replace(_MIXTURE, batch=8), 8),
    "8 experts, scanned, 32 GPUs": (replace(_MIXTURE, batch=32), 32),
    "Decoding, batch 1, 8 GPUs": (replace(_DECODE, batch=1), 8),
    "Decoding, batch 64, 8 GPUs": (replace(_DECODE, batch=64), 8),
    "Stencil, periodic, 8 GPUs": (Stencil(), 8),
    "Stencil, padded, 32 GPUs": (Stencil(periodic=False), 32),
}
LIMIT = tz.Hardware.preset("h100").memory


def seconds_of(program, sizes, options):
    """Returns the time of one compile's schedule, or infinity if that compile does not fit."""
    compiled = stock.compile_for_h100s(program, sizes, options)
    fits = stock.peak(compiled) <= LIMIT
    return replay.seconds(compiled, math.prod(sizes.values())) if fits else math.inf


def best_recipe(model, devices, arguments_only, options):
    """Returns the seconds and the name of the fastest recipe that fits."""
    recipes = {
        name: (replace(each, constrained=not arguments_only).export(), dict(each.mesh.shape))
        for name, each in model.recipes(devices)
    }
    return min((seconds_of(*recipe, options), name) for name, recipe in recipes.items())


def lines_of(plan):
    """Counts those that are neither blank nor a comment."""
    text = plan.dumps().replace(f'"""\n{plan.comment}"""', "")
    return sum(bool(line) and not line.startswith("comment") for line in text.splitlines())


def compare(name, model, devices, arguments_only):
    source, start = model.export(), time.perf_counter()
    plan = tz.autoshard(source, devices, hardware="h100", arguments_only=arguments_only)
    planning = time.perf_counter() - start
    best, recipe = best_recipe(model, devices, arguments_only, plan.compiler_options)
    sharded = tz.shard(source, plan), dict(zip(plan.mesh.axis_names, plan.mesh.shape, strict=True))
    seconds = seconds_of(*sharded, plan.compiler_options)
    if seconds == math.inf:
        raise SystemExit(f"{name}: the plan is over the memory limit.")
    times = (f"{each * 1e3:,.2f}" for each in (best, seconds))
    mesh = "x".join(map(str, plan.mesh.shape))
    row(name, recipe, *times, f"{seconds / best:.3f}", mesh, lines_of(plan), f"{planning:.0f} s")
    return seconds / best


def main(words):
    jax.config.update("jax_platforms", "cpu")
    arguments_only = "--arguments-only" in words
    words = [word for word in words if word != "--arguments-only"]
    header("Case", "Best recipe", "Its ms", "Planner ms", "Ratio", "Mesh", "Lines", "Planning")
    chosen = {name: case for name, case in CASES.items() if all(word in name for word in words)}
    ratios = [compare(name, *case, arguments_only) for name, case in chosen.items()]
    print(f"\nWorst {max(ratios):.3f}, geometric mean {statistics.geometric_mean(ratios):.3f}.")


if __name__ == "__main__":
    main(sys.argv[1:])
