"""`tenzr run`: reads the inputs onto the devices, runs the program, and writes its results."""

import os
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from tenzr_mlir.api.compiled_step import CompiledStep
from tenzr_mlir.api.feed import Feed
from tenzr_mlir.api.load import load
from tenzr_mlir.api.program import Program
from tenzr_mlir.cli.outputs import Outputs, refusal
from tenzr_mlir.ir.ops import nested_ops
from tenzr_mlir.kernels.targets import is_kernel, target_of
from tenzr_mlir.model.types import describe_type
from tenzr_mlir.report.groups import unique_paths
from tenzr_mlir.report.terminal import Terminal
from tenzr_mlir.runtime import tensor_files
from tenzr_mlir.runtime.comparing import default_tolerance, widened
from tenzr_mlir.runtime.devices import Cluster, devices_needed, provide_devices
from tenzr_mlir.runtime.dtypes import stored_type, without_key_type
from tenzr_mlir.runtime.replicas import Disagreement, compare_replicas
from tenzr_mlir.runtime.runner import reading_results
from tenzr_mlir.sharding.named import undivided, ways
from tenzr_mlir.support.errors import TenzrError, plural, quote, some, warn


def read_inputs(
    program: Program, files: Sequence[str], ignore: Sequence[str], dims: dict[str, int]
) -> Feed:
    """Returns the inputs, which come either all from files or all from the seed."""
    feed = Feed(program, tensor_files.open_tensors(files), dims, ignore=ignore)
    if files:
        feed.require_all()
    else:
        Terminal(stderr=True).say("There are no --inputs, so they are seeded.")
    # `shard` could not know whether the mesh divides a symbolic size.
    for argument, shape in zip(program.arguments, feed.shapes, strict=True):
        if program.mesh and argument.spec:
            for _, size, dim in undivided(program.mesh, argument.spec.dims, shape):
                split = f"split {ways(program.mesh, dim)} ways"
                raise TenzrError(f"{argument.path} has the size {size} where it is {split}.")
    return feed


def run_program(
    program: Program,
    feed: Feed,
    seed: int,
    output: Path | None,
    repeat: int | None,
    cluster: Cluster | None,
) -> None:
    keys = unique_paths(program.results)
    if output:
        avals: Any = program.to_exported().out_avals
        dtypes = (stored_type(aval.dtype)[1] for aval in avals)
        tensor_files.check_savable(output, dict(zip(keys, dtypes, strict=True)))
    (program,) = with_devices(program, cluster=cluster)
    try:
        results = _execute(program, feed, seed, repeat)
        with reading_results():
            disagreements = list(map(compare_replicas, results))
            arrays = _gather(results)
    except (ValueError, jax.errors.JaxRuntimeError) as error:
        if cluster is None:
            raise
        Terminal(stderr=True).say(f"{error} Another process may have died.", "bold red", "error")
        os._exit(2)  # a normal exit would wait for that process
    for key, result, disagreement in zip(keys, results, disagreements, strict=True):
        if disagreement:
            _report_copies(key, result.dtype, disagreement)
    if jax.process_index() != 0:
        return
    if output is None:
        _print_means(program, keys, arrays)
    else:
        tensor_files.save_tensors(output, dict(zip(keys, arrays, strict=True)))


def with_devices(*programs: Program, cluster: Cluster | None = None) -> tuple[Program, ...]:
    """Finds devices for the last program's platform, and returns programs that run on them."""
    count = max(devices_needed(program.mesh, program.to_exported()) for program in programs)
    message, platform = provide_devices(count, programs[-1].to_exported(), cluster)
    if platform:
        programs = tuple(_on_cpus(program, platform, count) for program in programs)
    Terminal(stderr=True).say(message)
    return programs


def _on_cpus(program: Program, platform: str, count: int) -> Program:
    """Lets the CPU run an export for an accelerator.

    A machine with one GPU exports for it by default, and yet cannot run a plan for eight. Only its
    kernels tie such a module to the platform.
    """
    exported = program.to_exported()
    if tuple(exported.platforms) != (platform,):
        return program
    module = program.to_module()
    if kernels := sorted({target_of(op) for op in nested_ops(module.operation) if is_kernel(op)}):
        raise TenzrError(
            f"There are not {count} {platform} devices, and virtual CPU devices cannot run "
            f"{some(kernels)}."
        )
    checks = (*exported.disabled_safety_checks, jax.export.DisabledSafetyCheck.platform())
    return load(replace(exported, disabled_safety_checks=checks))


def check_replaceable(output: Path, program: Program, outputs: Outputs) -> None:
    """Refuses to replace tensors that are not results, such as a checkpoint's."""
    stored = outputs.tensors_in(output)
    keys = set(unique_paths(program.results))
    if others := [key for key in stored if key not in keys and key.split("/")[0] != "result"]:
        raise refusal(output, f"which holds {some(map(quote, others), limit=3)} and not results")


def _execute(program: Program, feed: Feed, seed: int, repeat: int | None) -> list[Any]:
    """Compiles and runs the program, after `repeat` timed runs, and returns its results."""
    step = CompiledStep(program, feed, seed)
    with step.runner.settings():
        inputs = step.inputs()
        if repeat:
            # The first run only warms up.
            _, *times = (_milliseconds(step, inputs, program) for _ in range(repeat + 1))
            Terminal(stderr=True).say(
                f"Compile time {step.compile_seconds:.3f} s. "
                f"Step time {statistics.median(times):.3f} ms, "
                f"the median of {plural(repeat, 'run')}; the least {min(times):.3f} ms."
            )
        return step.run(inputs)


def _milliseconds(step: CompiledStep, inputs: list[Any], program: Program) -> float:
    """Times one step. It gets copies of the arrays that it donates, since those are used again."""
    pairs = zip(inputs, program.arguments, strict=True)
    copies = jax.block_until_ready([array.copy() if arg.donated else array for array, arg in pairs])
    started = time.perf_counter()
    step.run(copies)
    return (time.perf_counter() - started) * 1e3


def _report_copies(key: str, dtype: Any, copies: Disagreement) -> None:
    """Refuses a result whose copies differ, unless rounding explains it, as atomic adds can."""
    message = f"The copies of {key} are not equal: {copies.describe()}."
    if copies.error > default_tolerance(dtype):
        raise TenzrError(
            f"{message} The result has no one value. If a shard_map returns it, its out_specs "
            "leave out an axis along which it varies."
        )
    warn(f"{message} The error is only {copies.error:.1e}, so one of them is taken.")


def _gather(results: list[Any]) -> list[Any]:
    """Returns the results as NumPy arrays in process 0, and nothing in the others."""
    arrays = []
    for result in results:
        data = without_key_type(result)
        if not data.is_fully_addressable:
            data = multihost_utils.process_allgather(data, tiled=True)
        if jax.process_index() == 0:
            arrays.append(np.asarray(data))
    return arrays


def _print_means(program: Program, keys: list[str], arrays: list[Any]) -> None:
    rows = []
    for key, array, result in zip(keys, arrays, program.results, strict=True):
        mean = f"{widened(array).mean():.6g}" if array.size else ""
        rows.append((key, describe_type(array.shape, result.dtype), mean))
    Terminal().table(("result", "type", "mean"), rows)
