"""The matmuls of a mixture of experts, as the custom calls that stand for them during a rewrite.

A *ragged dot* takes rows that are sorted by expert, and the size of each expert's group. An *expert
dot* takes rows in any order, and each row's expert. A row whose expert does not exist gives zeros.
Each has two forms:

    rows [n, k], weights [e, k, f]  ->  [n, f]       the weights' dimensions may be in any order
    rows [n, k], rows [n, f]        ->  [e, k, f]    the gradient of the weights
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jaxlib.mlir.dialects import chlo

from tenzr_mlir.factors.axes import Shape
from tenzr_mlir.factors.sharding_rule import ShardingRule
from tenzr_mlir.graph.graph import Op, Value
from tenzr_mlir.graph.ops.dimensions import Dimension, of_rule
from tenzr_mlir.ir.bindings import ir
from tenzr_mlir.ir.ops import dictionary_attribute

CONFIG = "mhlo.backend_config"
_ROWS, _INPUT, _OUTPUT, _EXPERTS = range(4)


class DotForm(NamedTuple):
    group: int
    """The dimension of the weights that has the experts, or -1 for a gradient."""
    contracted: int
    """The dimension of the second operand that is summed over."""
    precision: tuple[str, ...]
    written_as: str
    """The kind of op that the source has in its place."""

    @classmethod
    def of(cls, call: ir.Operation) -> "DotForm":
        config = dictionary_attribute(call, CONFIG)
        group, contracted, precision, written_as = (config[name] for name in cls._fields)
        precisions = tuple(operand.value for operand in precision)
        return cls(group.value, contracted.value, precisions, written_as.value)

    @property
    def is_gradient(self) -> bool:
        return self.group < 0

    @property
    def kept(self) -> int:
        """The dimension of the second operand that is the result's last."""
        return 1 if self.is_gradient else 3 - self.group - self.contracted

    @property
    def ragged_numbers(self) -> list[list[int]]:
        """Both sides' batch and contracting dimensions, then the ragged one and the groups'."""
        if self.is_gradient:
            return [[], [], [0], [0], [0], []]
        return [[], [], [1], [self.contracted], [0], [self.group]]

    def to_attribute(self) -> ir.Attribute:
        i64 = ir.IntegerType.get_signless(64)
        stored = (
            ir.IntegerAttr.get(i64, self.group),
            ir.IntegerAttr.get(i64, self.contracted),
            ir.ArrayAttr.get([ir.StringAttr.get(name) for name in self.precision]),
            ir.StringAttr.get(self.written_as),
        )
        return ir.DictAttr.get(dict(zip(self._fields, stored, strict=True)))

    def expert_dot_rule(self, lhs: Shape, rhs: Shape, experts: int) -> ShardingRule:
        sizes = (*lhs, rhs[self.kept], experts)
        rows, outputs = ((_ROWS,), (_INPUT,)), ((_ROWS,), (_OUTPUT,))
        if self.is_gradient:
            weights = ((_EXPERTS,), (_INPUT,), (_OUTPUT,))
            return ShardingRule(sizes, (rows, outputs, rows[:1]), (weights,), frozenset([_ROWS]))
        factors = {self.group: _EXPERTS, self.contracted: _INPUT, self.kept: _OUTPUT}
        operands = (rows, tuple((factors[dim],) for dim in range(3)), rows[:1])
        return ShardingRule(sizes, operands, (outputs,), frozenset([_INPUT, _EXPERTS]))


def sides_of(dot: Op) -> tuple[Value, Value]:
    """Returns an expert dot's two tensors of rows."""
    is_gradient = DotForm.of(dot.node.op).is_gradient
    return dot.operands[0], dot.operands[1] if is_gradient else dot.results[0]


def expert_dot_dimensions(op: Op) -> Iterator[Dimension]:
    """The experts cannot be tiled, since the rows name them by their numbers among all."""
    group = DotForm.of(op.node.op).group
    return (along for along in of_rule(op) if along.operands and along.operands != {1: group})


def ragged_numbers(stated: dict[str, Any]) -> list[list[int]]:
    """Returns both sides' batch and contracting dimensions, then the ragged one and the groups'."""
    held = stated["ragged_dot_dimension_numbers"]
    if isinstance(held, ir.ArrayAttr):  # as a composite has them
        return [list(dims) for dims in held]  # type: ignore[call-overload]
    numbers = chlo.RaggedDotDimensionNumbers(held)
    kinds = (f"{side}_{kind}" for kind in ("batching", "contracting") for side in ("lhs", "rhs"))
    return [getattr(numbers, f"{kind}_dimensions") for kind in (*kinds, "lhs_ragged", "rhs_group")]


def ragged_dot_rule(
    numbers: Sequence[list[int]], lhs: Shape, rhs: Shape, group_sizes: Shape
) -> ShardingRule:
    """The left side's dimensions are the first factors, and the groups are the last."""
    lhs_batch, rhs_batch, lhs_summed, rhs_summed, (ragged,), rhs_group = numbers
    shared = dict(zip((*rhs_batch, *rhs_summed), (*lhs_batch, *lhs_summed), strict=True))
    rows = [dim for dim in range(len(lhs)) if dim not in shared.values()]
    rhs_free = [dim for dim in range(len(rhs)) if dim not in (*shared, *rhs_group)]
    columns, groups = range(len(lhs), len(lhs) + len(rhs_free)), len(lhs) + len(rhs_free)
    right = shared | dict(zip(rhs_free, columns, strict=True)) | dict.fromkeys(rhs_group, groups)
    # The groups may differ along the dimensions that come before the ragged one.
    leading = [*lhs_batch, *(lhs_summed if ragged in lhs_summed else rows)]
    tensors = (
        range(len(lhs)),
        [right[dim] for dim in range(len(rhs))],
        [*leading[: len(group_sizes) - 1], groups],
        [*[groups] * (ragged in lhs_summed), *lhs_batch, *rows, *columns],
    )
    *operands, result = (tuple((factor,) for factor in factors) for factors in tensors)
    unsplit = frozenset([groups] if ragged in lhs_batch else [groups, ragged])
    sizes = (*lhs, *(rhs[dim] for dim in rhs_free), group_sizes[-1])
    return ShardingRule(sizes, (*operands,), (result,), frozenset(lhs_summed) - unsplit, unsplit)
