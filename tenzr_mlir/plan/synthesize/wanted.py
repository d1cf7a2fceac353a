"""What the planner and `tenzr plan` know of a tensor for which they need a rule."""

from typing import NamedTuple

from tenzr_mlir.sharding import PartitionSpec
from tenzr_mlir.sharding.dims import Dim
from tenzr_mlir.sharding.spec import with_dims


class Wanted(NamedTuple):
    """What to write for one tensor: a spec, a second one for `then` if any, and a comment."""

    specs: tuple[PartitionSpec, ...]
    comment: str | None = None


def trimmed(spec: PartitionSpec) -> PartitionSpec:
    """Drops the spec's trailing replicated dimensions, so that tensors of any rank can share it."""
    dims = list(spec.dims)
    while dims and dims[-1] == Dim():
        dims.pop()
    return with_dims(spec, dims)
