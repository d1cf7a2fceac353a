"""The physical figures of each preset. docs/hardware.md has their sources.

Rates are one way and for one device. An `Efficiency` is fitted to published step times, for a whole
generation of chip. All else is a maker's figure or a published measurement of that one quantity.
"""

from collections.abc import Mapping
from enum import StrEnum, auto
from typing import Any, NamedTuple

_GIB = 2**30
GPU_MEMORY_FRACTION = 0.75
"""The share of a GPU that JAX lets a program use, unless XLA_CLIENT_MEM_FRACTION is set."""
DEVICE_MEMORY = {
    "a100-40gb": 42_298_834_944,
    "a100": 85_100_068_864,
    "h100": 84_929_347_584,
    "h200": 151_397_597_184,
    "b200": 191_502_876_672,
    "b300": 287_416_123_392,
    "gb200": 197_897_617_408,
    "gb300": 297_020_948_480,
    "mi300x": 192 * _GIB,
}
"""The bytes that each GPU's driver reports."""


class Format(StrEnum):
    """The number formats that a chip may multiply in. `precision` picks one for an op."""

    FP4 = auto()
    MXFP8 = auto()
    """8-bit floats with a scale for each block."""
    FP8 = auto()
    """e4m3fn and e5m2."""
    FP8_FNUZ = auto()
    """AMD's e4m3fnuz and e5m2fnuz."""
    INT4 = auto()
    INT8 = auto()
    BF16 = auto()
    """f16 has the same rate."""
    BF16_X3 = auto()
    """What a TPU does with f32 at precision "high"."""
    TF32 = auto()
    F32 = auto()
    INT32 = auto()
    F64 = auto()


class Efficiency(NamedTuple):
    """The shares of its peak rates that a generation achieves."""

    matmul: float
    """Of the flops, in a large matmul."""
    attention: float
    """Of the flops, in a fused attention kernel or any other custom call."""
    streaming: float
    """Of the memory's bandwidth, in a matmul that waits for its operands."""
    fusion: float
    """Of the memory's bandwidth, in other ops, with the bytes that the estimate counts for them."""
    launch_seconds: float
    """What each kernel takes on top."""
    network: float = 0.9
    """Of the bandwidth between nodes."""


class NodeLinks(NamedTuple):
    """GPUs: each reaches any other in its node, through a switch or by a link of their own."""

    rate: float
    """With a switch, the bus bandwidth of large collectives. Otherwise what one link achieves."""
    has_switch: bool = True
    latency: float = 9e-6


class Torus(NamedTuple):
    """TPUs: each chip has a link to its neighbours along every axis of its slice."""

    rate: float
    """Of one link."""
    axes: int
    wraps_at: int
    """An axis wraps around, and so has two links, if its length is a multiple of this."""
    latency: float = 1e-6
    """Of one hop."""
    devices_per_chip: int = 1
    """They have consecutive ids, and share the chip's links."""
    on_chip_rate: float = 0
    """Of the link between them."""


class Chip(NamedTuple):
    """All that the model of time knows about one device and its links."""

    platform: str
    """JAX's name for it."""
    rates: Mapping[Format, float]
    """The dense flops per second in each format that it has."""
    memory: int
    """What a program may use."""
    memory_bandwidth: float
    bandwidth: float
    """The nominal rate of all its links together."""
    links: NodeLinks | Torus
    node_size: int
    """The devices that those links join: a node, an NVLink rack, or a TPU's largest slice."""
    network_bandwidth: float
    """Its share of the network between nodes or slices."""
    efficiency: Efficiency
    host_bandwidth: float | None = None
    """PCIe with 16 lanes, or half of a Grace CPU's NVLink-C2C."""
    tile: int = 128
    """The side of the squares that its matrix units multiply."""

    @property
    def flops(self) -> float:
        return self.rates[Format.BF16]


NETWORK_LATENCY = 3e-5
"""What a collective takes on top for each doubling of the nodes that it spans."""
TORUS_EFFICIENCY = 0.82
"""The share of a TPU link's peak rate that a collective achieves."""

IDEAL = Efficiency(1, 1, 1, 1, launch_seconds=0, network=1)
_AMPERE = Efficiency(0.75, 0.55, 0.75, 0.60, 1e-6)
_HOPPER = Efficiency(0.72, 0.50, 0.80, 0.70, 1e-6)
_BLACKWELL = Efficiency(0.65, 0.45, 0.80, 0.52, 1e-6)
_V5E = Efficiency(0.95, 0.50, 0.97, 0.90, 0)
_V5P = Efficiency(0.90, 0.50, 0.90, 0.90, 0)
_V6E = Efficiency(0.70, 0.38, 0.90, 0.90, 0)
_NVLINK3, _NVLINK4, _NVLINK5 = NodeLinks(235e9), NodeLinks(365e9), NodeLinks(720e9)
_XGMI = NodeLinks(48e9, has_switch=False)  # of a nominal 64e9
_ICI_V5E, _ICI_V5P, _ICI_V6E = Torus(45e9, 2, 16), Torus(90e9, 3, 4), Torus(90e9, 2, 16)
_ICI_7X = Torus(90e9, 3, 4, devices_per_chip=2, on_chip_rate=6 * 90e9)


def _gpu(name: str, *figures: Any, platform: str = "cuda") -> Chip:
    return Chip(platform, _RATES[name], int(DEVICE_MEMORY[name] * GPU_MEMORY_FRACTION), *figures)


def _tpu(name: str, gibibytes: float, *figures: Any, tile: int = 128) -> Chip:
    return Chip("tpu", _RATES[name], int(gibibytes * _GIB), *figures)._replace(tile=tile)


def _teraflops(**rates: float) -> dict[Format, float]:
    return {Format(name): rate * 1e12 for name, rate in rates.items()}


def _tpu_rates(bf16: float, **narrow: float) -> dict[Format, float]:
    """A TPU makes f32 of three or six bf16 passes. f64 is taken as four f32 matmuls."""
    return _teraflops(bf16=bf16, bf16_x3=bf16 / 3, f32=bf16 / 6, f64=bf16 / 24, **narrow)


def _blackwell_rates(bf16: float, f32: float, **others: float) -> dict[Format, float]:
    narrow = {"fp8": 2 * bf16, "mxfp8": 2 * bf16, "int8": 2 * bf16, "fp4": 4 * bf16}
    wide = {"tf32": bf16 / 2, "f32": f32, "int32": f32 / 2, "f64": f32 / 2}
    return _teraflops(bf16=bf16, **narrow | wide | others)


_RATES = {
    "a100": _teraflops(bf16=312, int8=624, tf32=156, f32=19.5, f64=19.5),
    "h100": _teraflops(bf16=989, fp8=1978, int8=1978, tf32=494.5, f32=67, int32=33.5, f64=67),
    "b200": _blackwell_rates(2250, 74),
    "b300": _blackwell_rates(2250, 74, fp4=14000, int8=150, f64=1.25),
    "gb200": _blackwell_rates(2450, 80),
    "gb300": _blackwell_rates(2450, 80, fp4=15000, int8=165, f64=1.25),
    "mi300x": _teraflops(bf16=1307, fp8_fnuz=2614, int8=2614, tf32=653.5, f32=163, f64=163),
    "v5e": _tpu_rates(197, int8=394, int4=788),
    "v5p": _tpu_rates(459, int8=918, int4=1836),
    "v6e": _tpu_rates(918, int8=1836, int4=3672),
    "7x": _tpu_rates(1153.5, fp8=2300),
}
_RATES |= {"a100-40gb": _RATES["a100"], "h200": _RATES["h100"]}
# The columns below are the fields of `Chip`, from `memory_bandwidth` on.
CHIPS = {
    "a100-40gb": _gpu("a100-40gb", 1555e9, 300e9, _NVLINK3, 8, 25e9, _AMPERE, 32e9),
    "a100": _gpu("a100", 2039e9, 300e9, _NVLINK3, 8, 25e9, _AMPERE, 32e9),
    "h100": _gpu("h100", 3350e9, 450e9, _NVLINK4, 8, 50e9, _HOPPER, 64e9),
    "h200": _gpu("h200", 4800e9, 450e9, _NVLINK4, 8, 50e9, _HOPPER, 64e9),
    "b200": _gpu("b200", 7700e9, 900e9, _NVLINK5, 8, 50e9, _BLACKWELL, 64e9),
    "b300": _gpu("b300", 7700e9, 900e9, _NVLINK5, 8, 100e9, _BLACKWELL, 64e9),
    "gb200": _gpu("gb200", 7900e9, 900e9, _NVLINK5, 72, 50e9, _BLACKWELL, 225e9),
    "gb300": _gpu("gb300", 7900e9, 900e9, _NVLINK5, 72, 100e9, _BLACKWELL, 225e9),
    "mi300x": _gpu("mi300x", 5300e9, 448e9, _XGMI, 8, 50e9, _HOPPER, 64e9, platform="rocm"),
    "tpu-v5e": _tpu("v5e", 15.75, 819e9, 200e9, _ICI_V5E, 256, 3.125e9, _V5E, 16e9),
    "tpu-v5p": _tpu("v5p", 95.74, 2765e9, 600e9, _ICI_V5P, 6144, 6.25e9, _V5P, 16e9),
    "tpu-v6e": _tpu("v6e", 31.25, 1638e9, 400e9, _ICI_V6E, 256, 12.5e9, _V6E, 32e9, tile=256),
    "tpu7x": _tpu("7x", 94.75, 3690e9, 300e9, _ICI_7X, 18432, 6.25e9, _V6E, tile=256),
}
