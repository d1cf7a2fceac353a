"""The planner against a pipeline that is written in the model, both replayed by `gpu.replay`.

TENZR_PUBLIC_FILES=FOLDER PYTHONPATH=benchmarks python -m gpu.pipelines [--cache FILE] [WORD ...]

The model and the reference are FOLDER/measured/rebuild.py and pipeline_recipe.py: interleaved 1F1B
with ZeRO-1, and Megatron's tensor and sequence parallelism, in one shard_map.
"""

import argparse
import importlib
import os
import sys
import time
from pathlib import Path
from typing import NamedTuple

import jax
from reporting import header, row

import tenzr_mlir as tz
from gpu import recipes, stock
from gpu.planned import milliseconds, strategy_of

_8B = {"layers": 32, "d_model": 4096, "heads": 32, "d_ff": 14336}
_70B = {"layers": 80, "d_model": 8192, "heads": 64, "d_ff": 28672}
_405B = {"layers": 128, "d_model": 16384, "heads": 128, "d_ff": 53248}
_LLAMA = {"kv_heads": 8, "head_dim": 128, "vocab": 128256, "seq_len": 4096, "mlp": "swiglu"}
_LLAMA |= {"phase": "train", "kernel": "cudnn", "weight_dtype": "f32", "scan": "yes"}
_LLAMA |= dict.fromkeys(("tied_embedding", "iota_embedding", "sequence_parallel"), "no")
_LLAMA |= dict.fromkeys(("dp", "fsdp", "tp"), 1)
SAVED = ("all", "q k v out", "")
"""What the reference may save. It takes the first that fits."""


class Case(NamedTuple):
    sizes: dict
    devices: int
    sequences: int
    gigabits: int
    """A node's network, in Gbit/s."""
    reference: tuple[int, int, int, int, int]
    """Its stages, FSDP, tensor parallelism, microbatches and interleaving."""


CASES = {
    "70B, 64 GPUs, 16 sequences": Case(_70B, 64, 16, 3200, (8, 2, 4, 8, 10)),
    "70B, 512 GPUs, 128 sequences": Case(_70B, 512, 128, 3200, (8, 16, 4, 8, 10)),
    "405B, 1,024 GPUs, 256 sequences": Case(_405B, 1024, 256, 3200, (16, 8, 8, 32, 4)),
    "70B, 64 GPUs, 64 sequences, 200 Gbit/s": Case(_70B, 64, 64, 200, (8, 1, 8, 64, 1)),
    "70B, 64 GPUs, 64 sequences, 100 Gbit/s": Case(_70B, 64, 64, 100, (8, 1, 8, 64, 1)),
    "70B, 64 GPUs, 64 sequences, 3,200 Gbit/s": Case(_70B, 64, 64, 3200, (8, 2, 4, 32, 5)),
    "70B, 512 GPUs, 1,024 sequences": Case(_70B, 512, 1024, 3200, (4, 32, 4, 32, 5)),
    "8B, 8 GPUs, 16 sequences": Case(_8B, 8, 16, 3200, (8, 1, 1, 16, 4)),
}


def row_of(case, saved):
    return _LLAMA | case.sizes | {"global_batch": case.sequences, "saved": saved}


class Reference(NamedTuple):
    case: Case
    saved: str

    @property
    def mesh(self):
        stages, fsdp, tensor, _, _ = self.case.reference
        automatic = (jax.sharding.AxisType.Auto,) * 4
        return jax.sharding.AbstractMesh(
            (stages, 1, fsdp, tensor), ("pp", "dp", "fsdp", "tp"), automatic
        )

    def export(self):
        model = importlib.import_module("pipeline_recipe").model
        step, arguments = model(row_of(self.case, self.saved), self.mesh, *self.case.reference[3:])
        state = jax.tree.map(lambda array: array.sharding, arguments[:3])
        jitted = jax.jit(step, donate_argnums=(0, 1, 2), out_shardings=(*state, None))
        return tz.export(jitted, *arguments, hardware="h100").to_exported()


def compare(name, case, cache):
    network = case.gigabits * 1e9 / 64  # eight bits a byte, and eight GPUs a node
    results = (cache.measure(Reference(case, saved), stock.OPTIONS, network) for saved in SAVED)
    reference = next(seconds for seconds, peak in results if peak <= recipes.MEMORY)

    step, arguments, donated = importlib.import_module("rebuild").model(row_of(case, "all"), False)
    source = tz.export(step, *arguments, hardware="h100", donate_argnums=donated)
    hardware, start = tz.Hardware.preset("h100", network_bandwidth=network), time.process_time()
    plan = tz.autoshard(source, case.devices, hardware=hardware)
    planning = time.process_time() - start  # the compiles run in a process of their own
    program = tz.shard(source, plan)
    sizes = dict(zip(plan.mesh.axis_names, plan.mesh.shape, strict=True))
    seconds, peak = recipes.measure(program, sizes, plan.compiler_options, network)
    estimated = tz.explain(program, hardware=hardware).step_seconds
    row(
        name,
        milliseconds(reference),
        strategy_of(plan),
        milliseconds(seconds),
        f"{seconds / reference:.3f}",
        f"{estimated / seconds - 1:+.0%}",
        f"{peak / 2**30:.1f}" + " (over the limit)" * (peak > recipes.MEMORY),
        len(plan.dumps().splitlines()),
        f"{planning:.0f} s",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", help="run only the cases whose names have all of these")
    parser.add_argument("--cache", type=Path, metavar="FILE", help="keep the reference's results")
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    sys.dont_write_bytecode = True
    sys.path.append(str(Path(os.environ["TENZR_PUBLIC_FILES"], "measured")))
    header(
        *("Case", "Reference, ms", "The plan's strategy", "Its ms", "Ratio"),
        *("Estimate", "Peak, GiB", "Lines", "Planning"),
    )
    cache = recipes.Cache(args.cache)
    for name, case in CASES.items():
        if all(word in name for word in args.words):
            compare(name, case, cache)


if __name__ == "__main__":
    main()
