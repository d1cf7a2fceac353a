"""The classes of ops that the analyses treat alike, by `Node.kind`."""

from tenzr_mlir.ir.builders import CONSTRAINTS
from tenzr_mlir.ir.ops import attribute_value
from tenzr_mlir.kernels.targets import PLACEMENT
from tenzr_mlir.model.call_graph import CALL
from tenzr_mlir.passes.microbatching.op_tree import Node


def stablehlo_ops(names: str) -> frozenset[str]:
    return frozenset(f"stablehlo.{name}" for name in names.split())


BROADCAST, CONVERT = "stablehlo.broadcast_in_dim", "stablehlo.convert"
IOTA, RESHAPE = "stablehlo.iota", "stablehlo.reshape"
GATHER, SCATTER = "stablehlo.gather", "stablehlo.scatter"
UNINITIALIZED = "@AllocateBuffer"
CONTRACTIONS = stablehlo_ops("dot_general dot convolution")
IDENTITIES = frozenset(
    (*CONSTRAINTS, "sdy.propagation_barrier", "@Sharding", "@LayoutConstraint", f"@{PLACEMENT}")
)
_MHLO = "acos acosh asin asinh atanh cosh erf sinh tan"  # older exports have them as custom calls
ELEMENTWISE = stablehlo_ops(
    "abs add and atan2 cbrt ceil clamp compare complex convert cosine count_leading_zeros divide "
    "exp2 exponential exponential_minus_one floor fma imag is_finite log log2 log_plus_one "
    "logistic map maximum minimum multiply negate not or popcnt power real reduce_precision "
    "remainder round_nearest_afz round_nearest_even rsqrt select shift_left "
    "shift_right_arithmetic shift_right_logical sign sine sqrt subtract tan tanh xor"
) | {
    *(f"@mhlo.{name}" for name in _MHLO.split()),
    *(f"@{platform}_threefry2x32_ffi" for platform in ("cu", "hip")),
}
MOVING_COLLECTIVES = stablehlo_ops("all_gather all_to_all collective_broadcast collective_permute")
REDUCING_COLLECTIVES = stablehlo_ops("all_reduce reduce_scatter")
# A call that was not inlined may hide any of the others.
_EFFECTS = stablehlo_ops("infeed outfeed recv rng send") | {CALL}


def has_effect(node: Node) -> bool:
    """JAX marks some annotations as effects too, but only so that XLA keeps them in place."""
    if not node.kind.startswith("@") or node.kind in IDENTITIES or node.kind == UNINITIALIZED:
        return node.kind in _EFFECTS
    return bool(attribute_value(node.op, "has_side_effect"))
