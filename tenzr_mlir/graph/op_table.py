"""The one table of what each op is and does. To teach the product a new op, add a row.

For example, the row of `stablehlo.pad` says that it only moves the elements of its two operands,
that `dimensions.pad` finds where it can be tiled, that `resizing.pad` scales its padding, and that
`sharding_rules.pad` corrects Shardy's rule for it.

A custom call has the row "@target", or else the row of all custom calls. An op with no row gets
the defaults, under which it is costed by Shardy's rule and no rewrite touches it.
"""

from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass, replace
from enum import Enum, auto
from fractions import Fraction

from tenzr_mlir.factors.sharding_rule import (
    RULE_ATTRIBUTE,
    ShardingRule,
    factors_in,
    rule_from_attribute,
)
from tenzr_mlir.graph.graph import Op
from tenzr_mlir.graph.ops import dimensions, grouped_dots, resizing, sharding_rules
from tenzr_mlir.graph.ops.dimensions import Dimension, aligned
from tenzr_mlir.ir import op_kinds as kinds
from tenzr_mlir.ir.bindings import ir
from tenzr_mlir.ir.ops import attribute, attribute_value
from tenzr_mlir.kernels.targets import PLACEMENT


class Category(Enum):
    IDENTITY = auto()
    """The result is the operand: a constraint, another annotation, or a data-flow edge."""
    VIEW = auto()
    """The result is all or part of one operand, in another shape."""
    DATA_MOVEMENT = auto()
    """Any other op that only copies elements, such as a gather or a concatenation."""
    ELEMENTWISE = auto()
    GENERATOR = auto()
    """The result depends on no tensor: a constant, an iota or an empty buffer."""
    CONTRACTION = auto()
    """A matmul or a convolution."""
    REDUCTION = auto()
    """A reduce or a scatter, which combines elements with the op in its region."""
    COLLECTIVE = auto()
    """Communication that the source wrote itself, inside a manual computation."""
    EFFECT = auto()
    OTHER = auto()


@dataclass(frozen=True)
class OpInfo:
    category: Category = Category.OTHER
    dimensions: Callable[[Op], Iterable[Dimension] | None] = lambda op: None
    """Finds where the op can be tiled. None means that this is not known."""
    resize: Callable[[ir.Operation, int, Fraction], None] | None = None
    """Updates the attributes that repeat the op's sizes."""
    correct_rule: Callable[[ShardingRule, ir.Operation], ShardingRule] = (
        sharding_rules.without_halos
    )
    flops: Callable[[ShardingRule, ir.Operation], int] = lambda rule, op: 0
    moves: tuple[int, ...] = ()
    """The operands whose elements the op only copies or selects."""
    combines: tuple[int, ...] = ()
    """The operands that the op combines with the op in its region."""
    linear_in: tuple[tuple[int, ...], ...] = ()
    """Each set of operands in which the op is linear, while the other operands are fixed."""


_ELEMENTWISE = OpInfo(Category.ELEMENTWISE, aligned)
_IDENTITY = OpInfo(Category.IDENTITY, aligned, moves=(0,))
_VIEW = OpInfo(Category.VIEW, moves=(0,))
_MOVEMENT = OpInfo(Category.DATA_MOVEMENT, moves=(0,))
_MATMUL = OpInfo(Category.CONTRACTION, linear_in=((0,), (1,)))
_WINDOWED = OpInfo(dimensions=dimensions.windowed, correct_rule=sharding_rules.with_halos)
_CALL = OpInfo(
    dimensions=dimensions.custom_call,
    resize=resizing.custom_call,
    correct_rule=sharding_rules.custom_call,
)
_ANNOTATION = replace(_CALL, category=Category.IDENTITY, dimensions=aligned, moves=(0,))


def _rows(prefix: str, names: str, info: OpInfo) -> dict[str, OpInfo]:
    return {prefix + name: info for name in names.split()}


TABLE: dict[str, OpInfo] = {
    # Elementwise ops. Older exports have some of them as custom calls.
    **_rows(
        "stablehlo.",
        "abs add and atan2 cbrt ceil clamp compare convert cosine count_leading_zeros exp2 "
        "exponential exponential_minus_one floor fma is_finite log log2 log_plus_one logistic map "
        "maximum minimum not or popcnt power reduce_precision remainder round_nearest_afz "
        "round_nearest_even rsqrt shift_left shift_right_arithmetic shift_right_logical sign sine "
        "sqrt tan tanh xor",
        _ELEMENTWISE,
    ),
    **_rows("stablehlo.", "negate real imag divide", replace(_ELEMENTWISE, linear_in=((0,),))),
    **_rows("stablehlo.", "subtract complex", replace(_ELEMENTWISE, linear_in=((0, 1),))),
    kinds.MULTIPLY: replace(_ELEMENTWISE, linear_in=((0,), (1,))),
    kinds.SELECT: replace(_ELEMENTWISE, moves=(1, 2)),
    **_rows(
        "@",
        "mhlo.acos mhlo.acosh mhlo.asin mhlo.asinh mhlo.atanh mhlo.cosh mhlo.erf mhlo.sinh "
        "mhlo.tan cu_threefry2x32_ffi hip_threefry2x32_ffi",
        replace(_CALL, category=Category.ELEMENTWISE, dimensions=aligned),
    ),
    # Ops that pass a value on.
    **dict.fromkeys(
        (kinds.DATA_FLOW_EDGE, kinds.MANUAL, kinds.CONSTRAINT, kinds.RESHARD), _IDENTITY
    ),
    "sdy.propagation_barrier": _IDENTITY,
    **_rows("@", f"Sharding {PLACEMENT}", _ANNOTATION),
    "@LayoutConstraint": replace(_ANNOTATION, correct_rule=sharding_rules.layout_constraint),
    # Ops that move data. What a reshape does to a tile depends on the tile, so it lists none.
    kinds.RESHAPE: _VIEW,
    kinds.BROADCAST: replace(_VIEW, dimensions=dimensions.of_rule),
    kinds.TRANSPOSE: replace(_VIEW, dimensions=dimensions.of_rule),
    kinds.SLICE: replace(
        _VIEW,
        dimensions=dimensions.slice,
        resize=resizing.slice,
        correct_rule=sharding_rules.with_halos,
    ),
    kinds.DYNAMIC_SLICE: replace(
        _VIEW, dimensions=dimensions.dynamic_slice, resize=resizing.dynamic_slice
    ),
    kinds.UPDATE_SLICE: OpInfo(
        Category.DATA_MOVEMENT,
        dimensions.update_slice,
        correct_rule=sharding_rules.update_slice,
        moves=(0, 1),
    ),
    kinds.PAD: OpInfo(
        Category.DATA_MOVEMENT, dimensions.pad, resizing.pad, sharding_rules.pad, moves=(0, 1)
    ),
    kinds.REVERSE: replace(
        _MOVEMENT, dimensions=dimensions.reverse, correct_rule=sharding_rules.with_halos
    ),
    kinds.GATHER: replace(_MOVEMENT, dimensions=dimensions.gather, resize=resizing.gather),
    # Tiles are strided, and strided tiles of the parts make up a strided tile of their
    # concatenation. So it, and likewise a collective, can be tiled along its own dimension too.
    kinds.CONCATENATE: OpInfo(Category.DATA_MOVEMENT, aligned),
    **_rows(
        "stablehlo.",
        "all_gather collective_broadcast collective_permute",
        OpInfo(Category.COLLECTIVE, aligned, moves=(0,)),
    ),
    "stablehlo.all_to_all": OpInfo(Category.COLLECTIVE, dimensions.all_to_all, moves=(0,)),
    **_rows(
        "stablehlo.",
        "all_reduce reduce_scatter",
        OpInfo(Category.COLLECTIVE, aligned, combines=(0,)),
    ),
    # Ops with no tensor operand.
    **dict.fromkeys((kinds.CONSTANT, "sdy.constant"), OpInfo(Category.GENERATOR)),
    kinds.IOTA: OpInfo(Category.GENERATOR, dimensions.iota),
    "@AllocateBuffer": replace(_CALL, category=Category.GENERATOR, dimensions=aligned),
    # Contractions and reductions.
    **dict.fromkeys(
        kinds.DOTS, replace(_MATMUL, dimensions=dimensions.of_rule, flops=sharding_rules.dot_flops)
    ),
    kinds.CONVOLUTION: replace(
        _MATMUL,
        dimensions=dimensions.convolution,
        resize=resizing.convolution,
        correct_rule=sharding_rules.convolution,
        flops=sharding_rules.convolution_flops,
    ),
    kinds.RAGGED_DOT: OpInfo(
        correct_rule=sharding_rules.with_halos, flops=sharding_rules.ragged_dot_flops
    ),
    f"@{kinds.EXPERT_DOT}": replace(
        _MATMUL,
        dimensions=grouped_dots.expert_dot_dimensions,
        resize=resizing.custom_call,
        correct_rule=sharding_rules.with_halos,
        flops=sharding_rules.ragged_dot_flops,
    ),
    kinds.REDUCE: OpInfo(Category.REDUCTION, dimensions.reduce, combines=(0, 1)),
    kinds.SCATTER: OpInfo(
        Category.REDUCTION, dimensions.scatter, correct_rule=sharding_rules.scatter, combines=(0, 2)
    ),
    kinds.REDUCE_WINDOW: _WINDOWED,
    kinds.SELECT_AND_SCATTER: replace(_WINDOWED, correct_rule=sharding_rules.select_and_scatter),
    # The rest.
    **_rows("stablehlo.", "infeed outfeed recv rng send", OpInfo(Category.EFFECT)),
    kinds.CUSTOM_CALL: _CALL,
    kinds.COMPOSITE: OpInfo(resize=resizing.composite),
    kinds.SCAN: replace(_CALL, correct_rule=sharding_rules.with_halos),
    kinds.SORT: OpInfo(dimensions=dimensions.sort),
    kinds.TOP_K: OpInfo(dimensions=dimensions.top_k, correct_rule=sharding_rules.unpartitioned),
    "@ApproxTopK": replace(_CALL, dimensions=dimensions.approx_top_k),
    "stablehlo.batch_norm_grad": OpInfo(dimensions=dimensions.batch_norm),
    "stablehlo.batch_norm_inference": OpInfo(dimensions=dimensions.batch_norm_inference),
    "stablehlo.batch_norm_training": OpInfo(dimensions=dimensions.batch_norm),
    "stablehlo.bitcast_convert": OpInfo(dimensions=dimensions.bitcast),
    "stablehlo.cholesky": OpInfo(dimensions=dimensions.cholesky),
    "stablehlo.fft": OpInfo(dimensions=dimensions.fft, correct_rule=sharding_rules.fft),
    "stablehlo.get_dimension_size": OpInfo(dimensions=dimensions.dimension_size),
    "stablehlo.triangular_solve": OpInfo(dimensions=dimensions.triangular_solve),
    **_rows(
        "@lapack_",
        "strsm_ffi dtrsm_ffi ctrsm_ffi ztrsm_ffi",
        replace(_CALL, dimensions=dimensions.triangular_solve),
    ),
}
_UNKNOWN = OpInfo()


def kinds_in(*categories: Category) -> frozenset[str]:
    """Returns the values of `Op.kind` in these categories. `info_of` also knows custom calls."""
    return frozenset(kind for kind, info in TABLE.items() if info.category in categories)


CONTRACTIONS = kinds_in(Category.CONTRACTION)
ELEMENTWISE = kinds_in(Category.ELEMENTWISE)
IDENTITIES = kinds_in(Category.IDENTITY)
VIEWS = kinds_in(Category.VIEW)


def info_of(op: Op) -> OpInfo:
    return info_for(op.kind, op.target)


def info_for(kind: str, target: str = "") -> OpInfo:
    return (target and TABLE.get(f"@{target}")) or TABLE.get(kind, _UNKNOWN)


def read_rule(op: ir.Operation, info: OpInfo) -> ShardingRule:
    """Reads the rule that `sdy-populate-op-sharding-rules` left on an op, and corrects it."""
    rule = rule_from_attribute(attribute(op, RULE_ATTRIBUTE))
    # A factor that disappears without being reduced, as in a dynamic slice, is not split.
    dropped = factors_in(rule.operands) - factors_in(rule.results) - rule.reduction
    rule = info.correct_rule(sharding_rules.replicating(rule, dropped), op)
    permutation = rule.permutation - rule.need_replication
    return rule.updated(permutation=permutation, flops=info.flops(rule, op))


def has_effect(op: Op) -> bool:
    """JAX marks some annotations as effects too, but only so that XLA keeps them in place."""
    category = info_of(op).category
    if op.target and category not in (Category.IDENTITY, Category.GENERATOR):
        return bool(attribute_value(op.node.op, "has_side_effect"))
    return category is Category.EFFECT


def moved_operands(op: Op) -> Set[int]:
    """Returns the positions of the operands whose elements the op only copies or selects."""
    return set(range(len(op.operands)) if op.kind == kinds.CONCATENATE else info_of(op).moves)


def distributes_over(op: Op, combiner: str, positions: Set[int]) -> Set[int] | None:
    """Returns the operands, including these, in which op(a ⊕ b) equals op(a) ⊕ op(b), or None.

    With a sum for the combiner ⊕, `x - y` gives both operands, and `x * y` either one alone. This
    holds for real numbers. Whether a cast of floats is close enough is for the caller to decide.
    """
    info = info_of(op)
    candidates = [moved_operands(op)]
    if op.kind in (combiner, kinds.CONVERT):
        candidates.append(set(range(len(op.operands))))
    elif info.combines and dimensions.combiner_of(op) == combiner:
        candidates.append(set(info.combines))
    elif combiner == kinds.ADD and not _is_integer_division(op):
        candidates += map(set, info.linear_in)
    fitting = (candidate for candidate in candidates if positions <= candidate)
    return next(fitting, None) if len(op.results) == 1 else None


def _is_integer_division(op: Op) -> bool:
    return op.kind == "stablehlo.divide" and isinstance(op.results[0].element_type, ir.IntegerType)
