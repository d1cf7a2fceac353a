"""Runs steps on one NVIDIA GPU, and compares their time and peak memory with `explain`'s.

    PYTHONPATH=benchmarks python benchmarks/on_device.py h100 [WORD ...] [--measured FILE]

Only the steps whose names have all the words are run. `--measured` keeps the measurements in a JSON
file, and a step that is in the file is not run again, so that a change to the model of time can be
scored on a machine with no GPU.
"""

import argparse
import json
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import jax
import jax.numpy as jnp
from one_gpu_steps import STEPS
from reporting import header, row

import tenzr_mlir as tz

GIB = 2**30
TURNS, SECONDS_PER_TURN = 5, 0.4
LARGEST_INDEX = 1000  # less than any vocabulary, cache or number of classes


@partial(jax.jit, static_argnums=(1, 2, 3))
def random_array(key, shape, dtype, is_positive):
    """A GPU draws less power on zeros, and so runs them faster than it does real data."""
    if jnp.issubdtype(dtype, jnp.integer):
        return jax.random.randint(key, shape, 0, LARGEST_INDEX, dtype)
    values = 0.02 * jax.random.normal(key, shape, dtype)
    return jnp.abs(values) if is_positive else values


class Loop:
    """Calls a program over and over. Its first results replace the arguments that it donates."""

    def __init__(self, program):
        exported, keys = program.to_exported(), jax.random.split(jax.random.key(0, impl="rbg"), 999)
        self._program, self._tree = program, exported.in_tree
        self._donated = [each.index for each in program.arguments if each.donated]
        self._leaves = [
            random_array(keys[each.index], aval.shape, aval.dtype, each.path.startswith("variance"))
            for each, aval in zip(program.arguments, exported.in_avals, strict=True)
        ]

    def seconds_per_step(self, steps):
        """Waits only for the last step, as a training loop does."""
        start = time.perf_counter()
        for _ in range(steps):
            results = jax.tree.leaves(self._program(*self._tree.unflatten(self._leaves)[0]))
            for index, result in zip(self._donated, results, strict=False):
                self._leaves[index] = result
        self.last_result = jax.block_until_ready(results)[-1]
        return (time.perf_counter() - start) / steps

    def peak_bytes(self):
        """Returns the most that the allocator holds during one step.

        The allocator's own peak cannot be reset, and the compiler's tuning of kernels has raised it
        already. So ballast first fills the memory up to that peak.
        """
        stats = jax.devices("cuda")[0].memory_stats
        self.last_result = None
        held = stats()["bytes_in_use"]
        mebibytes = (stats()["peak_bytes_in_use"] - held) // 2**20 + 1
        ballast = jnp.zeros((mebibytes, 2**20), jnp.uint8).block_until_ready()
        added = stats()["bytes_in_use"] - held
        self.seconds_per_step(1)
        del ballast
        return stats()["peak_bytes_in_use"] - added


def measure(name):
    """It needs a process of its own, in which no other step has used the allocator."""
    device = jax.devices("cuda")[0]
    loop = Loop(STEPS[name]())
    loop.seconds_per_step(1)  # compiles
    peak = loop.peak_bytes()
    steps = max(round(SECONDS_PER_TURN / loop.seconds_per_step(2)), 2)
    _, *turns = (loop.seconds_per_step(steps) for _ in range(TURNS + 1))
    if not jnp.isfinite(loop.last_result).all():
        raise ArithmeticError(f"{name} overflowed, so its time is not that of real data.")
    return {
        "seconds": statistics.median(turns),
        "spread": max(turns) / min(turns) - 1,
        "peak": peak,
        "device": device.device_kind,
        "jax": jax.__version__,
    }


def compare(name, measured, hardware):
    """Prints a row, and returns its errors."""
    program = STEPS[name]()
    reports = [tz.explain(program, compiled, hardware=hardware) for compiled in (False, True)]
    times = [each.step_seconds / measured["seconds"] - 1 for each in reports]
    peaks = [each.memory.peak / measured["peak"] - 1 for each in reports]
    row(
        name,
        f"{measured['seconds'] * 1e3:,.2f}",
        *(f"{each:+.0%}" for each in times),
        f"{measured['peak'] / GIB:.2f}",
        *(f"{each:+.0%}" for each in peaks),
    )
    return [abs(each) for each in (*times, *peaks)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("hardware", help="the preset of this machine's GPU, such as h100")
    parser.add_argument("words", nargs="*")
    parser.add_argument("--measured", type=Path)
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")  # the GPU is left to the process that measures
    names = [name for name in STEPS if all(word in name for word in options.words)]
    if not names:
        parser.error(f"No step has those words. The steps are: {'; '.join(STEPS)}")
    file = options.measured
    measured = json.loads(file.read_text()) if file and file.exists() else {}
    errors = {}
    header("Step", "Measured, ms", "Estimate", "Compiled", "Peak, GiB", "Estimate", "Compiled")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        running = {name: pool.submit(measure, name) for name in names if name not in measured}
        for name in names:
            if name in running:
                if failure := running[name].exception():  # as when it does not fit a smaller GPU
                    row(name, f"Failed: {' '.join(str(failure).split()):.300}", *[""] * 5)
                    continue
                measured[name] = running[name].result()
                if file:
                    file.write_text(json.dumps(measured, indent=2) + "\n")
            errors[name] = compare(name, measured[name], options.hardware)
    if not errors:
        sys.exit("No step was measured.")
    for label, summary in (("Mean", statistics.mean), ("Worst", max)):
        cells = [f"{summary(column):.0%}" for column in zip(*errors.values(), strict=True)]
        row(label, "", *cells[:2], "", *cells[2:])
    setups = {f"{measured[name]['device']} with jax {measured[name]['jax']}" for name in errors}
    spread = max(measured[name]["spread"] for name in errors)
    print(f"\nMeasured on {', '.join(sorted(setups))}. Turns differ by at most {spread:.1%}.")
    if len(errors) < len(names):
        sys.exit("The mean and the worst lack the steps that failed.")


if __name__ == "__main__":
    main()
