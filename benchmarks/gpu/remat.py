"""The planner's remat against policies in the source, both replayed for H100s by `gpu.replay`.

PYTHONPATH=benchmarks python -m gpu.remat [--recipes] [--cache FILE] [WORD ...]

A named policy is one that `checkpoint_name` allows. An improved one may also save cuDNN's results
and chunk the head, by code in the model. The plans are from an export with no remat.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import jax
from reporting import cpu_seconds, header, row

import tenzr_mlir as tz
from gpu import recipes, replay, stock
from gpu.planned import milliseconds, strategy_of
from gpu.policies import ATTENTION, TunedLlama
from tenzr_mlir.plan.plan import rewrites_of

MEMORY = 76_400_000_000
"""Nine tenths of a card, as under XLA_CLIENT_MEM_FRACTION=0.9."""
SLOP = {"xla_gpu_memory_limit_slop_factor": 112}
"""XLA then recomputes values itself only above that limit, and not above 76% of the card."""
SOURCES = {"no remat": False, "full remat": True}


class Case(NamedTuple):
    model: TunedLlama
    """The step for one device, which the planner is given."""
    degrees: dict
    named: dict
    """The best policy that was found among those that `checkpoint_name` allows."""
    improved: dict
    """The best that was found if it may also save cuDNN's results, and chunk the head."""


_QKV = "query", "key", "value"
_ATTENTION_MATMULS = {"saved": (*_QKV, "out")}
_MATMULS = {"saved": (*_QKV, "context", "out", "gate", "up")}
_ALL_COSTLY = {"saved": (ATTENTION, *_QKV, "out", "gate", "up")}
_8B = TunedLlama(uses_cudnn=True, length=8192)
_2B = replace(_8B, layers=26, width=2304, heads=8, kv_heads=4, hidden=9216, vocabulary=256000)
_70B = replace(_8B, layers=80, width=8192, heads=64, hidden=28672, vocabulary=32000)
CASES = {
    "8B, 8k": Case(_8B, {"data": 8}, _MATMULS, _ALL_COSTLY),
    "8B, 32k": Case(
        replace(_8B, length=32768),
        {"data": 8},
        _ATTENTION_MATMULS,
        {"saved": (ATTENTION, *_QKV, "out")},
    ),
    "8B, 128k": Case(
        replace(_8B, length=131072, batch=1), {"context": 8}, _MATMULS, _ALL_COSTLY | {"chunks": 4}
    ),
    "2B, 32k": Case(
        replace(_2B, length=32768), {"data": 8}, _ATTENTION_MATMULS, _ALL_COSTLY | {"chunks": 8}
    ),
    "70B, 4k": Case(
        replace(_70B, length=4096, batch=128),
        {"data": 64},
        _ATTENTION_MATMULS,
        {"saved": ("key", "value", "gate")},
    ),
}


def best_of(case, policy, cache):
    """Returns a policy's result under its fastest compiler options that fit, or None."""
    recipe = replace(case.model, **case.degrees, **policy)
    name = ", ".join(recipe.saved) + (f"; {recipe.chunks} chunks" if recipe.chunks > 1 else "")
    results = []
    for label, level in (("default", {}), ("O1", recipes.O1)):
        # With less slop, XLA's own remat may yet make it fit.
        for suffix, slop in (("", SLOP), (", no slop", {})):
            seconds, peak = cache.measure(recipe, stock.OPTIONS | level | slop, replay.NETWORK)
            if peak <= MEMORY:
                results.append(recipes.Result(seconds, peak, name, label + suffix))
                break
    return min(results, default=None)


def references(name, cache):
    """Prints the rows of the named policy and of the improved one, and returns their results."""
    case = CASES[name]
    named, improved = (best_of(case, policy, cache) for policy in (case.named, case.improved))
    if named is None or improved is None:
        raise SystemExit(f"{name}: a policy is over the memory limit under all options.")
    for kind, result in (("Named policy", named), ("Improved policy", improved)):
        row(name, kind, *_figures(result, named, improved), "", "", "", result.name)
    return named, improved


def compare(name, start, named, improved):
    """Prints the row of a plan, and returns its time over the improved policy's."""
    case = CASES[name]
    source = replace(case.model, remat=SOURCES[start]).export()
    devices = replace(case.model, **case.degrees).mesh.size
    began = cpu_seconds()
    plan = tz.autoshard(source, devices, memory_limit=MEMORY, hardware="h100")
    planning = cpu_seconds() - began

    sizes = dict(zip(plan.mesh.axis_names, plan.mesh.shape, strict=True))
    options = plan.compiler_options
    seconds, peak = recipes.measure(tz.shard(source, plan), sizes, options, replay.NETWORK)
    if peak > MEMORY:
        raise SystemExit(f"{name}: the plan from {start} is over the memory limit.")
    label = "O1" if recipes.O1.items() <= options.items() else "default"
    result = recipes.Result(seconds, peak, _rewrites(plan), label)
    row(
        name,
        f"Plan from {start}",
        *_figures(result, named, improved),
        strategy_of(plan),
        len(plan.dumps().splitlines()),
        f"{planning:.0f} s",
        result.name,
    )
    return seconds / improved.seconds


def _figures(result, *policies):
    ratios = (f"{result.seconds / policy.seconds:.3f}" for policy in policies)
    return result.options, milliseconds(result.seconds), f"{result.peak / 1e9:.1f}", *ratios


def _rewrites(plan):
    return "; ".join(rewrite.title() for rewrite in rewrites_of(plan).values())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", help="run only the cases whose names have all of these")
    parser.add_argument("--recipes", action="store_true", help="list the policies, and do not plan")
    parser.add_argument("--source", choices=SOURCES, help="plan from only this export")
    parser.add_argument("--cache", type=Path, metavar="FILE", help="keep the recipes' results here")
    args = parser.parse_args()
    names = [name for name in CASES if all(word in name for word in args.words)]
    if not names:
        parser.error("No case's name has all of these words.")
    jax.config.update("jax_platforms", "cpu")
    cache = recipes.Cache(args.cache)
    starts = [] if args.recipes else [args.source] if args.source else SOURCES

    header(
        *("Case", "Step", "Options", "ms", "Peak, GB", "To named", "To improved"),
        *("Strategy", "Lines", "Planning CPU", "What is saved"),
    )
    ratios = []
    for name in names:
        policies = references(name, cache)
        ratios += [compare(name, start, *policies) for start in starts]
    if ratios:
        print(f"\nWorst ratio to the improved policy: {max(ratios):.3f}.")


if __name__ == "__main__":
    main()
