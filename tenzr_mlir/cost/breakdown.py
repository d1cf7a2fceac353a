"""A step's cost in the few parts that a rewrite changes, so that it can be priced by formula."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from tenzr_mlir.graph.graph import Op, Value

# However much compute there is, it hides only this share of the weights' collectives: a loop's body
# cannot start before its first gather, nor end before its last reduction.
_CAN_HIDE = 0.75


class Moment(NamedTuple):
    """The bytes of the temporaries that are live together. The first three grow with the batch."""

    saved: float = 0
    """What the layers save for the backward pass."""
    logits: float = 0
    """The head's values of tokens x vocabulary."""
    activations: float = 0
    saved_weights: float = 0
    """The casts of their weights that the layers save."""
    others: float = 0
    """Gradients, and other copies of the weights."""


class Breakdown(NamedTuple):
    """Seconds and bytes of one device. A *pass* is one run of the model, forward and backward."""

    on_batch: float
    """The kernels and collectives that grow with the batch."""
    resident: float
    """The bytes of the arguments and results."""
    moments: tuple[Moment, ...]
    """The few at which memory may peak, whichever of their parts a rewrite shrinks or grows."""
    gradient_bytes: float = 0
    per_pass: float = 0
    """What a pass takes however small its batch is, such as launches, less `weight_traffic`."""
    weight_traffic: float = 0
    """The gathers of the weights and the reductions of their gradients, in one pass."""
    hideable: float = 0
    """As much of that as the compiler looks for work to hide. It expects a fast network."""
    between_replicas: float = 0
    """The part of it that microbatches do not repeat, since each replica adds up its own."""
    shared_gathers: float = 0
    """The time to repeat the gathers whose results the forward pass keeps for the backward pass."""
    overlapping: float = 0
    """The part of `on_batch` that these can hide behind."""
    accumulation: float = 0
    """The time to add one pass's gradients to a running total."""
    update: float = 0
    """What follows the last pass, such as the optimizer."""
    passes: int = 1
    """How many the step has. The times above are those of all of them."""

    @property
    def seconds(self) -> float:
        # The shorter of the two overlaps the other, by less the closer they are in length.
        both = self.hideable + self.overlapping
        hidden = _CAN_HIDE * self.hideable * self.overlapping / (both or 1)
        return self.on_batch + self.per_pass + self.weight_traffic - hidden + self.update

    @property
    def temporaries(self) -> float:
        return max(map(sum, self.moments), default=0)

    @property
    def peak(self) -> float:
        return self.resident + self.temporaries

    def with_moments(self, change: Callable[[Moment], Moment]) -> "Breakdown":
        return self._replace(moments=tuple(map(change, self.moments)))


class Stages(NamedTuple):
    """A strategy's axis for the stages of a pipeline."""

    axis: str
    size: int
    interleave: int
    """As the user has pinned it, or else 0."""
    gathered_ways: int
    """Into how many pieces sequence parallelism cuts the values that a layer gathers."""
    send_seconds: Callable[[float], float]
    """The time to send so many bytes to the next stage."""
    exchange_seconds: float
    """The time to move the layers' weights to other stages, and their gradients back."""


class Prices(Protocol):
    """What the parts of a step cost one device under one strategy. Answers are cached by set."""

    def seconds(self, ops: frozenset[Op]) -> float:
        """Returns the time of the ops' kernels, and of the activations' collectives at them."""

    def nbytes(self, values: frozenset[Value]) -> float:
        """Returns the bytes of the values as ops read them, so a weight's after FSDP's gather."""

    def memory_seconds(self, nbytes: float) -> float:
        """Returns the time to read or write so many bytes."""
