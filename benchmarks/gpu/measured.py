"""The planner's predictions beside measurements, for a 0.6B Llama on the GPUs of this machine.

PYTHONPATH=benchmarks python -m gpu.measured h100 8

With --tiny, a small model runs on virtual CPU devices, which tries the command without a GPU.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import jax

import tenzr_mlir as tz
from gpu.llama import Llama

MODEL = Llama(layers=8, width=2048, heads=32, hidden=8192, vocabulary=32768, remat=False)
TINY = replace(MODEL, layers=2, width=64, heads=8, hidden=128, vocabulary=256, length=16)
SEQUENCES_PER_DEVICE = 4


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("hardware", help="a preset, or a cluster's file")
    parser.add_argument("devices", type=int)
    parser.add_argument("--plans", type=int, default=5)
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")  # this process only exports, and leaves the GPUs free
    model = replace(TINY if options.tiny else MODEL, batch=SEQUENCES_PER_DEVICE * options.devices)
    print(f"jax {jax.__version__}, tenzr-mlir {tz.__version__}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        step = Path(folder, "llama.jaxexport")
        tz.load(model.export("cpu" if options.tiny else "cuda")).save(step)
        flags = {"mesh": options.devices, "hardware": options.hardware, "measure": options.plans}
        command = [sys.executable, "-m", "tenzr_mlir", "auto", step]
        command += [f"--{name}={value}" for name, value in flags.items()]
        environment = os.environ | ({"JAX_PLATFORMS": "cpu"} if options.tiny else {})
        return subprocess.run(command, env=environment).returncode


if __name__ == "__main__":
    sys.exit(main())
