"""Recognizing the group sizes of a ragged dot, and what programs compute from them.

Each function goes back from a value to the one that it was computed from, or returns None.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tenzr_mlir.graph.constants import is_zero
from tenzr_mlir.graph.graph import Op, Value, before_copies
from tenzr_mlir.graph.ops.attributes import (
    comparison_direction,
    integers,
    scalar_combiner,
    scatter_numbers,
    stated_attributes,
)
from tenzr_mlir.graph.ops.windows import Window, slidings
from tenzr_mlir.ir import op_kinds as kinds
from tenzr_mlir.ir.bindings import ir
from tenzr_mlir.ir.ops import attribute_value, body_of, children, terminator
from tenzr_mlir.passes.experts.indices import Indices, is_integer, maker_of, widens

_EXACT_UP_TO = {"f64": 2**53, "f32": 2**24, "f16": 2**11, "bf16": 2**8}


class Histogram(NamedTuple):
    """Element e of the sizes is the number of keys that equal e."""

    keys: Value
    """They may be in another shape or order than those that are sorted."""
    counts_negatives: bool = False
    """Whether negative keys count as 0, as in `jnp.bincount`."""


def sizes_before_ends(ends: Value) -> Value | None:
    """Matches a vector's cumulative sum, in each of the forms that JAX has for a platform."""
    while ends.producer and ends.producer.kind in (kinds.DATA_FLOW_EDGE, *kinds.CONSTRAINTS):
        edge = ends.producer
        if edge.node.kind == "func.return" and edge.region:
            return _before_scan(edge)
        ends = edge.operands[0]
    if len(ends.producers) > 1 and ends.producers[0].node.kind != kinds.WHILE:
        first, *others = (sizes_before_ends(edge.operands[0]) for edge in ends.producers)
        return first if all(other is first for other in others) else None
    op = ends.producer
    if op is None or op.kind != kinds.REDUCE_WINDOW or len(ends.shape) != 1:
        return None
    (sliding,), (size,) = slidings(op.node.op), ends.shape
    is_sum = scalar_combiner(op.node.op) == kinds.ADD and is_zero(op.operands[1])
    is_prefix = sliding.window == Window(size=size, low=size - 1)
    return before_copies(op.operands[0]) if is_sum and is_prefix else None


def sizes_before_starts(starts: Value) -> Value | None:
    """Matches `ends - sizes`, the ends after a zero, or the cumulative sum of shifted sizes."""
    if op := maker_of(starts, "stablehlo.subtract"):
        sizes = sizes_before_ends(op.operands[0])
        return sizes if sizes is before_copies(op.operands[1]) else None
    if ends := _before_shift(starts):
        return sizes_before_ends(ends)
    shifted = sizes_before_ends(starts)
    return shifted and _before_shift(shifted)


def _before_scan(edge: Op) -> Value | None:
    """The edge leaves a composite."""
    assert edge.region is not None
    scan = edge.region.owner.op
    if attribute_value(scan, "name") != kinds.SCAN or len(scan.operands) != 2 or edge.position:
        return None
    add, end = (children(scan) * 2)[:2]
    adds = add.name == kinds.ADD and set(add.operands) == set(body_of(scan).arguments)
    is_reverse = getattr(stated_attributes(scan).get("is_reverse"), "value", False)
    if not adds or is_reverse or set(end.operands) != {add.result}:
        return None
    entering = _edges_into(edge)
    is_vector = len(edge.results[0].shape) == 1 and entering.keys() == {0, 1}
    return before_copies(entering[0]) if is_vector and is_zero(entering[1]) else None


def _edges_into(leaving: Op) -> dict[int, Value]:
    """Returns the operands, by position, that a composite's result is computed from."""
    assert leaving.region is not None
    found, pending, seen = {}, [leaving], {leaving}
    while pending:
        op = pending.pop()
        if op.node is leaving.region.owner:
            found[op.position] = op.operands[0]
            continue
        new = {maker for operand in op.operands for maker in operand.producers} - seen
        seen |= new
        pending += new
    return found


def _before_shift(shifted: Value) -> Value | None:
    """Matches a zero followed by all but the last element of a vector."""
    has_zero = False
    if (put := maker_of(shifted, kinds.SCATTER)) and is_assignment(put):  # `.at[0].set(0)`
        has_zero = all(map(is_zero, put.operands[1:])) and math.prod(put.operands[2].shape) == 1
        shifted = put.operands[0] if has_zero else shifted
    joined = maker_of(shifted, kinds.CONCATENATE)
    if joined is None or len(joined.operands) != 2 or joined.operands[0].shape != (1,):
        return None
    first, rest = joined.operands
    if cut := maker_of(first, kinds.SLICE):
        first = cut.operands[0]
    prefix = maker_of(rest, kinds.SLICE)
    if not (has_zero or is_zero(first)) or prefix is None or not _is_prefix(prefix):
        return None
    return before_copies(prefix.operands[0]) if prefix.operands[0].shape == shifted.shape else None


def _is_prefix(cut: Op) -> bool:
    starts, strides = (integers(cut.node.op, name) for name in ("start_indices", "strides"))
    return (starts, strides) == ([0], [1])


def is_assignment(scatter: Op) -> bool:
    body = body_of(scatter.node.op)
    return list(terminator(body).operands) == [body.arguments[1]]


class Counts:
    """The matches that need to know which values are equal, and what constants hold."""

    def __init__(self, source_of: Callable[[Value], Value], indices: Indices) -> None:
        self._source_of, self._indices = source_of, indices

    def histograms(self, sizes: Value) -> Iterator[Histogram]:
        """Yields each way to read the sizes as counts of keys."""
        largest = _largest_count(sizes)
        while op := self._maker(sizes, kinds.CONVERT, kinds.SLICE):
            if op.kind == kinds.SLICE and not _is_prefix(op):
                return
            sizes = op.operands[0]
            largest = min(largest, _largest_count(sizes))
        one_hot, scattered = self._before_one_hots(sizes), self._before_scatter(sizes)
        if not (keys := one_hot or scattered) or math.prod(keys.shape) > largest:
            return
        yield Histogram(keys := self.elements_of(keys))
        if clipped := self._maker(keys, "stablehlo.maximum"):
            for bound, other in (clipped.operands, clipped.operands[::-1]):
                if self._indices.fill(bound) == 0:
                    yield Histogram(self.elements_of(other), counts_negatives=True)

    def sizes_before_group_numbers(self, numbers: Value) -> Value | None:
        """Matches the number, from 1, of each row's group, as `jnp.repeat` finds it from sizes."""
        marks = sizes_before_ends(numbers)
        starts = marks and self._before_scatter(marks)
        starts = starts and self.elements_of(starts, in_order=True)
        return starts and sizes_before_starts(starts)

    def sizes_before_mask(self, compare: Op) -> Value | None:
        """Matches `arange(rows) < sum(sizes)`, which holds for the rows that are in a group."""
        numbers, bound = compare.operands
        while spread := self._maker(bound, kinds.BROADCAST):
            bound = spread.operands[0]
        total = self._maker(self.elements_of(bound), kinds.REDUCE)
        if total is None or not numbers.shape or len(total.operands[0].shape) != 1:
            return None
        is_less = comparison_direction(compare.node.op) == "LT"
        is_match = is_less and self._is_sum(total) and self._numbers_along(numbers, 0)
        return total.operands[0] if is_match else None

    def elements_of(self, value: Value, in_order: bool = False) -> Value:
        """Goes back to the earliest value that has the same integers, in any shape."""
        views = (kinds.RESHAPE, kinds.BROADCAST, kinds.CONVERT, kinds.TRANSPOSE)
        while op := self._maker(value, *views[: 3 if in_order else 4]):
            is_larger = math.prod(value.shape) > math.prod(op.operands[0].shape)
            if is_larger or (op.kind == kinds.CONVERT and not widens(op)):
                break
            value = op.operands[0]
        return self._source_of(value)

    def _maker(self, value: Value, *wanted: str) -> Op | None:
        return maker_of(self._source_of(value), *wanted)

    def _before_scatter(self, counts: Value) -> Value | None:
        """Matches `zeros.at[keys].add(1)`, for keys that are not negative."""
        op = self._maker(counts, kinds.SCATTER)
        if op is None or len(counts.shape) != 1 or scalar_combiner(op.node.op) != kinds.ADD:
            return None
        zeros, keys, ones = op.operands
        numbers, count = scatter_numbers(op.node.op), math.prod(keys.shape)
        if numbers.inserted_window_dims != [0] or numbers.scattered_dims_to_operand_dims != [0]:
            return None
        if not is_zero(self._source_of(zeros)) or self._indices.fill(ones) != 1:
            return None
        return self._before_wrapping(keys) if count <= _largest_count(counts) else None

    def _before_wrapping(self, keys: Value) -> Value:
        """Looks through `where(keys < 0, keys + size, keys)`."""
        select = self._maker(self.elements_of(keys, in_order=True), kinds.SELECT)
        test = select and self._maker(select.operands[0], kinds.COMPARE)
        if select is None or test is None or comparison_direction(test.node.op) != "LT":
            return keys
        is_tested = self._source_of(test.operands[0]) is self._source_of(select.operands[2])
        is_wrap = is_tested and self._indices.fill(test.operands[1]) == 0
        return select.operands[2] if is_wrap else keys

    def _before_one_hots(self, sums: Value) -> Value | None:
        """Matches `(keys[..., None] == arange(experts))`, summed over all but the experts."""
        dim, (experts,), most_keys = 0, sums.shape, _largest_count(sums)
        while op := self._maker(sums, kinds.REDUCE, kinds.CONVERT, kinds.RESHAPE):
            before = op.operands[0]
            if op.kind == kinds.REDUCE:
                if not self._is_sum(op):
                    return None
                summed = integers(op.node.op, "dimensions")
                dim = [n for n in range(len(before.shape)) if n not in summed][dim]
            elif op.kind == kinds.RESHAPE:
                if dim != len(sums.shape) - 1 or before.shape[-1:] != sums.shape[-1:]:
                    return None
                dim = len(before.shape) - 1
            sums = before
            most_keys = min(most_keys, _largest_count(sums) * math.prod(sums.shape) // experts)
        test = self._maker(sums, kinds.COMPARE)
        if test is None or comparison_direction(test.node.op) != "EQ":
            return None
        count = math.prod(sums.shape) // experts
        for keys, numbers in (test.operands, test.operands[::-1]):
            if self._numbers_along(numbers, dim) and self._indices.repeats_along(keys, dim):
                spread = self._maker(keys, kinds.BROADCAST)
                if spread and math.prod(spread.operands[0].shape) == count <= most_keys:
                    return spread.operands[0]
        return None

    def _is_sum(self, reduce: Op) -> bool:
        adds = scalar_combiner(reduce.node.op) == kinds.ADD
        return adds and is_zero(self._source_of(reduce.operands[1]))

    def _numbers_along(self, value: Value, dim: int) -> bool:
        known = self._indices.contents(value)
        return known is not None and bool(
            (known == np.indices(value.shape, sparse=True)[dim]).all()
        )


def _largest_count(value: Value) -> int:
    """Returns up to which number the value's type holds every integer."""
    if not is_integer(value):
        return _EXACT_UP_TO.get(value.dtype, 0)
    width: int = ir.IntegerType(value.element_type).width
    return max((1 << (width - 1)) - 1, 1)
