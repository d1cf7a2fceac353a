"""Writing the loops of a `Schedule`, with copies of the step's `Pieces` in them.

    prologue of rounds 0 and 1
    repeat lap + stages - 1:   forward
    for r in range(rounds - 1):
        head of r;  prologue of r + 2
        repeat lap:            forward;  backward
        epilogue of r - 1
    head of the last round
    repeat lap + stages - 1:   backward
    epilogue of the last two rounds

What one piece makes for another waits in a *ring*, a buffer that is indexed by the microbatch
modulo its length. No ring is longer than four rounds, however many microbatches there are.

A stage that is idle computes on stale values, which may give NaN. So its results are dropped by a
select, and never multiplied by a mask.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tenzr_mlir.ir.bindings import SsaValue, ir
from tenzr_mlir.ir.values import element_type, shape_of
from tenzr_mlir.passes.microbatching import loop_ops
from tenzr_mlir.passes.microbatching.manual import ManualRegion
from tenzr_mlir.passes.microbatching.replicas import Output
from tenzr_mlir.passes.pipeline import ops
from tenzr_mlir.passes.pipeline.axes import PipelineAxes
from tenzr_mlir.passes.pipeline.pieces import Direction, Piece, Pieces, Stack
from tenzr_mlir.passes.pipeline.record import RESIDUALS, mark_buffer
from tenzr_mlir.passes.pipeline.schedule import Schedule
from tenzr_mlir.passes.pipeline.storage import Storage
from tenzr_mlir.passes.pipeline.totals import Totals

Values = dict[SsaValue, SsaValue]
"""The copy of each of some values of the source."""


class _Unit(NamedTuple):
    """A `schedule.Unit` at run time."""

    microbatch: SsaValue
    chunk: SsaValue
    slot: SsaValue
    is_busy: SsaValue


def build_pipeline(
    pieces: Pieces, schedule: Schedule, axes: PipelineAxes
) -> tuple[ir.Operation, dict[Output, SsaValue]]:
    """Returns the manual computation, and the value that stands for each result of the loop."""
    storage, stacks = Storage(schedule, axes), list(dict.fromkeys(pieces.stacks.values()))
    on_stages = storage.to_stages([stack.value for stack in stacks])
    region, local = ManualRegion(axes.mesh, axes.manual), {}
    for stack, value in zip(stacks, on_stages, strict=True):
        if stack.dim is None:
            local[stack] = region.take(value, {0: [axes.stage]}, replicated=axes.context)
        else:
            local[stack] = region.take(value, {0: [axes.stage], stack.dim: axes.data})
    totals = Totals(region, schedule, axes, pieces.by_context)
    with ir.InsertionPoint(region.body):
        _Builder(pieces, schedule, axes, region, local, totals).build()
    results = totals.finish(storage)
    return region.op, results


class _Builder:
    """Its state has a ring for each value that is kept, under the value itself. The other keys are
    pairs of a word and a value.
    """

    def __init__(
        self,
        pieces: Pieces,
        schedule: Schedule,
        axes: PipelineAxes,
        region: ManualRegion,
        stacks: Mapping[Stack, SsaValue],
        totals: Totals,
    ) -> None:
        self._pieces, self._schedule, self._axes = pieces, schedule, axes
        self._region, self._stacks, self._totals = region, stacks, totals
        self._state, self._stage = totals.state, region.position(axes.stage)

    def build(self) -> None:
        pieces, schedule, state = self._pieces, self._schedule, self._state
        lap, rounds, fill = schedule.lap, schedule.rounds, schedule.lap + schedule.stages - 1

        def steady_round(round: SsaValue) -> None:
            def tick(number: SsaValue) -> None:
                backward_tick = ops.plus(ops.times(round, lap), number)
                self._tick(pieces.forward, ops.plus(backward_tick, fill))
                if pieces.backward:
                    self._tick(pieces.backward, backward_tick)

            self._head(round)
            self._prologue(ops.plus(round, 2))
            ops.repeat(lap, state, tick)
            self._epilogue(ops.minus(round, 1))

        self._allocate(pieces.forward, Piece.PROLOGUE)
        ops.repeat(min(rounds, 2), state, self._prologue)
        ops.repeat(fill, state, lambda tick: self._tick(pieces.forward, tick))
        self._allocate(pieces.backward, Piece.HEAD)
        ops.repeat(rounds - 1, state, steady_round)
        self._head(ops.index(rounds - 1))
        if backward := pieces.backward:
            first = schedule.ticks - fill
            ops.repeat(fill, state, lambda tick: self._tick(backward, ops.plus(tick, first)))
        first = max(rounds - 2, 0)
        ops.repeat(rounds - first, state, lambda round: self._epilogue(ops.plus(round, first)))

    def _allocate(self, direction: Direction | None, feeder: Piece) -> None:
        """Makes the state of a scan, and of the piece before it."""
        pieces, schedule, state = self._pieces, self._schedule, self._state
        stages, is_forward = schedule.stages, direction is pieces.forward
        of_backward = pieces.around_scans.slice(
            pieces.backward.needs if pieces.backward else (), pieces.kept[feeder]
        ).inputs
        for value in pieces.kept[feeder]:
            # The backward pass of a round lasts until the prologue of the third one after it.
            rounds = 4 if feeder is Piece.PROLOGUE and value in of_backward else 2
            state[value] = ops.zeros_like(value, rounds * stages)
        if feeder is Piece.HEAD:
            for output in (*pieces.outputs[Piece.HEAD], *pieces.outputs[Piece.EPILOGUE]):
                self._totals.allocate(output, is_by_layer=False)
        if direction is None:
            return
        for carry in direction.carries:
            state["travelling", carry.result] = ops.zeros_like(carry.result)
        for result in self._results_read(direction):
            state["done", result] = ops.zeros_like(result, stages if is_forward else 2 * stages)
        for output in direction.outputs:
            self._totals.allocate(output, is_by_layer=True)
        for row in pieces.residuals.values() if is_forward else ():
            shape = (schedule.live_chunks * schedule.chunk_size, *shape_of(row)[1:])
            ring = loop_ops.filled(shape, element_type(row), 0)
            state["saved", row] = self._pinned(ring, row)

    def _tick(self, direction: Direction, tick: SsaValue) -> None:
        """Runs one chunk on one microbatch, and passes the carries on."""
        schedule, state, stage = self._schedule, self._state, self._stage
        is_forward, last = direction is self._pieces.forward, schedule.stages - 1
        position = ops.plus(tick, ops.minus(last, stage) if is_forward else stage)
        columns = zip(*schedule.units(is_backward=not is_forward), strict=True)
        unit = _Unit(*(ops.look_up(column, position) for column in columns))
        unit = unit._replace(is_busy=ops.equals(unit.is_busy, 1))
        needs = self._compute(direction.needs, unit.microbatch, self._kept(unit.microbatch))
        first_stage, first_chunk = (0, 0) if is_forward else (last, schedule.interleave - 1)
        starts = ops.both(ops.equals(stage, first_stage), ops.equals(unit.chunk, first_chunk))
        for carry in direction.carries:
            key = "travelling", carry.result
            arrived = state[key] if is_forward else self._shifted(state[key], -1)
            state[key] = ops.select(starts, needs[carry.initial], arrived)

        def layer(number: SsaValue) -> None:
            offset = number if is_forward else ops.minus(schedule.chunk_size - 1, number)
            self._layer(direction, unit, offset, needs)

        ops.repeat(schedule.chunk_size, state, layer)
        # Only the stage at the end reads these rings, and the last chunk is the last to write.
        for result in self._results_read(direction):
            self._store(("done", result), unit.microbatch, state["travelling", result])
        for carry in direction.carries if is_forward else ():
            key = "travelling", carry.result
            state[key] = self._shifted(state[key], 1)

    def _layer(self, direction: Direction, unit: _Unit, offset: SsaValue, needs: Values) -> None:
        pieces, schedule, state = self._pieces, self._schedule, self._state
        size, layers = schedule.chunk_size, schedule.layers_in_order()
        row = ops.plus(ops.times(unit.chunk, size), offset)
        slot = ops.plus(ops.times(unit.slot, size), offset)
        chunk = ops.plus(ops.times(unit.chunk, schedule.stages), self._stage)
        place = ops.plus(ops.times(chunk, size), offset)
        layer = ops.look_up([number or 0 for number in layers], place)
        given = dict(needs)
        given |= {carry.argument: state["travelling", carry.result] for carry in direction.carries}
        rows = {*pieces.stacks, *pieces.residuals}
        for value in pieces.in_scans.slice(direction.made, rows).inputs:
            if value in pieces.stacks:
                given[value] = self._row_of(value, row, unit.microbatch)
            elif value in pieces.residuals:
                given[value] = ops.rows(state["saved", pieces.residuals[value]], slot)
            elif value not in given:  # a counter
                counts_up = value in pieces.forward.counters
                counter = layer if counts_up else ops.minus(schedule.layers - 1, layer)
                given[value] = loop_ops.convert(counter, element_type(value))
        copies = pieces.in_scans.copy(direction.made, given, self._from_outside)
        made = dict(zip(direction.made, copies, strict=True))
        is_layer = None
        if None in layers:
            is_layer = ops.equals(ops.look_up([number is not None for number in layers], place), 1)
        for carry in direction.carries:
            key, new = ("travelling", carry.result), made[carry.following]
            state[key] = ops.select(is_layer, new, state[key]) if is_layer else new
        rings = dict.fromkeys(pieces.residuals.values()) if direction is pieces.forward else ()
        for number, saved in enumerate(rings):
            ring = loop_ops.update_slice(state["saved", saved], made[saved], {0: slot})
            mark_buffer(ring, RESIDUALS, number)
            state["saved", saved] = self._pinned(ring, saved)
        for output, part in direction.outputs.items():
            self._totals.add_row(output, made[part], row, unit.microbatch, unit.is_busy)

    def _row_of(self, read: SsaValue, row: SsaValue, microbatch: SsaValue) -> SsaValue:
        stack = self._pieces.stacks[read]
        local = self._stacks[stack]
        if stack.dim is None:
            return ops.rows(local, row)
        starts = {0: row, stack.dim: microbatch}
        sizes = [1 if dim in starts else size for dim, size in enumerate(shape_of(local))]
        return loop_ops.reshape(loop_ops.dynamic_slice(local, starts, sizes), shape_of(read))

    def _prologue(self, round: SsaValue) -> None:
        """A lookup is repeated on every stage, which is faster than sending its result."""
        kept = self._pieces.kept[Piece.PROLOGUE]
        if self._pieces.has_matmuls(kept):
            self._share(round, self._compute(kept, self._own_microbatch(round), {}))
        elif kept:

            def embed(microbatch: SsaValue) -> None:
                for value, copy in self._compute(kept, microbatch, {}).items():
                    self._store(value, microbatch, copy)

            self._for_each_microbatch(round, embed)

    def _head(self, round: SsaValue) -> None:
        pieces, microbatch = self._pieces, self._own_microbatch(round)
        kept, outputs = pieces.kept[Piece.HEAD], pieces.outputs[Piece.HEAD]
        given = self._deal_out(pieces.forward, self._schedule.stages - 1, round)
        made = self._compute([*kept, *(output.part for output in outputs)], microbatch, given)
        self._add_to_totals(outputs, made, round, self._exists(microbatch))
        self._share(round, {value: made[value] for value in kept})

    def _epilogue(self, round: SsaValue) -> None:
        """Like the prologue, it is dealt out among the stages only if it has matmuls."""
        pieces, outputs = self._pieces, self._pieces.outputs[Piece.EPILOGUE]
        if not outputs or (backward := pieces.backward) is None:
            return
        parts = [output.part for output in outputs]

        def run(microbatch: SsaValue, results: Values, counts: SsaValue) -> None:
            made = self._compute(parts, microbatch, self._kept(microbatch, Piece.HEAD) | results)
            self._add_to_totals(outputs, made, round, counts)

        def run_on_first_stage(microbatch: SsaValue) -> None:
            results = {v: self._load(("done", v), microbatch) for v in self._results_read(backward)}
            run(microbatch, results, ops.both(self._exists(microbatch), ops.equals(self._stage, 0)))

        has_matmuls = pieces.has_matmuls(parts, pieces.kept[Piece.HEAD])
        if has_matmuls or any(output.dim is not None for output in outputs):
            microbatch = self._own_microbatch(round)
            run(microbatch, self._deal_out(backward, 0, round), self._exists(microbatch))
        else:
            self._for_each_microbatch(round, run_on_first_stage)

    def _add_to_totals(
        self, outputs: Iterable[Output], made: Values, round: SsaValue, counts: SsaValue
    ) -> None:
        for output in outputs:
            self._totals.add(output, made[output.part], round, counts)

    def _deal_out(self, direction: Direction, source: int, round: SsaValue) -> Values:
        """Gives each stage the scan's results for its own microbatch, which `source` has.

        They go around the ring of stages, those for the farthest stage first.
        """
        stages, state = self._schedule.stages, self._state
        results, is_source = self._results_read(direction), ops.equals(self._stage, source)
        if not results:
            return {}

        def feed(position: SsaValue) -> None:
            target = ops.modulo(ops.minus(source + stages - 1, position), stages)
            microbatch = ops.plus(ops.times(round, stages), target)
            for value in results:
                new = self._load(("done", value), microbatch)
                state["dealt", value] = ops.select(is_source, new, state["dealt", value])

        def step(position: SsaValue) -> None:
            feed(position)
            for value in results:
                state["dealt", value] = self._shifted(state["dealt", value], 1)

        state.update({("dealt", value): ops.zeros_like(value) for value in results})
        ops.repeat(stages - 1, state, step)
        feed(ops.index(stages - 1))
        return {value: state.pop(("dealt", value)) for value in results}

    def _share(self, round: SsaValue, made: Values) -> None:
        """Stores what each stage has made for its own microbatch in the rings of all stages."""
        stages, state = self._schedule.stages, self._state

        def step(number: SsaValue) -> None:
            maker = ops.modulo(ops.minus(ops.plus(self._stage, stages - 1), number), stages)
            for value in made:
                state["shared", value] = arrived = self._shifted(state["shared", value], 1)
                self._store(value, ops.plus(ops.times(round, stages), maker), arrived)

        for value, copy in made.items():
            self._store(value, self._own_microbatch(round), copy)
            state["shared", value] = copy
        ops.repeat(stages - 1 if made else 0, state, step)
        for value in made:
            del state["shared", value]

    def _results_read(self, direction: Direction) -> list[SsaValue]:
        """Returns the results of a scan that the piece after it reads."""
        pieces = self._pieces
        is_forward = direction is pieces.forward
        outputs = pieces.outputs[Piece.HEAD if is_forward else Piece.EPILOGUE]
        wanted = [output.part for output in outputs] + pieces.kept[Piece.HEAD] * is_forward
        read = set(pieces.around_scans.slice(wanted).inputs)
        return [carry.result for carry in direction.carries if carry.result in read]

    def _compute(self, wanted: Sequence[SsaValue], microbatch: SsaValue, given: Values) -> Values:
        given = given | {self._pieces.counter: microbatch}
        copies = self._pieces.around_scans.copy(wanted, given, self._from_outside)
        return dict(zip(wanted, copies, strict=True))

    def _from_outside(self, value: SsaValue) -> SsaValue:
        dim = self._pieces.inputs.get(value)
        return self._region.take(value, None if dim is None else {dim: self._axes.data})

    def _kept(self, microbatch: SsaValue, *pieces: Piece) -> Values:
        """XLA drops the loads that nothing reads."""
        kept = (value for piece in pieces or Piece for value in self._pieces.kept.get(piece, ()))
        return {value: self._load(value, microbatch) for value in kept if value in self._state}

    def _load(self, ring: Hashable, microbatch: SsaValue) -> SsaValue:
        buffer = self._state[ring]
        return ops.take(buffer, ops.modulo(microbatch, shape_of(buffer)[0]))

    def _store(self, ring: Hashable, microbatch: SsaValue, value: SsaValue) -> None:
        buffer = self._state[ring]
        self._state[ring] = ops.put(buffer, ops.modulo(microbatch, shape_of(buffer)[0]), value)

    def _for_each_microbatch(self, round: SsaValue, body: Callable[[SsaValue], None]) -> None:
        first = ops.times(round, self._schedule.stages)
        ops.repeat(self._schedule.stages, self._state, lambda n: body(ops.plus(first, n)))

    def _own_microbatch(self, round: SsaValue) -> SsaValue:
        return ops.plus(ops.times(round, self._schedule.stages), self._stage)

    def _exists(self, microbatch: SsaValue) -> SsaValue:
        is_below = loop_ops.compare("LT", microbatch, self._schedule.microbatches)
        return ops.both(loop_ops.compare("GE", microbatch, 0), is_below)

    def _shifted(self, value: SsaValue, by: int) -> SsaValue:
        stages = self._schedule.stages
        targets = [(stage + by) % stages for stage in range(stages)]
        return (
            ops.send(value, self._axes.mesh.mesh, self._axes.stage, targets)
            if stages > 1
            else value
        )

    def _pinned(self, ring: SsaValue, row: SsaValue) -> SsaValue:
        """With another sharding than its rows, XLA would reshard the whole ring at every tick."""
        sharding: Any = self._pieces.pins.get(row)
        return ring if sharding is None else loop_ops.constrain(ring, sharding)
