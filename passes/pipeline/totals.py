"""Each device's share of the loop's results, and how the shares are joined after the pipeline.

| A result of | For a sum, a device has | For each example, it has |
|---|---|---|
| The layers | Its own layers' rows | Those rows, for its replica's microbatches |
| The head or the epilogue | The sum over its own microbatches | One microbatch for each round |

A sum leaves the manual computation with a new first dimension for the devices, and a plain
reduction follows. So XLA can scatter a gradient straight into the optimizer's layout.
"""

from collections.abc import Mapping, Sequence

from tenzr_mlir.ir.bindings import SsaValue, ir
from tenzr_mlir.ir.values import element_type, shape_of
from tenzr_mlir.passes.microbatching import loop_ops
from tenzr_mlir.passes.microbatching.manual import ManualRegion
from tenzr_mlir.passes.microbatching.replicas import Output
from tenzr_mlir.passes.pipeline import ops
from tenzr_mlir.passes.pipeline.schedule import Schedule
from tenzr_mlir.passes.pipeline.storage import Storage


class Totals:
    """Keeps its buffers in `state`, which the pipeline's loops carry, under their outputs."""

    def __init__(
        self, region: ManualRegion, schedule: Schedule, axis: str, data_axes: Sequence[str]
    ) -> None:
        self.state: ops.State = {}
        self._region, self._schedule, self._axis, self._data_axes = (
            region,
            schedule,
            axis,
            data_axes,
        )
        self._rows = schedule.interleave * schedule.chunk_size
        self._is_by_layer: dict[Output, bool] = {}

    def allocate(self, output: Output, is_by_layer: bool) -> None:
        schedule, shape, element = (
            self._schedule,
            list(shape_of(output.total)),
            element_type(output.total),
        )
        if is_by_layer:
            shape[0] = self._rows + bool(output.combiner)
        if output.dim is not None:
            shape[output.dim] = schedule.microbatches if is_by_layer else schedule.rounds
        if output.combiner:
            self.state[output] = loop_ops.identity(output.combiner, tuple(shape), element)
        else:
            self.state[output] = loop_ops.filled(tuple(shape), element, 0)
        self._is_by_layer[output] = is_by_layer

    def add(self, output: Output, part: SsaValue, round: SsaValue, counts: SsaValue) -> None:
        self._update(output, part, {} if output.dim is None else {output.dim: round}, counts)

    def add_row(
        self, output: Output, part: SsaValue, row: SsaValue, microbatch: SsaValue, counts: SsaValue
    ) -> None:
        part = loop_ops.convert(part, element_type(output.total))
        if output.combiner:
            # With a select or a reshape in it, XLA would split the update into two kernels. So an
            # idle tick adds to a spare row.
            self._update(output, part, {0: ops.select(counts, row, ops.index(self._rows))}, None)
        elif output.dim is None:
            self._update(output, part, {0: row}, counts)
        else:
            part = loop_ops.reshape(part, (1, *shape_of(output.part)[1:]))
            self._update(output, part, {0: row, output.dim: microbatch}, counts)

    def finish(self, storage: Storage) -> dict[Output, SsaValue]:
        """Ends the manual computation, and returns each result as the loop had it."""
        with ir.InsertionPoint(self._region.body):
            for output in self._is_by_layer:
                self._give(output)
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
        total = self.state[output]
        old = loop_ops.dynamic_slice(total, starts, shape_of(part)) if starts else total
        new = loop_ops.binary(output.combiner, old, part) if output.combiner else part
        new = new if counts is None else ops.select(counts, new, old)
        self.state[output] = loop_ops.update_slice(total, new, starts) if starts else new

    def _give(self, output: Output) -> None:
        total, stage, data, dim = self.state[output], [self._axis], self._data_axes, output.dim
        if self._is_by_layer[output]:
            total = ops.truncated(total, 0, self._rows)
        shape, split = (1, *shape_of(total)), {0: [*data, *stage] if output.combiner else stage}
        if self._is_by_layer[output]:
            if output.combiner:
                split = {0: [*data], 1: stage}
            else:
                shape, split = shape[1:], {0: stage} | ({dim: [*data]} if dim else {})
        elif dim is not None:  # the microbatches are in the order of replica, round and stage
            before, rounds, after = shape[1 : dim + 1], shape[dim + 1], shape[dim + 2 :]
            shape, split = (*before, 1, rounds, 1, *after), {dim: [*data], dim + 2: stage}
        self._region.give(loop_ops.reshape(total, shape), split)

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
