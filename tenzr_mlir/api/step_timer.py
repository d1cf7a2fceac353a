"""Times a sharded program in this process, with seeded inputs, and reads its peak memory."""

import os
import statistics
import time
from collections.abc import Iterable, Mapping
from typing import Any

import jax

from tenzr_mlir.analysis.plan_records import FailedRun, Measurement
from tenzr_mlir.api.compiled_step import CompiledStep
from tenzr_mlir.api.feed import Feed
from tenzr_mlir.api.program import Program
from tenzr_mlir.cost.memory import total_memory
from tenzr_mlir.model.types import describe_bytes
from tenzr_mlir.support.errors import TenzrError
from tenzr_mlir.support.grouping import grouped

# A short step is noisy, so it runs until the runs add up to this long, within these counts.
_ENOUGH_SECONDS, _LEAST_RUNS, _MOST_RUNS = 1.0, 3, 100
_OUT_OF_MEMORY = ("resource_exhausted", "out of memory", "bad_alloc", "cannot allocate memory")
_MAX_CAUSE = 300  # characters, since XLA's errors can list every buffer


def time_step(program: Program, dims: Mapping[str, int]) -> Measurement | FailedRun:
    feed = Feed(program, {}, dims)
    try:
        step = CompiledStep(program, feed, seed=0)
        devices = step.shardings[0].device_set if step.shardings else jax.devices()[:1]
        counted = _counted_peak(step.executable)
        # Virtual devices share the host's memory, which a system may promise and then not have.
        if jax.default_backend() == "cpu" and counted * len(devices) > (room := _host_memory()):
            needed, has = describe_bytes(counted * len(devices)), describe_bytes(room)
            return FailedRun(True, f"The devices need {needed}, and their host has {has}.")
        before = {device: device.memory_stats() for device in devices}
        with step.runner.settings():
            times = _run_times(step)
    except (TenzrError, MemoryError) as error:
        return failed_run("Out of memory on the host." if isinstance(error, MemoryError) else error)
    observed = observed_peak((before[device], device.memory_stats()) for device in devices)
    return Measurement(statistics.median(times), len(times), observed or counted, bool(observed))


def _run_times(step: CompiledStep) -> list[float]:
    inputs = step.inputs()
    _run_once(step, inputs)  # it loads kernels, and sets up the collectives
    times: list[float] = []
    while len(times) < _LEAST_RUNS or (sum(times) < _ENOUGH_SECONDS and len(times) < _MOST_RUNS):
        times.append(_run_once(step, inputs))
    return times


def _run_once(step: CompiledStep, inputs: list[Any]) -> float:
    """Times a step, and replaces the inputs that it was donated by its results, as a loop does.

    To keep copies of those inputs would take memory that the plan does not count on.
    """
    started = time.perf_counter()
    results = step.run(inputs)
    seconds = time.perf_counter() - started
    unused = grouped(results, lambda result: (result.shape, result.dtype))
    for number, (array, sharding) in enumerate(zip(inputs, step.shardings, strict=True)):
        if array.is_deleted():
            alike = unused.get((array.shape, array.dtype))
            inputs[number] = jax.device_put(alike.pop(0), sharding) if alike else step.input(number)
    jax.block_until_ready(inputs)
    return seconds


def observed_peak(readings: Iterable[tuple[Any, Any]]) -> int | None:
    """Takes each device's `memory_stats` from before and after the runs, and returns their peak.

    An allocator's peak cannot be reset. If the runs did not raise it, theirs is not known.
    """
    peaks = [
        after["peak_bytes_in_use"] - before["bytes_in_use"]
        for before, after in readings
        if before and after.get("peak_bytes_in_use", 0) > before.get("peak_bytes_in_use", 0)
    ]
    return max(peaks, default=None)


def _counted_peak(executable: Any) -> int:
    stats = executable.memory_analysis()
    parts = ("argument", "output", "alias", "temp")
    return total_memory(*(getattr(stats, f"{part}_size_in_bytes") for part in parts)).peak


def _host_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def failed_run(error: object) -> FailedRun:
    cause = " ".join(str(error).split())
    return FailedRun(any(sign in cause.lower() for sign in _OUT_OF_MEMORY), cause[:_MAX_CAUSE])
