"""The wording of a pipeline's account, and the drawing of its schedule."""

from collections.abc import Iterator
from typing import NamedTuple

from tenzr_mlir.analysis.schema import Explanation, PipelineAccount
from tenzr_mlir.model.types import describe_bytes
from tenzr_mlir.passes.pipeline.schedule import Schedule
from tenzr_mlir.report.words import describe_share
from tenzr_mlir.support.errors import plural, quote

_WIDTHS = {"forward": 1, "head": 1, "backward": 2}  # a backward pass has twice the flops
_MOST_CELLS = 6000


class Cell(NamedTuple):
    """One busy tick of one stage. The unit of `start` and `width` is a forward tick."""

    kind: str
    stage: int
    start: int
    width: int
    microbatch: int
    chunk: int


class Drawing(NamedTuple):
    cells: list[Cell]
    width: int
    microbatches: int
    """A long schedule is drawn with fewer, since its rounds in the middle are all alike."""


def sentences(report: Explanation) -> Iterator[str]:
    """Yields one each on the schedule, the memory of a stage, and the traffic between stages."""
    if (account := report.pipeline) is None:
        return
    yield (
        f"{plural(account.stages, 'stage')} along {quote(account.axis)}, "
        f"{account.microbatches} microbatches, interleave {account.interleave}: the bubble is "
        f"{describe_share(account.bubble)} of the layers' time"
    )
    held = {
        "its layers' weights": account.weight_bytes,
        "gradients": account.gradient_bytes,
        "residuals": account.residual_bytes,
    }
    parts = ", ".join(f"{name} {describe_bytes(size)}" for name, size in held.items() if size)
    yield f"each stage peaks at {describe_bytes(report.memory.peak)} a device, with {parts}"
    yield (
        f"between stages, a device sends {describe_bytes(account.activation_wire_bytes)} of "
        f"activations and {describe_bytes(account.weight_wire_bytes)} of weights and results"
    )


def drawing(account: PipelineAccount) -> Drawing:
    stages, interleave = account.stages, account.interleave
    rounds = max(_MOST_CELLS // (2 * stages * stages * interleave), 1)
    microbatches = min(account.microbatches, rounds * stages)
    schedule, cells, now = Schedule(stages, microbatches, interleave, account.layers), [], 0
    for kind, units in schedule.timeline(account.trains):
        for stage, unit in enumerate(units):
            if unit.is_busy:
                cells.append(Cell(kind, stage, now, _WIDTHS[kind], unit.microbatch, unit.chunk))
        now += _WIDTHS[kind]
    return Drawing(cells, now, microbatches)
