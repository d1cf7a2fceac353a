"""The attributes that a loop over microbatches leaves in a module."""

from tenzr_mlir.ir.bindings import SsaValue, ir
from tenzr_mlir.ir.ops import attribute

MICROBATCHES = "tenzr.microbatches"
"""On the module: the `count` and the `args` that it was split by."""
PIPELINE = "tenzr.pipeline"
"""On the module: the `axis` of its stages, and any `interleave`."""
LOOP_OP = "tenzr.microbatch_op"
"""On the loop, and on each op that was added to serve it. No rule matches these."""
LOOP_COUNT = "tenzr.microbatch_count"
"""On the loop: into how many slices it cuts the batch."""
REPLICAS = "tenzr.microbatch_replicas"
"""On the module, if each data-parallel replica runs microbatches of its own: how many there are."""
DATA_AXES = "tenzr.data_axes"
"""On the module: the axes of those replicas."""
WHOLE_SHARDINGS = "tenzr.whole_shardings"
"""On an op whose shardings have lost those axes: its attributes as they were."""
MICROBATCH_NUMBER = "tenzr.microbatch_number"
"""On the op that gives a replica's microbatch its number among those of all replicas."""
HAS_ROUNDED_PARTS = "tenzr.has_rounded_parts"
"""On the cast of a total to bf16, if each microbatch's part of it was bf16 too."""
ORDER = "tenzr.order"
"""On each top-level op of the step but its constants: its place before it was moved."""
BATCH_DIMS = "tenzr.batch_dims"
"""On a resized op: the dimension that shrank in each result and block argument, or -1."""
ELEMENT_TYPES = "tenzr.element_types"
"""On an op that now computes in f32: the old element type of each result and block argument."""
COPIED_RESULTS = "tenzr.copied_results"
"""On a copy of the op that came right before it: which of that op's results it has."""
TAKES_INDEX = "tenzr.takes_trip"
"""On a manual computation: its last operand was added, and is the loop's counter."""


def batch_dim(value: SsaValue) -> int | None:
    """Returns the dimension in which a result of one of the step's own ops was made smaller."""
    if not isinstance(value, ir.OpResult):
        return None
    dims = attribute(value.owner.operation, BATCH_DIMS)
    return None if dims is None or dims[value.result_number] < 0 else dims[value.result_number]


def whole_type(value: SsaValue, count: int) -> ir.Type:
    """Returns the type that a result of one of the step's own ops has on the whole batch."""
    type: ir.Type = value.type
    if not isinstance(value, ir.OpResult) or not isinstance(type, ir.RankedTensorType):
        return type
    op, number = value.owner.operation, value.result_number
    shape, elements = list(type.shape), attribute(op, ELEMENT_TYPES)
    if (dim := batch_dim(value)) is not None:
        shape[dim] *= count
    element = type.element_type if elements is None else elements[number].value
    return ir.RankedTensorType.get(shape, element, loc=value.location)
