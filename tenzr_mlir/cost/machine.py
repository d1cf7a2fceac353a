"""The seconds of one kernel and of one collective, on some hardware that is laid out as a mesh."""

import math
from functools import cache
from typing import NamedTuple

from tenzr_mlir.cost.chips import CHIPS, Chip
from tenzr_mlir.cost.hardware import DEFAULT_AXIS, Hardware, check_axes, given_rates
from tenzr_mlir.cost.network import wire_bytes
from tenzr_mlir.cost.precision import Precision
from tenzr_mlir.cost.topology import Path, path_of
from tenzr_mlir.sharding import Mesh
from tenzr_mlir.spmd.collective import ALL_GATHER, CollectiveOp

_ROWS_AT_ONCE = 8  # a matrix unit streams its shortest dimension, and pads only the other two


class Work(NamedTuple):
    """What one kernel does on one device."""

    flops: int = 0
    nbytes: int = 0
    """What it reads and writes in the device's memory."""
    sides: tuple[int, ...] = ()
    """The m, n and k of a product. A custom call has none."""
    precision: Precision = Precision()


class Machine:
    """Without a preset it has no `chip`, and only flops and wire bytes take time."""

    def __init__(self, hardware: Hardware, mesh: Mesh) -> None:
        check_axes(hardware, mesh.axis_names)
        self.hardware, self.mesh, self.chip = hardware, mesh, _chip_of(hardware)
        self._given = given_rates(hardware)
        self._path = cache(self._find_path)

    def kernel_seconds(self, work: Work) -> float:
        """Returns the longer of its flops' time and its bytes', plus the launch."""
        if (chip := self.chip) is None:
            return work.flops / self.hardware.flops
        if not (work.flops or work.nbytes):
            return 0
        share = chip.efficiency.streaming if work.flops else chip.efficiency.fusion
        moving = work.nbytes / (chip.memory_bandwidth * share)
        return (
            max(work.flops / self._flop_rate(chip, work), moving) + chip.efficiency.launch_seconds
        )

    def collective_seconds(
        self, collective: CollectiveOp, element_bytes: float, with_credit: bool = True
    ) -> float:
        rate, latency = self._path(collective.kind, collective.axes, collective.group_size)
        return latency + wire_bytes(collective, element_bytes, with_credit) / rate

    def latency_of(self, collective: CollectiveOp) -> float:
        return self._path(collective.kind, collective.axes, collective.group_size).latency

    def send_seconds(self, nbytes: float) -> float:
        """Returns the time to send so many bytes in a collective of all the devices."""
        rate, latency = self._path(ALL_GATHER, frozenset(self.mesh.axis_names), self.mesh.size)
        return latency + nbytes / rate

    def _flop_rate(self, chip: Chip, work: Work) -> float:
        if self._given.flops is not None:
            return self._given.flops
        formats, passes = work.precision
        peak = next(chip.rates[format] for format in formats if format in chip.rates) / passes
        if not work.sides:
            return peak * chip.efficiency.attention
        tiles = zip(sorted(work.sides), (_ROWS_AT_ONCE, chip.tile, chip.tile), strict=True)
        used = math.prod(side / (side + -side % tile) for side, tile in tiles if side)
        return peak * chip.efficiency.matmul * used

    def _find_path(self, kind: str, axes: frozenset[str], group_size: int) -> Path:
        chip, (_, rates, latency) = self.chip, self._given
        stated = {a: rate for a in axes if (rate := rates.get(a, rates.get(DEFAULT_AXIS)))}
        rate = min(stated.values(), default=math.inf)
        if chip is None:
            return Path(rate, self.hardware.latency)
        if rest := axes.difference(stated):
            size = min(group_size, math.prod(map(self.mesh.axis_size, rest)))
            rate = min(rate, path_of(chip, self.mesh, kind, rest, size).rate)
        if latency is None:
            latency = path_of(chip, self.mesh, kind, axes, group_size).latency
        return Path(rate, latency)


def _chip_of(hardware: Hardware) -> Chip | None:
    if (chip := CHIPS.get(hardware.name)) is None:
        return None
    return chip._replace(
        memory_bandwidth=hardware.memory_bandwidth or chip.memory_bandwidth,
        node_size=hardware.node_size or chip.node_size,
        network_bandwidth=hardware.network_bandwidth or chip.network_bandwidth,
    )
