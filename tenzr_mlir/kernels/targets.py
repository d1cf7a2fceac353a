"""Which custom calls are kernels. The others are markers, or ops that StableHLO lacks."""

import re

from tenzr_mlir.ir.bindings import ir
from tenzr_mlir.ir.op_kinds import CUSTOM_CALL
from tenzr_mlir.ir.ops import attribute_value

PLACEMENT = "annotate_device_placement"
"""What `jax.device_put` to a kind of memory becomes."""
BUFFER_PLACEMENT = "_xla_buffer_placement"
"""The frontend attribute in which that call names the kind."""

_NOT_KERNELS = re.compile(
    r"(stablehlo|mhlo|chlo|sdy|xla\.sdy|check|tenzr)\..*"
    r"|xla_(\w+_)?python_\w+|.*-(start|update|done)"
    r"|SPMD\w+|X64\w+|Sharding|LayoutConstraint|CustomSPMDPartitioning|InspectSharding"
    r"|ApproxTopK|PartialReduce|TopK|AllocateBuffer|CreateBuffer|Pin|Unpin|MoveTo(Host|Device)"
    rf"|{PLACEMENT}|shape_assertion|ragged_all_to_all|(cu|hip|oneapi)_threefry\w+"
)
LINEAR_ALGEBRA = re.compile(
    r"(lapack|blas|cpu|ducc|dynamic_ducc|cu|cublas|cusolver|cusparse|hip|hip[a-z]+|oneapi\w*)_\w+"
    r"|Cholesky|Eigh|Qr|LuDecomposition|ProductOfElementaryHouseholderReflectors"
)


def target_of(call: ir.Operation) -> str:
    return str(attribute_value(call, "call_target_name"))


def is_kernel(op: ir.Operation) -> bool:
    return op.name == CUSTOM_CALL and not _NOT_KERNELS.fullmatch(target_of(op))


def is_linear_algebra(call: ir.Operation) -> bool:
    """Returns whether it is a routine of JAX's own, which XLA can split along its batch."""
    return bool(LINEAR_ALGEBRA.fullmatch(target_of(call)))


def is_ffi(call: ir.Operation) -> bool:
    return attribute_value(call, "api_version") == 4 or "mhlo.backend_config" in call.attributes
