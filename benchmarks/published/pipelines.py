"""The estimate of pipelines against published runs, and how it ranks each model's layouts.

TENZR_PUBLIC_FILES=FOLDER PYTHONPATH=benchmarks python -m published.pipelines [WORD ...]

The runs are those of FOLDER/measured/pipelines.csv, which names the source of each. They ran in
PyTorch and not in lockstep, so they test the bubble and the traffic. Nothing is fitted to them.
"""

import csv
import os
import statistics
import sys
import warnings
from functools import cache
from pathlib import Path

import jax
from reporting import header, row

import tenzr_mlir as tz
from published.transformer import Run

_SIZES = (
    "layers",
    "d_model",
    "heads",
    "kv_heads",
    "d_ff",
    "mlp",
    "vocab",
    "seq_len",
    "global_batch",
)
_SAVED = {"full": "", "attention": "q k v context out mlpwi mlpwo", "none": "all"}


@cache
def exported(gpu, recompute, *sizes):
    """The H100 runs had fused attention, and the A100 runs did not."""
    row = dict(zip(_SIZES, sizes, strict=True)) | dict.fromkeys(("dp", "fsdp", "tp"), "1")
    row |= {"head_dim": str(int(row["d_model"]) // int(row["heads"])), "saved": _SAVED[recompute]}
    row |= {"phase": "train", "preset": gpu, "weight_dtype": "f32", "scan": "yes"}
    row |= {"kernel": "cudnn" if gpu == "h100" else "plain", "iota_embedding": "no"}
    row |= {"tied_embedding": "no" if row["mlp"] == "swiglu" else "yes", "sequence_parallel": "no"}
    row["vocab"] = str(-(-int(row["vocab"]) // 1024) * 1024)  # Megatron pads it
    return Run(row).export()


def predict(run):
    """Returns the estimate for the run's own degrees, in the layout that `auto` writes for them."""
    source = exported(run["gpu"], run["recompute"], *(run[size] for size in _SIZES))
    network = float(run["node_gbit"]) * 1e9 / 64  # eight bits a byte, and eight GPUs a node
    hardware = tz.Hardware.preset(run["gpu"], network_bandwidth=network)
    degrees = {"stages": run["pp"], "data": run["dp"], "context": run["cp"], "tensor": run["tp"]}
    pins = {name: int(degree) for name, degree in degrees.items()}
    pins["interleave"], pins["sequence_parallel"] = (
        int(run["chunks"]),
        run["sequence_parallel"] == "yes",
    )
    pins["zero"] = run["framework"].startswith("NeMo")
    options = {"microbatches": int(run["microbatches"]), "remat": False, "compiler": "none"}
    plan = tz.autoshard(source, int(run["gpus"]), "none", hardware, strategy=pins, **options)
    return tz.explain(tz.shard(source, plan), hardware=hardware).step_seconds


def main(words):
    table = Path(os.environ["TENZR_PUBLIC_FILES"], "measured", "pipelines.csv")
    runs = csv.DictReader(table.read_text().splitlines())
    jax.config.update("jax_platforms", "cpu")
    warnings.simplefilter("ignore", tz.TenzrWarning)
    header("Run", "Stages", "Measured, s", "Estimate, s", "Error")
    errors, layouts = {True: [], False: []}, {}
    for run in (run for run in runs if all(word in run["id"] for word in words)):
        measured, estimate = float(run["step_time_s"]), predict(run)
        error = estimate / measured - 1
        row(run["id"], run["pp"], f"{measured:.2f}", f"{estimate:.2f}", f"{error:+.0%}")
        errors[run["pp"] != "1"].append(abs(error))
        model = (*(run[size] for size in ("gpus", "recompute", "layers", "d_model")),)
        layouts.setdefault(model, []).append((estimate, measured))
    print()
    for name, some in (("with stages", errors[True]), ("without", errors[False])):
        if some:
            mean = statistics.mean(some)
            print(f"{len(some)} runs {name}: {mean:.1%} in the mean, and {max(some):.0%} at worst.")
    for (gpus, _, layers, width), times in layouts.items():
        if len(times) > 2:
            behind = min(times)[1] / min(measured for _, measured in times) - 1
            print(
                f"{layers} layers of {width} on {gpus} GPUs: of {len(times)} layouts, the one that "
                f"is ranked first ran {behind:.1%} slower than the fastest."
            )


if __name__ == "__main__":
    main(sys.argv[1:])
