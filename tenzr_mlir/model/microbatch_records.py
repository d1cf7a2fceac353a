"""The attributes that a loop over microbatches leaves in a module."""

from tenzr_mlir.ir.bindings import SsaValue, ir
from tenzr_mlir.ir.ops import attribute

MICROBATCHES = "tenzr.microbatches"
"""On the module: the `count` and the `args` that it was split by."""
LOOP_OP = "tenzr.microbatch_op"
"""On the loop, and on each op that was added to serve it. No rule matches these."""
LOOP_COUNT = "tenzr.microbatch_count"
"""On the loop: its trips."""
ORDER = "tenzr.order"
"""On each top-level op of the step but its constants: its place before it was moved."""
BATCH_DIMS = "tenzr.batch_dims"
"""On a resized op: the dimension that shrank in each result and block argument, or -1."""
COPIED_RESULTS = "tenzr.copied_results"
"""On a copy of the op that came right before it: which of that op's results it has."""
TAKES_TRIP = "tenzr.takes_trip"
"""On a manual computation: its last operand was added, and is the loop's counter."""


def whole_type(value: SsaValue, count: int) -> ir.Type:
    """Returns the type that a result of one of the step's own ops has on the whole batch."""
    type: ir.Type = value.type
    dims = attribute(value.owner.operation, BATCH_DIMS) if isinstance(value, ir.OpResult) else None
    if dims is None or (dim := dims[ir.OpResult(value).result_number]) < 0:
        return type
    tensor = ir.RankedTensorType(type)
    shape = [size * count if n == dim else size for n, size in enumerate(tensor.shape)]
    return ir.RankedTensorType.get(shape, tensor.element_type, loc=value.location)
