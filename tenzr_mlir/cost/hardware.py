"""The few numbers about a machine that the model of time needs."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from difflib import get_close_matches
from numbers import Real
from typing import Any, NamedTuple

from tenzr_mlir.cost.chips import CHIPS
from tenzr_mlir.cost.cluster_file import read_cluster
from tenzr_mlir.support.errors import TenzrError, located, quote, suggest
from tenzr_mlir.support.files import PathLike
from tenzr_mlir.support.units import as_bytes

DEFAULT_AXIS = "*"
_PHYSICAL = ("memory_bandwidth", "node_size", "network_bandwidth")
_RATES = ("flops", "bandwidth", "latency")
_OTHER_NAMES = {"a100-80gb": "a100"}


@dataclass(frozen=True)
class Hardware:
    """A machine, for the model of time.

    A preset has a physical model of kernels, links and overlap. There, a `flops`, `bandwidth` or
    `latency` that is given beside it replaces the achieved figure. For any other machine, a
    step takes flops / `flops` + wire bytes / `bandwidth` + latencies.

    Args:
        flops: The flops per second of one device.
        bandwidth: The bytes per second that one device sends: one number, or one for each mesh
            axis, with "*" for the axes that are not named. A collective runs at the rate of the
            slowest of its axes.
        latency: The seconds that each collective takes on top.
        memory: The bytes that a program may use on one device. They are the memory limit where no
            other is given.
        name: What a report calls the machine.
        host_bandwidth: The bytes per second between one device and its host's memory. Without it,
            the time of such transfers is not known.
        memory_bandwidth: For a preset, the peak bytes per second of a device's memory.
        node_size: For a preset, the devices of one NVLink domain or of one TPU slice.
        network_bandwidth: For a preset, one device's bytes per second to other nodes or slices.
        achieves_nominal: For a preset, those of "flops", "bandwidth" and "latency" that replace the
            achieved figure even though they equal the preset's nominal one. `preset` fills it in.

    Raises:
        TenzrError: A figure is not a positive number. Only the latency may be 0.
    """

    flops: float = 1e14
    bandwidth: float | Mapping[str, float] = 1e11
    latency: float = 0
    memory: int | None = None
    name: str = ""
    host_bandwidth: float | None = None
    memory_bandwidth: float | None = None
    node_size: int | None = None
    network_bandwidth: float | None = None
    achieves_nominal: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        def keep(name: str, value: object) -> None:
            object.__setattr__(self, name, value)

        keep("flops", _number("flops", self.flops))
        keep("latency", _number("latency", self.latency, may_be_zero=True))
        if isinstance(self.bandwidth, Mapping):
            rates = self.bandwidth.items()
            keep("bandwidth", {a: _number(f"The bandwidth of {quote(a)}", r) for a, r in rates})
        else:
            keep("bandwidth", _number("bandwidth", self.bandwidth))
        for name in ("memory", "host_bandwidth", *_PHYSICAL):
            if (figure := getattr(self, name)) is None:
                continue
            if name in _PHYSICAL and self.name not in CHIPS:
                raise TenzrError(
                    f"{name} needs a preset, as in Hardware.preset('h100', {name}=...)."
                )
            number = _number(name, figure)
            if name == "node_size" and not number.is_integer():
                raise TenzrError(f"node_size is a whole number of devices, not {figure!r}.")
            keep(name, int(number) if name in ("memory", "node_size") else number)
        named = self.achieves_nominal
        if not isinstance(named, list | tuple) or any(each not in _RATES for each in named):
            raise TenzrError(f"achieves_nominal lists some of {_RATES}, not {named!r}.")
        keep("achieves_nominal", tuple(each for each in _RATES if each in named))

    @classmethod
    def preset(cls, name: str, **changes: Any) -> Hardware:
        """Looks up a GPU or a TPU, with its maker's figures.

        Args:
            name: Such as "h100" or "tpu-v5p".
            **changes: Fields to replace. Axes that a `bandwidth` omits keep the preset's.

        Returns:
            The preset with those changes.

        Raises:
            TenzrError: There is no such preset or field, or a figure is invalid.
        """
        lower = str(name).lower()
        if (known := PRESETS.get(_OTHER_NAMES.get(lower, lower))) is None:
            # The nearest name is often another chip's, so all are listed too.
            nearest = "".join(
                f" Did you mean {quote(n)}?" for n in get_close_matches(lower, PRESETS, 1)
            )
            raise TenzrError(
                f"There is no preset {quote(name)}.{nearest} The presets are {', '.join(PRESETS)}. "
                "The name of a cluster's file ends in .toml."
            )
        for key in (each for each in changes if each not in _FIGURES):
            raise TenzrError(f"A preset has no {quote(key)}. {suggest(key, _FIGURES)}")
        if isinstance(changes.get("memory"), str):
            changes["memory"] = as_bytes(changes["memory"], "memory")
        return adjusted(known, **changes)

    @classmethod
    def load(cls, path: PathLike) -> Hardware:
        """Reads a cluster's file, which names a `preset` and the fields that differ from it.

        Args:
            path: A TOML file, such as one with `preset = "h100"` and `network_bandwidth = 12.5e9`.

        Returns:
            The preset with those changes.

        Raises:
            TenzrError: The file cannot be read, or has an unknown key or an invalid figure.
        """
        with located(path):
            table = read_cluster(path, _FIGURES)
            return cls.preset(table.pop("preset"), **table)

    def __hash__(self) -> int:
        return hash((self.flops, self.latency, self.memory, self.name))


def adjusted(hardware: Hardware, **changes: Any) -> Hardware:
    """Returns the hardware with other fields. A `bandwidth` by axis is merged into its own."""
    given = {name: changes[name] for name in _RATES if name in changes}
    if isinstance(by_axis := changes.get("bandwidth"), Mapping):
        changes["bandwidth"] = {**_rates(hardware), **by_axis}
        given["bandwidth"] = by_axis.get(DEFAULT_AXIS)
    if preset := PRESETS.get(hardware.name):
        kept = [name for name in hardware.achieves_nominal if given.get(name) is None]
        nominal = [name for name, figure in given.items() if figure == getattr(preset, name)]
        changes["achieves_nominal"] = (*kept, *nominal)
    return replace(hardware, **changes)


class GivenRates(NamedTuple):
    """The figures that hold as they stand. A preset's model works out those that are missing."""

    flops: float | None
    bandwidth: Mapping[str, float]
    """By axis, with "*" for the others."""
    latency: float | None


def given_rates(hardware: Hardware) -> GivenRates:
    preset = PRESETS.get(hardware.name)

    def is_given(name: str, figure: float) -> bool:
        return not preset or figure != getattr(preset, name) or name in hardware.achieves_nominal

    rates = _rates(hardware).items()
    return GivenRates(
        hardware.flops if is_given("flops", hardware.flops) else None,
        {a: rate for a, rate in rates if a != DEFAULT_AXIS or is_given("bandwidth", rate)},
        hardware.latency if is_given("latency", hardware.latency) else None,
    )


def as_hardware(hardware: object) -> Hardware:
    """Reads a caller's `hardware`: a Hardware, a preset's name, a cluster's file, or None."""
    if hardware is None or isinstance(hardware, Hardware):
        return hardware or Hardware()
    if isinstance(hardware, os.PathLike) or str(hardware).lower().endswith(".toml"):
        return Hardware.load(hardware)  # type: ignore[arg-type]
    if not isinstance(hardware, str):
        raise TenzrError(f"hardware is a Hardware or a preset's name, not {hardware!r}.")
    return Hardware.preset(hardware)


def check_axes(hardware: Hardware, axes: Iterable[str]) -> None:
    """Refuses bandwidths that are not for just the mesh's axes."""
    rates, names = _rates(hardware), list(axes)
    for axis in named_axes(hardware):
        if axis not in names:
            raise TenzrError(
                f"The hardware has a bandwidth for {quote(axis)}, which is no axis of the mesh. "
                f"{suggest(axis, names)}"
            )
    for axis in names:
        if axis not in rates and DEFAULT_AXIS not in rates:
            raise TenzrError(f"The hardware has no bandwidth for the axis {quote(axis)}.")


def preset_of(hardware: Hardware) -> str | None:
    """Returns the preset that the hardware was made from, if there is one."""
    return hardware.name if hardware.name in CHIPS else None


def platform_of(hardware: Hardware) -> str:
    """Returns JAX's name for a preset's platform. Any other hardware is taken to be a CPU."""
    if (name := preset_of(hardware)) is None:
        return "cpu"
    return "tpu" if name.startswith("tpu") else "rocm" if name.startswith("mi") else "cuda"


def named_axes(hardware: Hardware) -> list[str]:
    """Returns the axes that have a bandwidth of their own."""
    return [axis for axis in _rates(hardware) if axis != DEFAULT_AXIS]


def _rates(hardware: Hardware) -> Mapping[str, float]:
    bandwidth = hardware.bandwidth
    return bandwidth if isinstance(bandwidth, Mapping) else {DEFAULT_AXIS: bandwidth}


def _number(what: str, value: object, may_be_zero: bool = False) -> float:
    if isinstance(value, Real) and not isinstance(value, bool):
        with suppress(OverflowError):
            number = float(value)
            if math.isfinite(number) and (number > 0 or (may_be_zero and number == 0)):
                return number
    least = "0 or more" if may_be_zero else "more than 0"
    raise TenzrError(f"{what} must be a number, {least}, not {value!r}.")


_FIGURES = [each.name for each in fields(Hardware) if each.name not in ("name", "achieves_nominal")]
PRESETS = {
    name: Hardware(
        chip.flops,
        chip.bandwidth,
        0,
        chip.memory,
        name,
        chip.host_bandwidth,
        chip.memory_bandwidth,
        chip.node_size,
        chip.network_bandwidth,
    )
    for name, chip in CHIPS.items()
}


def gpus_per_node(preset: str) -> int:
    """A tray of a Grace Blackwell rack has four GPUs, and other servers have eight."""
    return 4 if preset in ("gb200", "gb300") else 8
