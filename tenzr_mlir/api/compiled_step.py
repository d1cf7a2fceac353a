"""A program that is compiled ahead of time for a feed's inputs, to be run and timed."""

import time
from typing import Any, cast

import jax

from tenzr_mlir.api.feed import Feed
from tenzr_mlir.api.program import Program, dispatcher_of
from tenzr_mlir.model.types import element_bytes
from tenzr_mlir.runtime.dtypes import is_key, to_jax
from tenzr_mlir.runtime.runner import wait_for


class CompiledStep:
    """Use its methods inside `runner.settings()`."""

    def __init__(self, program: Program, feed: Feed, seed: int) -> None:
        self._feed, self._seed = feed, seed
        self.runner = dispatcher_of(program).runner_for()
        started = time.perf_counter()
        self.executable, self.shardings = self.runner.compile(feed.shapes)
        self.compile_seconds = time.perf_counter() - started
        self._has_sub_byte = any(element_bytes(arg.dtype, 1) != 1 for arg in program.arguments)

    def inputs(self) -> list[Any]:
        return [self.input(number) for number in range(len(self.shardings))]

    def input(self, number: int) -> Any:
        """Returns an argument on the devices. Each process reads only its own devices' shards."""
        stored, dtype = self._feed.tensor(number, self._seed), self._feed.dtypes[number]
        sharding = self.shardings[number]
        array = jax.make_array_from_callback(stored.shape, sharding, cast(Any, stored.read))
        if is_key(dtype):
            return jax.device_put(to_jax(array, dtype), sharding)
        return array.block_until_ready()  # so that its host copy goes before the next is read

    def run(self, inputs: list[Any]) -> list[Any]:
        """Runs one step, and waits for its results."""
        # In jax 0.10, a function that was compiled ahead of time refuses every sub-byte array.
        if self._has_sub_byte:
            return wait_for(self.runner.run_flat(inputs))
        return wait_for(self.executable(*inputs))
