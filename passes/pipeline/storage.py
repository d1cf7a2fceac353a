"""Moving a stack between the order of the signature and the order of the stages.

A signature can only give each stage a contiguous block of layers. With 2 stages and an interleave
of 2, a stack of 6 layers goes from

    [0 1 2 | 3 4 5]    to    [0 1, 2 - | 3 4, 5 -]    to    [0 1, 3 4 | 2 -, 5 -]

by padding, and then by one collective permute for each of a stage's chunks. That happens in a
manual computation of its own, while FSDP's axes still split the stack.
"""

import math
from collections.abc import Sequence

from tenzr_mlir.ir.bindings import SsaValue, ir
from tenzr_mlir.ir.op_kinds import BARRIER
from tenzr_mlir.ir.values import shape_of
from tenzr_mlir.passes.microbatching import loop_ops
from tenzr_mlir.passes.microbatching.manual import ManualRegion
from tenzr_mlir.passes.pipeline import ops
from tenzr_mlir.passes.pipeline.axes import PipelineAxes
from tenzr_mlir.passes.pipeline.schedule import Schedule
from tenzr_mlir.sharding import Dim, PartitionSpec


class Storage:
    def __init__(self, schedule: Schedule, axes: PipelineAxes) -> None:
        self._schedule, self._mesh, self._axis = schedule, axes.mesh, axes.stage
        self._places = schedule.lap * schedule.chunk_size

    def to_stages(self, stacks: Sequence[SsaValue]) -> list[SsaValue]:
        by_stage = [self._by_stage(self._resized(stack, self._places)) for stack in stacks]
        return self._exchanged(by_stage, is_returning=False)

    def from_stages(self, stacks: Sequence[SsaValue]) -> list[SsaValue]:
        stacks = list(map(self._by_stage, stacks))
        if self._schedule.interleave > 1:
            # XLA would merge a gradient's scatter into the chunks' slices, and so all-reduce it.
            stacks = [loop_ops.create(BARRIER, [stack.type], [stack]).result for stack in stacks]
        in_order = self._exchanged(stacks, is_returning=True)
        return [self._resized(stack, self._schedule.layers) for stack in in_order]

    def _by_stage(self, stack: SsaValue) -> SsaValue:
        """XLA then moves the stage axis and FSDP's axes in two steps, with no full gather."""
        others = [Dim(open=True)] * (len(shape_of(stack)) - 1)
        return loop_ops.constrain(stack, self._mesh.sharding(PartitionSpec(self._axis, *others)))

    def _resized(self, stack: SsaValue, length: int) -> SsaValue:
        (old, *row), blocks = shape_of(stack), self._schedule.blocks
        if old == length:
            return stack
        resize = ops.padded if length > old else ops.truncated
        in_blocks = loop_ops.reshape(stack, (blocks, old // blocks, *row))
        return loop_ops.reshape(resize(in_blocks, 1, length // blocks), (length, *row))

    def _exchanged(self, stacks: Sequence[SsaValue], is_returning: bool) -> list[SsaValue]:
        size = self._schedule.chunk_size
        if self._schedule.interleave == 1 or not stacks:
            return list(stacks)
        region = ManualRegion(self._mesh, [self._axis])
        with ir.InsertionPoint(region.body):
            stage, steps = region.position(self._axis), []
            for moves in self._permutations():
                if is_returning:
                    moves = [(target, source) for source, target in moves]
                sent = [chunk * size for (_, chunk), _ in sorted(moves)]
                received = [chunk * size for _, chunk in sorted(target for _, target in moves)]
                targets = [target for _, (target, _) in sorted(moves)]
                steps.append((ops.look_up(sent, stage), targets, ops.look_up(received, stage)))
            for stack in stacks:
                old = region.take(stack, {0: [self._axis]})
                new = ops.zeros_like(old)
                for source, targets, target in steps:
                    chunk = ops.rows(old, source, size)
                    chunk = ops.send(chunk, self._mesh.mesh, self._axis, targets)
                    new = loop_ops.update_slice(new, chunk, {0: target})
                region.give(new, {0: [self._axis]})
        return region.finish()

    def _permutations(self) -> list[list[tuple[tuple[int, int], tuple[int, int]]]]:
        """Returns moves from a stage and its chunk to another, in which no two share a stage.

        If all stages sent their first chunk at once, those that are `period` apart would send to
        the same one. So each such group starts one chunk later than the group before it.
        """
        stages, interleave = self._schedule.stages, self._schedule.interleave
        period = stages // math.gcd(stages, interleave)

        def move(stage: int, step: int) -> tuple[tuple[int, int], tuple[int, int]]:
            chunk = (step + stage // period) % interleave
            new_chunk, new_stage = divmod(stage * interleave + chunk, stages)
            return (stage, chunk), (new_stage, new_chunk)

        return [[move(stage, step) for stage in range(stages)] for step in range(interleave)]
