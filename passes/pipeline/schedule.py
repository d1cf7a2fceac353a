"""Interleaved 1F1B in lockstep: what each stage does at each tick.

The layers are cut into `stages` x `interleave` *chunks*, and chunk k is on stage k % stages. In
one *tick*, each stage runs one chunk on one microbatch, and sends the result on. A *round* is as
many microbatches as there are stages. For 2 stages and 4 microbatches, with h for the head:

    stage 0    F0 F1 F2 h0 F3 .. .. B0 h2 B1 B2 B3
    stage 1    .. F0 F1 h1 F2 B0 F3 B1 h3 B2 B3 ..

The head runs once a round, with one microbatch on each stage, so no stage has more work than
another. Between two heads, forward and backward ticks take turns.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple


class Unit(NamedTuple):
    """The work of one stage in one tick."""

    microbatch: int
    """In a last round that is not full, it may be one that does not exist."""
    chunk: int
    """Which of the stage's own chunks."""
    slot: int
    """Where the chunk's residuals wait for the backward pass."""
    is_busy: bool


class Tick(NamedTuple):
    kind: Literal["forward", "head", "backward"]
    units: list[Unit]
    """By stage."""


class Schedule(NamedTuple):
    stages: int
    microbatches: int
    interleave: int
    layers: int

    @property
    def rounds(self) -> int:
        return -(-self.microbatches // self.stages)

    @property
    def lap(self) -> int:
        """The ticks of one round, in one direction."""
        return self.stages * self.interleave

    @property
    def ticks(self) -> int:
        """In one direction. The last stage starts `stages` - 1 ticks after the first."""
        return self.rounds * self.lap + self.stages - 1

    @property
    def chunk_size(self) -> int:
        """How many layers a chunk has room for."""
        return -(-self.layers // self.lap)

    @property
    def bubble(self) -> float:
        """The share of the layers' time in which a stage has no microbatch, or no layer."""
        useful = self.microbatches * self.layers / self.stages
        return 1 - useful / (self.ticks * self.chunk_size)

    @property
    def live_chunks(self) -> int:
        """Of how many chunks the first stage holds residuals, with one slot for idle ticks."""
        return min(self.rounds * self.lap, self._lifetime) + 1

    @property
    def shortage(self) -> str:
        """A clause that says so if there are too few layers, or else ""."""
        if self.layers < self.stages:
            return f"{self.stages} stages need as many layers, and the scan has {self.layers}."
        if self.interleave > (most := -(-self.layers // self.stages)):
            return (
                f"interleave = {self.interleave} is more than the {most} of the scan's "
                f"{self.layers} layers that each of {self.stages} stages has."
            )
        return ""

    @property
    def blocks(self) -> int:
        """Into how many equal parts a stack is cut before it is padded, to move no data."""
        return 1 if self.layers % self.stages else self.stages

    def layers_in_order(self) -> list[int | None]:
        """Returns the layers of all chunks, one chunk after another. None is an empty place."""
        size, room = self.layers // self.blocks, self.lap * self.chunk_size // self.blocks
        places = ((block, place) for block in range(self.blocks) for place in range(room))
        return [block * size + place if place < size else None for block, place in places]

    def units(self, is_backward: bool) -> list[Unit]:
        """Returns a stage's work in order, with idle ticks before and after it.

        The stage that starts first begins at the index `stages` - 1, and the next one before that.
        """
        forward = self._forward_units()
        units = [forward[n] for n in self._backward_order()] if is_backward else forward
        idle = self.stages - 1
        before, after = (u._replace(is_busy=False) for u in (units[0], units[-1]))
        if not is_backward:
            before, after = (u._replace(slot=self.live_chunks - 1) for u in (before, after))
        return [before] * idle + units + [after] * idle

    def timeline(self, trains: bool) -> Iterator[Tick]:
        """Yields the ticks in the order in which `builder` runs them."""
        stages, lap, warm_up = self.stages, self.lap, self.lap + self.stages - 1
        forward, backward = self.units(is_backward=False), self.units(is_backward=True)
        forwards = (Tick("forward", forward[t : t + stages][::-1]) for t in range(self.ticks))
        backwards = (Tick("backward", backward[t : t + stages]) for t in range(self.ticks))
        yield from (next(forwards) for _ in range(warm_up))
        for round in range(self.rounds):
            numbers = range(round * stages, (round + 1) * stages)
            yield Tick("head", [Unit(n, 0, 0, n < self.microbatches) for n in numbers])
            for _ in range(lap if round + 1 < self.rounds else 0):
                yield next(forwards)
                yield from [next(backwards)] if trains else ()
        yield from backwards if trains else ()

    @property
    def _lifetime(self) -> int:
        """How many forward units the first stage has run when it runs its first backward one."""
        return self.lap + 2 * self.stages - 1

    def _backward_order(self) -> list[int]:
        """Returns the forward unit that each backward one undoes: a round's last chunk is first."""
        return [
            round * self.lap + chunk * self.stages + position
            for round in range(self.rounds)
            for chunk in reversed(range(self.interleave))
            for position in range(self.stages)
        ]

    def _forward_units(self) -> list[Unit]:
        units: list[Unit] = []
        undone = self._backward_order()
        for number in range(self.rounds * self.lap):
            round, tick = divmod(number, self.lap)
            chunk, position = divmod(tick, self.stages)
            microbatch = round * self.stages + position
            is_new = number < self._lifetime  # else it takes the slot that was freed last
            slot = number if is_new else units[undone[number - self._lifetime]].slot
            units.append(Unit(microbatch, chunk, slot, microbatch < self.microbatches))
        return units
