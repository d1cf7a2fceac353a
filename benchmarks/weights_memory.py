"""Peak memory of `tenzr run` on 2 GiB of weights, as the processes share them out.

python benchmarks/weights_memory.py
"""

import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

LAYERS = 16
MAKE = """
import sys, jax, numpy as np, safetensors.numpy, tenzr_mlir as tz
layers, width = map(int, sys.argv[1:])
weight, x = np.full((width, width), 1 / width, np.float32), np.ones((1, width), np.float32)
def model(params, x):
    for w in params:
        x = x @ w
    return x
exported = jax.export.export(jax.jit(model))([weight] * layers, x)
tz.shard(exported, tz.Plan({"model": 8}, {"params/*": [None, "model"]})).save("m.jaxexport")
tensors = {f"params/{i}": weight for i in range(layers)} | {"x": x}
safetensors.numpy.save_file(tensors, "w.safetensors")
"""


def peak_mib(folder, processes):
    """The largest peak resident size among the processes."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        cluster = [
            "--coordinator",
            f"127.0.0.1:{probe.getsockname()[1]}",
            "--processes",
            str(processes),
        ]
    run = [
        sys.executable,
        "-m",
        "tenzr_mlir",
        "run",
        "m.jaxexport",
        "--inputs",
        "w.safetensors",
        "-o",
        "y.npz",
    ]
    children = [
        subprocess.Popen(
            run + [*cluster, "--process-id", str(index)] * (processes > 1),
            cwd=folder,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        for index in range(processes)
    ]
    ended = [os.wait4(child.pid, 0) for child in children]
    if any(status for _, status, _ in ended):
        raise SystemExit("tenzr run failed")
    return max(usage.ru_maxrss for _, _, usage in ended) / 1024


if __name__ == "__main__":
    for width in (8, 5792):
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run(
                [sys.executable, "-c", MAKE, str(LAYERS), str(width)], cwd=folder, check=True
            )
            size = Path(folder, "w.safetensors").stat().st_size / 2**20
            for processes in (1, 2, 4):
                peak = peak_mib(folder, processes)
                print(
                    f"{size:5.0f} MiB of weights, {processes} processes: "
                    f"share {size / processes:5.0f} MiB, peak {peak:5.0f} MiB"
                )
