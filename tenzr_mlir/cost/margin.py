"""The memory to leave free above a counted peak, for what the count may have missed."""

from collections.abc import Iterable
from typing import NamedTuple

from tenzr_mlir.ir.bindings import ir
from tenzr_mlir.model.constants import LARGE, weights
from tenzr_mlir.model.types import describe_bytes

# The most by which XLA's GPU compile has exceeded the estimate, rounded up: as a share of the
# temporaries and, where those are few, of the peak. `python -m gpu` in benchmarks/ checks both.
_ERROR_IN_TEMPORARIES, _ERROR_IN_PEAK = 0.55, 0.03
_CAUSES = (
    "the estimate's error",
    "a copy of a cache",
    "the scratch space of a sort",
    "the dense form of a ragged dot",
    "cuDNN's workspace",
    "the weights that are baked in",
)


class Margin(NamedTuple):
    """Bytes of one device, by their cause."""

    error: int = 0
    cache_copies: int = 0
    """How many of its copies XLA holds at once differs between versions, up to all of them."""
    sorts: int = 0
    """`top_k` may run as one."""
    ragged_dots: int = 0
    """XLA's GPU compiler repeats a ragged dot's rows once for each group."""
    workspace: int = 0
    """Only a real GPU can tell XLA this."""
    constants: int = 0
    """No peak has them, yet each device holds them."""

    @property
    def nbytes(self) -> int:
        return sum(self)

    def describe(self) -> str:
        causes = [cause for cause, nbytes in zip(_CAUSES, self, strict=True) if nbytes]
        return f"a margin of {describe_bytes(self.nbytes)} for {' and '.join(causes)}"


def estimate_error(temporaries: int, peak: int) -> int:
    return round(max(temporaries * _ERROR_IN_TEMPORARIES, peak * _ERROR_IN_PEAK))


def baked_bytes(ops: Iterable[ir.Operation]) -> int:
    return sum(tensor.nbytes or 0 for _, tensor in weights(ops, LARGE))
