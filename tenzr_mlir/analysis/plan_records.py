"""Plans side by side, as plain data: those that `auto` weighed, and the rows of a sweep."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from tenzr_mlir.cost.hardware import Hardware
from tenzr_mlir.cost.memory import Memory
from tenzr_mlir.plan.plan import Plan
from tenzr_mlir.sharding import Mesh


class Devices(NamedTuple):
    """Those that plans are measured on."""

    description: str
    platform: str
    """As an export names it, such as "cuda"."""


class Measurement(NamedTuple):
    """A plan's step on real devices."""

    seconds: float
    """The median of the runs."""
    runs: int
    peak: int
    """The bytes of the fullest device."""
    is_peak_observed: bool
    """Whether the device's allocator gave the peak. If not, it is XLA's count of the executable."""


class FailedRun(NamedTuple):
    is_out_of_memory: bool
    cause: str


class Method(Enum):
    """Where the predicted figures of a plan come from."""

    QUICK = "the quick cost"
    ESTIMATE = "the estimate"
    COMPILED = "XLA's compile"


class Verdict(NamedTuple):
    """What became of a plan, in a few words and in whole sentences."""

    brief: str
    reason: str


@dataclass(frozen=True)
class WeighedPlan:
    """One row of a comparison. The quick cost gives only `seconds` and `peak`.

    Attributes:
        name: With the mesh, it is unique in its comparison.
        seconds_by_kind: The parts of `seconds`, such as "matmuls".
        margin: What must stay free beside the peak, for what its count may miss.
    """

    name: str
    mesh: Mesh
    method: Method
    seconds: float
    peak: int
    verdict: Verdict
    is_chosen: bool = False
    is_recipe: bool = False
    seconds_by_kind: Mapping[str, float] = field(default_factory=dict)
    memory: Memory | None = None
    margin: int = 0
    plan: Plan | None = None
    run: Measurement | FailedRun | None = None


@dataclass(frozen=True)
class Comparison:
    """The plans that one search weighed.

    Attributes:
        footnotes: The TOML of each table that a plan's name marks with a letter.
        examples, tokens: Of one step, where they are known.
        measured_on: The devices that any plans ran on, such as "8 NVIDIA H100 devices".
    """

    name: str
    hardware: Hardware
    memory_limit: int | None
    plans: tuple[WeighedPlan, ...]
    footnotes: Mapping[str, str]
    examples: int | None
    tokens: int | None
    measured_on: str = ""

    @property
    def chosen(self) -> WeighedPlan:
        return next(plan for plan in self.plans if plan.is_chosen)


@dataclass(frozen=True)
class SweepRow:
    """The best plan for some number of one chip. Where nothing fits, the figures are None.

    Attributes:
        hardware: The preset's name, or the cluster's.
        memory_limit: The bytes of a device that the peak had to be within, or None.
        strategy: Such as "FSDP (fsdp=64), 4 microbatches".
        step_seconds: The modelled time of a step.
        seconds_by_kind: Its parts, such as "matmuls" and "exposed communication".
        tokens_per_second, examples_per_second: Of all the devices together. They are also None if
            the step's sequence, or its batch, is not known.
        share_of_peak_flops: As in a `Report`, so recomputed and repeated flops count.
        peak_bytes: The peak memory of one device.
        plan: The plan itself, for `shard`.
        reason: Why nothing fits, or None if something does.
    """

    hardware: str
    devices: int
    memory_limit: int | None
    strategy: str | None = None
    step_seconds: float | None = None
    seconds_by_kind: Mapping[str, float] | None = None
    tokens_per_second: float | None = None
    examples_per_second: float | None = None
    share_of_peak_flops: float | None = None
    peak_bytes: int | None = None
    plan: Plan | None = field(default=None, repr=False)
    reason: str | None = None


@dataclass(frozen=True, repr=False)
class SweepResult:
    """The fields of a `Sweep`, which documents them, for the layers below `api` to use."""

    name: str
    rows: tuple[SweepRow, ...]
    hardware: Mapping[str, Hardware]
    compiled: bool
