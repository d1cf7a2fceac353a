"""The CPU time of planning large steps for H100s, and of rewriting them. Neither compiles.

PYTHONPATH=benchmarks python -m planner.speed [WORD ...]
PYTHONPATH=benchmarks python -m planner.speed sweep
"""

import sys
from dataclasses import replace

import jax
from gpu.llama import LLAMA_8B, LLAMA_70B, LLAMA_405B
from gpu.planned import strategy_of
from reporting import cpu_seconds, header, row

import tenzr_mlir as tz

_LONG = replace(LLAMA_8B, length=32768, uses_cudnn=True)
_UNROLLED = replace(LLAMA_8B, scanned=False)
CASES = {
    "8B, scanned, cuDNN, 32k tokens, 8 GPUs": (_LONG, 8),
    "8B, scanned, cuDNN, 32k tokens, no remat, 8 GPUs": (replace(_LONG, remat=False), 8),
    "70B, scanned, 64 GPUs": (replace(LLAMA_70B, batch=64), 64),
    "70B, scanned, no remat, 64 GPUs": (replace(LLAMA_70B, batch=64, remat=False), 64),
    "405B, scanned, cuDNN, 1,024 GPUs": (
        replace(LLAMA_405B, batch=256, length=4096, uses_cudnn=True),
        1024,
    ),
    "8B, 32 unrolled layers, 8 GPUs": (replace(_UNROLLED, batch=16), 8),
    "8B, 32 unrolled layers, 64 GPUs": (replace(_UNROLLED, batch=64), 64),
}
REWRITES = {
    "No rewrite": {},
    '`save = "none"`': {"remat": {"save": "none"}},
    '`save = "matmuls"`': {"remat": {"save": "matmuls"}},
    "`chunks = 8`": {"head": {"chunks": 8}},
    "`matmuls` and `chunks`": {"remat": {"save": "matmuls"}, "head": {"chunks": 8}},
}


def timed(function, *arguments, **options):
    start = cpu_seconds()
    result = function(*arguments, **options)
    return result, f"{cpu_seconds() - start:.1f} s"


def planning(source, devices):
    options = {"hardware": "h100", "compiler": "none"}
    plan, seconds = timed(tz.autoshard, source, devices, **options)
    try:
        _, without = timed(tz.autoshard, source, devices, remat=False, **options)
    except tz.TenzrError:
        without = "nothing fits"
    return seconds, without, strategy_of(plan), len(plan.dumps().splitlines())


def sweeping():
    source = replace(LLAMA_70B, batch=512, length=4096, uses_cudnn=True).export()
    counts = [2**power for power in range(3, 13)]
    sweep, seconds = timed(tz.sweep, source, counts, "h100")
    print(f"\n{sweep}\n\nThis sweep of a scanned 70B step took {seconds}.")


def rewriting(source, devices):
    """Times all of `shard`, under a plan that otherwise only splits the weights."""
    args = {"weights/**": {"largest": "data"}}
    plans = (tz.Plan({"data": devices}, args, **tables) for tables in REWRITES.values())
    return [timed(tz.shard, source, plan)[1] for plan in plans]


def main(words):
    jax.config.update("jax_platforms", "cpu")
    print(f"jax {jax.__version__}")
    if words == ["sweep"]:
        sweeping()
        return
    steps = {
        name: (model.export(), devices)
        for name, (model, devices) in CASES.items()
        if all(word in name for word in words)
    }
    columns = "Planning", "With `remat=False`", "The plan's strategy", "Lines"
    for measure, titles in ((rewriting, REWRITES), (planning, columns)):
        print()
        header("Step", *titles)
        for name, step in steps.items():
            row(name, *measure(*step))


if __name__ == "__main__":
    main(sys.argv[1:])
