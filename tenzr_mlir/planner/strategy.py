"""A strategy: how many ways each kind of parallelism splits a step."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from tenzr_mlir.sharding.coercion import is_integer
from tenzr_mlir.support.errors import TenzrError, quote, suggest

JOBS = ("spare", "stages", "data", "fsdp", "experts", "context", "tensor")
"""The degrees, from the one whose devices can be farthest apart to the one that talks the most."""
SWITCHES = {"sequence_parallel": "tensor", "zero": "data"}
"""Each with the degree that it gives a second task."""
SEARCH = "search"
"""Asks for the solver, in place of pinned degrees."""

PinnedDegrees = Mapping[str, int]
"""What the user has fixed, by the names of a strategy's fields."""


class Strategy(NamedTuple):
    """The degrees multiply to the number of devices."""

    spare: int = 1
    """Splits nothing. All but one in so many devices repeat the work of others."""
    data: int = 1
    """Splits the batch."""
    fsdp: int = 1
    """Splits the batch, the weights and the optimizer's state."""
    experts: int = 1
    """Splits a mixture's experts, and elsewhere the batch."""
    context: int = 1
    """Splits the sequence, and inside attention the heads, as DeepSpeed-Ulysses does."""
    tensor: int = 1
    """Splits the heads, the hidden units and the vocabulary, as Megatron-LM does."""
    sequence_parallel: bool = False
    """Whether `tensor` also splits the residual stream along the sequence."""
    zero: bool = False
    """Whether `data` also splits the optimizer's state, as in ZeRO-1."""
    stages: int = 1
    """Splits the layers. `fsdp` then gathers the weights and reduces the gradients once a step."""
    interleave: int = 0
    """How many chunks of layers a stage has, if the user has pinned that."""

    @property
    def degrees(self) -> dict[str, int]:
        """Those that are more than 1, in the order of `JOBS`."""
        return {job: getattr(self, job) for job in JOBS if getattr(self, job) > 1}

    @property
    def batch_shards(self) -> int:
        return self.data * self.fsdp * self.experts

    @property
    def ideas(self) -> int:
        """How many ideas a reader of its plan must know."""
        jobs = self.degrees.keys() - {"spare"}
        return (
            sum(1 if job == "data" else 2 for job in jobs) + self.sequence_parallel + 2 * self.zero
        )

    @property
    def name(self) -> str:
        """Such as "FSDP + context + tensor parallel"."""
        of_state = ["ZeRO"] * self.zero + ["FSDP"] * (self.fsdp > 1)
        kinds = {job: job for job in ("data", "context", "tensor")}
        kinds |= {"stages": "pipeline", "experts": "expert"}
        if self.sequence_parallel:
            kinds["tensor"] = "tensor and sequence"
        if self.data > 1 and of_state:
            del kinds["data"]
            of_state = of_state if self.zero else ["HSDP"]
        parallel = [kinds[job] for job in self.degrees if job in kinds]
        return (" + ".join([*of_state, *parallel]) + " parallel" * bool(parallel)) or "replicated"

    def as_pins(self) -> str:
        """Returns it as `--strategy` takes it. Switches that are off are left out."""
        pins = [f"{job}={degree}" for job, degree in self.degrees.items()] or ["data=1"]
        return ",".join([*pins, *(f"{name}=1" for name in SWITCHES if getattr(self, name))])


def checked_pins(given: object, devices: int) -> PinnedDegrees:
    """Checks what a user gave as `strategy`, as far as that can be done without the model."""
    if given is None or given == SEARCH:
        return {}
    if not isinstance(given, Mapping):
        raise TenzrError(
            f"Give degrees, such as dict(fsdp=2, tensor=4), or {quote(SEARCH)}; not {quote(given)}."
        )
    for name, value in given.items():
        _check_pin(name, value)
    pins = {name: int(value) for name, value in given.items()}
    product = math.prod(pins.get(job, 1) for job in JOBS)
    stages = pins.get("stages", 1 if product == devices else None)
    if stages == 1 and (interleave := pins.pop("interleave", 1)) > 1:
        raise TenzrError(f"interleave={interleave} needs a stages degree of more than 1.")
    is_complete = pins.keys() >= set(JOBS[1:])
    if devices % product or (is_complete and product != devices):
        relation = "is not" if devices % product == 0 else "does not divide"
        raise TenzrError(
            f"The degrees {describe_pins(pins)} multiply to {product}, which {relation} the "
            f"number of devices, {devices}."
        )
    return pins


def describe_pins(pins: PinnedDegrees) -> str:
    return ",".join(f"{name}={value}" for name, value in pins.items())


def _check_pin(name: object, value: object) -> None:
    known = (*JOBS, *SWITCHES, "interleave")
    if name not in known:
        raise TenzrError(f"There is no degree {quote(name)}. {suggest(name, known)}")
    if name in SWITCHES:
        if not isinstance(value, int) or value not in (0, 1):
            raise TenzrError(f"{name} is 1 or 0, for on or off; not {quote(value)}.")
    elif not is_integer(value) or value < 1:
        raise TenzrError(f"{name} is a positive integer, such as 4; not {quote(value)}.")
