"""Each device's share of the loop's results, and how the shares are joined after the pipeline.

| A result of | For a sum, a device has | For each example, it has |
|---|---|---|
| The layers | Its own layers' rows | Those rows, for its replica's microbatches |
| The head or the epilogue | The sum over its own microbatches | One microbatch for each round |

A sum leaves the manual computation with a new first dimension for the devices, and a plain
reduction follows. So XLA can scatter a gradient straight into the optimizer's layout.
"""

from collections.abc import Collection, Mapping

from tenzr_mlir.ir.bindings import SsaValue, ir
from tenzr_mlir.ir.op_kinds import ADD
from tenzr_mlir.ir.values import element_type, shape_of
from tenzr_mlir.passes.microbatching import loop_ops
from tenzr_mlir.passes.microbatching.manual import ManualRegion, Split
from tenzr_mlir.passes.microbatching.replicas import Output
from tenzr_mlir.passes.pipeline import ops
from tenzr_mlir.passes.pipeline.axes import PipelineAxes
from tenzr_mlir.passes.pipeline.record import GRADIENTS, mark_buffer
from tenzr_mlir.passes.pipeline.schedule import Schedule
from tenzr_mlir.passes.pipeline.storage import Storage
from tenzr_mlir.sharding import Dim, PartitionSpec


class Totals:
    """Keeps its buffers in `state`, which the pipeline's loops carry, under their outputs.

    Those of the outputs `by_context` have one more first dimension, as their parts do.
    """

    def __init__(
        self,
        region: ManualRegion,
        schedule: Schedule,
        axes: PipelineAxes,
        by_context: Collection[Output],
    ) -> None:
        self.state: ops.State = {}
        self._region, self._schedule, self._axes = region, schedule, axes
        self._by_context, self._is_by_layer = by_context, dict[Output, bool]()
        self._rows = schedule.interleave * schedule.chunk_size

    def allocate(self, output: Output, is_by_layer: bool) -> None:
        schedule, shape = self._schedule, list(shape_of(output.total))
        if is_by_layer:
            shape[0] = self._rows + bool(output.combiner)
        if output.dim is not None:
            shape[output.dim] = schedule.microbatches if is_by_layer else schedule.rounds
        if output in self._by_context:
            shape.insert(0, self._axes.size(*self._axes.context))
        empty = loop_ops.identity(output.combiner or ADD, tuple(shape), element_type(output.total))
        self.state[output], self._is_by_layer[output] = self._pinned(output, empty), is_by_layer

    def add(self, output: Output, part: SsaValue, round: SsaValue, counts: SsaValue) -> None:
        self._update(output, part, {} if output.dim is None else {output.dim: round}, counts)

    def add_row(
        self, output: Output, part: SsaValue, row: SsaValue, microbatch: SsaValue, counts: SsaValue
    ) -> None:
        part = loop_ops.convert(part, element_type(output.total))
        if output.combiner:
            # With a select or a reshape in it, XLA would split the update into two kernels. So an
            # idle tick adds to a spare row.
            row = ops.select(counts, row, ops.index(self._rows))
            self._update(output, part, {self._layer_dim(output): row}, None)
        elif output.dim is None:
            self._update(output, part, {0: row}, counts)
        else:
            part = loop_ops.reshape(part, (1, *shape_of(output.part)[1:]))
            self._update(output, part, {0: row, output.dim: microbatch}, counts)

    def finish(self, storage: Storage) -> dict[Output, SsaValue]:
        """Ends the manual computation, and returns each result as the loop had it."""
        with ir.InsertionPoint(self._region.body):
            for output in self._is_by_layer:
                self._region.give(*self._leaving(output))
        results = zip(self._is_by_layer, self._region.finish(), strict=True)
        joined = {output: self._joined(output, parts) for output, parts in results}
        stacks = [output for output in joined if self._is_by_layer[output]]
        in_order = storage.from_stages([joined[output] for output in stacks])
        return joined | dict(zip(stacks, in_order, strict=True))

    def _update(
        self,
        output: Output,
        part: SsaValue,
        starts: Mapping[int, SsaValue],
        counts: SsaValue | None,
    ) -> None:
        total, part = self.state[output], self._pinned(output, part)
        old = loop_ops.dynamic_slice(total, starts, shape_of(part)) if starts else total
        new = loop_ops.binary(output.combiner, old, part) if output.combiner else part
        new = new if counts is None else ops.select(counts, new, old)
        self.state[output] = loop_ops.update_slice(total, new, starts) if starts else new
        if output.combiner:
            mark_buffer(self.state[output], GRADIENTS, list(self._is_by_layer).index(output))

    def _leaving(self, output: Output) -> tuple[SsaValue, Split]:
        total, stage, data, dim = (
            self.state[output],
            [self._axes.stage],
            self._axes.data,
            output.dim,
        )
        if self._is_by_layer[output]:
            if not output.combiner:
                return total, {0: stage} | ({dim: data} if dim else {})
            total = ops.truncated(total, layers := self._layer_dim(output), self._rows)
            return loop_ops.reshape(total, (1, *shape_of(total))), {0: data, 1 + layers: stage}
        shape = shape_of(total)
        if dim is None:
            return loop_ops.reshape(total, (1, *shape)), {0: data * bool(output.combiner) + stage}
        # The microbatches are in the order of replica, round and stage.
        spread = (*shape[:dim], 1, shape[dim], 1, *shape[dim + 1 :])
        return loop_ops.reshape(total, spread), {dim: data, dim + 2: stage}

    def _joined(self, output: Output, parts: SsaValue) -> SsaValue:
        if output.combiner:
            return output.reduced(parts)
        if self._is_by_layer[output]:
            return parts
        shape, dim = shape_of(parts), output.dim
        if dim is None:  # the first stage has run a microbatch, even if there are too few for all
            parts = ops.truncated(parts, 0, 1)
        else:
            by_replica = (*shape[: dim + 1], shape[dim + 1] * shape[dim + 2], *shape[dim + 3 :])
            parts = loop_ops.reshape(parts, by_replica)
            parts = ops.truncated(parts, dim + 1, self._schedule.microbatches)
        return loop_ops.reshape(parts, shape_of(output.total))

    def _layer_dim(self, output: Output) -> int:
        return int(output in self._by_context)

    def _pinned(self, output: Output, value: SsaValue) -> SsaValue:
        if output not in self._by_context:
            return value
        spec = PartitionSpec(self._axes.context, *[Dim(open=True)] * (len(shape_of(value)) - 1))
        return loop_ops.constrain(value, self._axes.mesh.sharding(spec))
