"""The classes of ops that the analyses treat alike, by `Node.kind`."""

from tenzr_mlir.ir.builders import CONSTRAINTS
from tenzr_mlir.kernels.targets import PLACEMENT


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
_CHLO = (
    "acos acosh asin asinh atan atanh bessel_i1e conj cosh digamma erf erf_inv erfc is_inf "
    "is_neg_inf is_pos_inf lgamma mulhi next_after polygamma sinh square tan zeta"
)
ELEMENTWISE = stablehlo_ops(
    "abs add and atan2 cbrt ceil clamp compare complex convert cosine count_leading_zeros divide "
    "exponential exponential_minus_one floor imag is_finite log log_plus_one logistic map maximum "
    "minimum multiply negate not or popcnt power real reduce_precision remainder round_nearest_afz "
    "round_nearest_even rsqrt select shift_left shift_right_arithmetic shift_right_logical sign "
    "sine sqrt subtract tan tanh xor"
) | {
    *(f"{dialect}.{name}" for dialect in ("chlo", "mhlo", "@mhlo") for name in _CHLO.split()),
    *(f"@{platform}_threefry2x32_ffi" for platform in ("cu", "hip")),
}
MOVING_COLLECTIVES = stablehlo_ops("all_gather all_to_all collective_broadcast collective_permute")
REDUCING_COLLECTIVES = stablehlo_ops("all_reduce reduce_scatter")
