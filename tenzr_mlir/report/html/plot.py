"""Lays out a line plot against the number of devices, for a template to draw as SVG."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

WIDTH, HEIGHT = 640, 340
LEFT, RIGHT, TOP, BOTTOM = 76, WIDTH - 24, 12, HEIGHT - 44
"""The edges of the area inside the axes."""
_LABEL_ROOM = 36  # pixels that a number of devices needs along its axis
_MOST_TICKS = 8

Series = Sequence[tuple[int, float]]
"""Numbers of devices in rising order, each with its positive value."""


class Point(NamedTuple):
    x: float
    y: float
    devices: int
    value: float


class Line(NamedTuple):
    points: list[Point]
    ideal: list[Point]
    """The ends of the line that it would be if it scaled perfectly from its best point."""


class Plot(NamedTuple):
    lines: dict[str, Line]
    x_ticks: dict[int, float]
    y_ticks: dict[float, float]


def plot(series: Mapping[str, Series], devices: Sequence[int], is_total: bool) -> Plot:
    """A total grows with the devices, so both its axes are logarithmic. Other values start at 0."""
    ideals = {name: _ideal(points) if is_total else [] for name, points in series.items()}
    values = [value for points in (*series.values(), *ideals.values()) for _, value in points]
    ticks = _log_ticks(min(values), max(values)) if is_total else _linear_ticks(max(values))
    x_of = _scale(math.log, min(devices), max(devices), LEFT + 16, RIGHT - 16)
    y_of = _scale(math.log if is_total else float, ticks[0], ticks[-1], BOTTOM, TOP)

    def placed(points: Series) -> list[Point]:
        return [Point(x_of(count), y_of(value), count, value) for count, value in points]

    x_ticks: dict[int, float] = {}
    for count in sorted(devices):
        if x_of(count) - max(x_ticks.values(), default=-math.inf) >= _LABEL_ROOM:
            x_ticks[count] = x_of(count)
    lines = {name: Line(placed(series[name]), placed(ideals[name])) for name in series}
    return Plot(lines, x_ticks, {tick: y_of(tick) for tick in ticks})


def _ideal(points: Series) -> Series:
    if len(points) < 2:
        return []
    best = max(value / count for count, value in points)
    return [(count, count * best) for count, _ in (points[0], points[-1])]


def _scale(
    transform: Callable[[float], float], low: float, high: float, start: float, end: float
) -> Callable[[float], float]:
    span = transform(high) - transform(low)

    def position(value: float) -> float:
        share = (transform(value) - transform(low)) / span if span else 0.5
        return round(start + share * (end - start), 1)

    return position


def _log_ticks(low: float, high: float) -> list[float]:
    """Returns round numbers from one at or below `low` to one at or above `high`."""
    powers = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 2)
    for digits in ((1, 2, 5), (1, 3), (1,)):
        ticks = [digit * 10.0**power for power in powers for digit in digits]
        first = max(tick for tick in ticks if tick <= low)
        last = min(tick for tick in ticks if tick >= high)
        ticks = [tick for tick in ticks if first <= tick <= last]
        if len(ticks) <= _MOST_TICKS:
            break
    return ticks


def _linear_ticks(high: float) -> list[float]:
    unit = 10.0 ** math.floor(math.log10(high / _MOST_TICKS))
    step = next(unit * digit for digit in (1, 2, 5, 10) if high / (unit * digit) <= _MOST_TICKS)
    return [step * number for number in range(math.ceil(high / step) + 1)]
