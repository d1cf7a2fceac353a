"""Finding the experts, and the tokens that go to them.

Experts are weights that are stacked along a dimension which a router chooses from.
"""

import math
from collections.abc import Iterator, Sequence, Set

from tenzr_mlir.graph.graph import Op, Region, Value
from tenzr_mlir.graph.op_table import Category, info_of
from tenzr_mlir.graph.ops.grouped_dots import DotForm
from tenzr_mlir.ir import op_kinds as kinds
from tenzr_mlir.structure.dataflow import ancestors, descendants
from tenzr_mlir.structure.dimensions import Dimension, Part
from tenzr_mlir.structure.step import Step
from tenzr_mlir.structure.weights import WeightRead

_LIGHT = (Category.IDENTITY, Category.VIEW, Category.ELEMENTWISE, Category.GENERATOR)


def find_experts(
    step: Step, reads: Sequence[WeightRead], taken: Set[Dimension | None]
) -> Iterator[Part]:
    """Yields the experts' dimension of each weight that the forward pass `reads`, if it has one.

    There are many ways to route tokens, and most do not join the router's scores to the experts.
    So here sizes do count: a stack of matrices holds experts if it comes after a router with as
    many scores. The dimensions in `taken` are something else, such as the heads or the layers.
    """

    def stacked_along(weight: Value) -> list[Part]:
        leading = zip(step.dimensions.of(weight), weight.shape[:-2], strict=False)
        return [Part(d, size) for d, size in leading if size > 1 and d not in taken]

    for dot in (op for op in step.ops if op.target == kinds.EXPERT_DOT):
        form = DotForm.of(dot.node.op)
        stack, dim = (dot.results[0], 0) if form.is_gradient else (dot.operands[1], form.group)
        yield Part(step.dimensions.of(stack)[dim], stack.shape[dim])
    reads = [read for read in reads if read.op.kind != kinds.CONVOLUTION]
    sizes = {part.size for read in reads for part in stacked_along(read.argument)}
    routers = dict.fromkeys(sizes, 0)  # the sources that are routers, by their number of scores
    for read in reads:
        sources = step.sources.of_op(read.op)
        routed = [part for part in stacked_along(read.argument) if routers[part.size] & sources]
        yield from routed[:1]
        scores = read.op.results[0]
        count = scores.shape[-1] if scores.shape else 0
        if count in sizes and _is_chosen_from(scores, count):
            routers[count] |= step.sources.of([read.argument])


def _is_chosen_from(scores: Value, count: int) -> bool:
    """Returns whether the scores go into a top-k, a sort, an argmax or a softmax."""

    def keeps_scores(op: Op) -> bool:
        has_scores = any(result.shape[-1:] == (count,) for result in op.results)
        return has_scores and not op.flops and not _chooses(op)

    forms = descendants([scores], keeps_scores)
    return any(_chooses(op) for value in forms for op, _ in value.uses)


def _chooses(op: Op) -> bool:
    is_argmax = op.kind == kinds.REDUCE and len(op.results) > 1
    is_softmax = op.kind == "stablehlo.exponential" and any(
        use.op.kind in (kinds.REDUCE, kinds.CONVERT) for use in op.results[0].uses
    )
    return is_argmax or is_softmax or op.kind in (kinds.TOP_K, kinds.SORT)


def elements(value: Value) -> int:
    return math.prod(value.shape)


def is_plain(op: Op) -> bool:
    """Returns whether the op is all of an MLIR op with one result, which can be copied."""
    is_known = info_of(op).category not in (Category.OTHER, Category.EFFECT, Category.COLLECTIVE)
    return is_known and len(op.results) == 1 and op.kind not in (kinds.DATA_FLOW_EDGE, kinds.MANUAL)


def expands(op: Op, region: Region | None, size: int) -> bool:
    """Returns whether the op makes a value of that size for next to nothing, or is a scalar.

    An outer product does, as when each token's cotangent is scaled by its k gates.
    """
    if not is_plain(op) or op.target:
        return False
    if not op.operands and not op.results[0].shape:
        return True
    is_light = info_of(op).category in _LIGHT or (op.kind in kinds.DOTS and op.flops == 2 * size)
    return is_light and op.region is region and elements(op.results[0]) == size


def expanded_from(rows: Value, region: Region | None) -> list[Value]:
    """Returns the values that the experts' rows are made from, such as the tokens they repeat."""

    def is_inner(op: Op) -> bool:
        return expands(op, region, elements(rows))

    behind = ancestors([rows], is_inner)
    return [value for value in behind if not (value.producer and is_inner(value.producer))]
