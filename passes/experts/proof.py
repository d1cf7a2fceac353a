"""Proving that a step's results do not depend on the order in which its rows are sorted.

Compare the source with the same step without its sort, in which `order` is 0, 1, 2 and so on. Each
value is then either the same in both, or has the same rows in another order, which is its *label*:

    order = argsort(experts)               sorted      the source has row order[i] at i
    rows  = x[order // k]                  sorted      an op on single rows keeps the label
    y     = ragged_dot(rows, w, sizes)     sorted      if the sizes count the same experts
    back  = argsort(order)                 inverse     the source has row i at order[i]
    out   = y[back]                        the same    the two permutations cancel
    dw    = rows.T @ dy                    the same    a sum over the rows has no order

The proof holds if every op that reads a labelled value fits one of these cases, and no such value
is a result. It needs no notion of a backward pass, whose scatters are gathers in reverse. Value
numbering tells it that a recomputed value, or a row of a scan's stack, is one that it has seen.
"""

import math
from collections.abc import Iterable, Sequence, Set
from typing import NamedTuple

from tenzr_mlir.graph.constants import is_zero
from tenzr_mlir.graph.graph import Op, OpGraph, Value
from tenzr_mlir.graph.op_table import Category, info_of
from tenzr_mlir.graph.ops.attributes import comparison_direction, scalar_combiner
from tenzr_mlir.graph.ops.grouped_dots import DotForm
from tenzr_mlir.ir import op_kinds as kinds
from tenzr_mlir.ir.bindings import SsaValue
from tenzr_mlir.ir.ops import body_of, terminator
from tenzr_mlir.ir.values import defining_op
from tenzr_mlir.passes.experts.counts import Counts, is_assignment
from tenzr_mlir.passes.experts.equal_values import EqualValues
from tenzr_mlir.passes.experts.indices import Indices, is_integer
from tenzr_mlir.passes.experts.lookups import (
    Repetition,
    is_reshape,
    repetition_of,
    row_indices,
    rowwise_dimension,
)
from tenzr_mlir.passes.microbatching.refusals import describe


class Label(NamedTuple):
    keys: Value
    """What the sort sorts by."""
    stride: int
    """The elements from one row to the next, which no reshape changes."""
    is_inverse: bool = False

    def inverted(self, stride: int) -> "Label":
        return Label(self.keys, stride, not self.is_inverse)


class Route(NamedTuple):
    """The experts of an op's rows, as they are before the sort."""

    sort: Op
    experts: int
    counts_negatives: bool


class Proof:
    """What each op becomes without the sorts, all of which are by one of the `candidates`.

    Attributes:
        sorts: The sorts that go, by their keys.
        copies: The results that are now one of their op's operands, with its position.
        repetitions: The gathers that now repeat their rows, and the scatters that sum those.
        routes: The ragged dots, and the ops that find each row's group or whether it has one.
        failures: For the keys of each sort that must stay, why.
        reasons: For each ragged dot without a route, why.
    """

    def __init__(self, graph: OpGraph, equal: EqualValues, candidates: Set[Value]) -> None:
        self.copies: dict[Value, int] = {}
        self.repetitions: dict[Op, Repetition] = {}
        self.routes: dict[Op, Route] = {}
        self.failures: dict[Value, str] = {}
        self.reasons: dict[Op, str] = {}
        self._equal, self._candidates, self._results = equal, candidates, set(graph.results)
        self._labels: dict[Value, Label] = {}
        self._sources: dict[Value, Value] = {}
        self.sorts: dict[Value, list[Op]] = {}
        self._indices = Indices(self._source_of)
        self._counts = Counts(self._source_of, self._indices)
        for op in graph.ops:
            if problem := self._visit(op):
                for label in filter(None, map(self._label, op.operands)):
                    self.failures.setdefault(label.keys, f"{describe(op)} {problem}")

    def _source_of(self, value: Value) -> Value:
        """Returns the earliest value that is equal to this one once the sorts are gone."""
        value = self._equal.first(value)
        return self._sources.get(value, value)

    def _label(self, value: Value) -> Label | None:
        return self._labels.get(self._equal.first(value))

    def _set(self, value: Value, label: Label | None) -> None:
        if label:
            self._labels[self._equal.first(value)] = label

    def _copy(self, op: Op, result: int, operand: int, label: Label | None) -> None:
        value = op.results[result]
        self.copies[value] = operand
        self._sources[self._equal.first(value)] = self._source_of(op.operands[operand])
        self._set(value, label)

    def _visit(self, op: Op) -> str | None:
        """Labels the op's results, or returns what is in the way."""
        labels = list(map(self._label, op.operands))
        if op.kind == kinds.RAGGED_DOT:
            return self._visit_ragged_dot(op, labels)
        if len(op.results) == 1 and len(op.results[0].producers) > 1:
            return self._visit_merge(op)
        if not any(labels):
            self._visit_unlabelled(op)
            return None
        if not self._results.isdisjoint(op.results):
            return "returns rows in their sorted order"
        if op.results and self._equal.first(op.results[0]) is self._equal.first(op.operands[0]):
            return None
        if op.results and op.results[0] in self._equal.unstacked:
            return None
        if op in self._equal.stack_writes:
            is_private = self._equal.is_only_unstacked(op)
            return None if is_private else "stacks rows in their sorted order"
        visit = {
            kinds.GATHER: self._visit_gather,
            kinds.SCATTER: self._visit_scatter,
            kinds.SELECT: self._visit_select,
            kinds.SORT: self._visit_second_sort,
        }.get(op.kind)
        if (visit and visit(op, labels)) or self._visit_rowwise(op, labels):
            return None
        if op.kind == kinds.CONCATENATE and self._equal.is_only_unstacked(op):
            return None
        return "is not known to treat each of the sorted rows on its own, wherever it stands"

    def _visit_unlabelled(self, op: Op) -> None:
        """Finds where a sorted order begins: at a sort, or at rows that follow the group sizes."""
        if op.kind == kinds.SORT:
            keys = self._equal.first(op.operands[0])
            if keys in self._candidates and self._is_ascending(op):
                self.sorts.setdefault(keys, []).append(op)
                for position in range(len(op.results)):
                    self._copy(op, position, position, Label(keys, 1))
            return
        sizes = None
        if op.kind == kinds.COMPARE:
            sizes = self._counts.sizes_before_mask(op)
        elif op.kind == kinds.REDUCE_WINDOW or (op.node.kind == "func.return" and op.region):
            sizes = self._counts.sizes_before_group_numbers(op.results[0])
        if sizes and isinstance(route := self._route(op, sizes, op.results[0]), Route):
            self.routes[op], (rows,) = route, op.results
            self._set(rows, Label(self._keys_of(route), math.prod(rows.shape[1:])))

    def _visit_merge(self, edge: Op) -> str | None:
        """The edge leads into a loop's carry, or out of a branch."""
        (target,) = edge.results
        if self._equal.first(target) is self._equal.first(edge.operands[0]):
            return None
        if target.producers[0].node.kind == kinds.WHILE:
            return "carries sorted rows through a loop"
        if edge is target.producers[-1]:
            first, *others = (self._label(branch.operands[0]) for branch in target.producers)
            if any(other != first for other in others):
                for label in filter(None, (first, *others)):
                    self.failures.setdefault(label.keys, f"{describe(edge)} sorts in one branch")
            self._set(target, first)
        return None

    def _visit_ragged_dot(self, dot: Op, labels: list[Label | None]) -> str | None:
        is_gradient = DotForm.of(dot.node.op).is_gradient
        route = self._route(dot, dot.operands[2], dot.operands[0])
        if isinstance(route, Route):
            keys, count = self._keys_of(route), 2 if is_gradient else 1
            if not any(labels[count:]) and all(
                self._has_label(rows, Label(keys, rows.shape[1]), [0])
                for rows in dot.operands[:count]
            ):
                self.routes[dot] = route
                if not is_gradient:
                    self._set(dot.results[0], Label(keys, dot.results[0].shape[1]))
                return None
            route = self.failures.get(keys, "its rows are not in the order of its groups")
        self.reasons[dot] = route
        return "reads rows in their sorted order, and is not proved to need only their experts"

    def _keys_of(self, route: Route) -> Value:
        return self._equal.first(route.sort.operands[0])

    def _route(self, op: Op, sizes: Value, rows: Value) -> Route | str:
        """Finds the sort that puts these rows into groups of those sizes, or says why not."""
        problem = "its group sizes are not known to count the keys of a sort"
        for counted, counts_negatives in self._counts.histograms(sizes):
            for keys, sorts in self.sorts.items():
                if self._counts.elements_of(keys) is not counted or keys.shape[0] != rows.shape[0]:
                    continue
                if not (counts_negatives or self._indices.is_never_negative(keys)):
                    problem = (
                        "an expert's number may be negative, which its group sizes would not "
                        "count as `jnp.bincount` does"
                    )
                elif sort := self._equal.nearest(sorts, op):
                    return Route(sort, sizes.shape[0], counts_negatives)
                else:
                    problem = "its sort is in another loop or branch"
        return problem

    def _visit_select(self, op: Op, labels: list[Label | None]) -> bool:
        """`jnp.take` fills the rows whose index is out of bounds, and now none is."""
        if (taken := self._indices.fill(op.operands[0])) is None:
            return False
        self._copy(op, 0, 1 if taken else 2, labels[1 if taken else 2])
        return True

    def _visit_gather(self, op: Op, labels: list[Label | None]) -> bool:
        (of_table, of_indices), rows = labels, row_indices(op, self._indices)
        if rows is None or (of_indices and not _labels_rows(of_indices, op.operands[1], len(rows))):
            return False
        table, result = op.operands[0], op.results[0]
        stride = math.prod(result.shape) // len(rows)
        repetition = repetition_of(rows, math.prod(table.shape) // stride)
        if repetition is None or of_indices is None:
            return False
        label: Label | None = of_indices._replace(stride=stride)
        if of_table:
            if of_table != of_indices.inverted(stride) or repetition.times > 1:
                return False
            label = None
        if table.shape == result.shape and repetition.times == 1:
            self._copy(op, 0, 0, label)
        else:
            self.repetitions[op] = repetition
            self._set(result, label)
        return True

    def _visit_scatter(self, op: Op, labels: list[Label | None]) -> bool:
        rows = row_indices(op, self._indices)
        if rows is None or labels[0] or not (of_indices := labels[1]):
            return False
        table, indices, updates = op.operands
        stride = math.prod(updates.shape) // len(rows)
        repetition = repetition_of(rows, math.prod(table.shape) // stride)
        if repetition is None or not _labels_rows(of_indices, indices, len(rows)):
            return False
        assigns = is_assignment(op) and repetition.times == 1
        if not assigns and scalar_combiner(op.node.op) != kinds.ADD:
            return False
        label = None
        if not self._has_label(updates, of_indices._replace(stride=stride)):
            has_no_order = assigns or self._repeats(table, range(len(table.shape)))
            if labels[2] or repetition.times > 1 or not has_no_order:
                return False
            label = of_indices.inverted(stride)
        is_replaced = assigns or (repetition.times == 1 and is_zero(self._source_of(table)))
        if is_replaced and table.shape == updates.shape:
            self._copy(op, 0, 2, label)
        else:
            self.repetitions[op] = repetition
            self._set(op.results[0], label)
        return True

    def _visit_second_sort(self, op: Op, labels: list[Label | None]) -> bool:
        """Sorting by a permutation applies its inverse."""
        of_keys, keys = labels[0], op.operands[0]
        if not (of_keys and self._indices.counts_up(keys) and self._is_ascending(op)):
            return False
        if any(label not in (None, of_keys) for label in labels):
            return False
        for position, label in enumerate(labels):
            self._copy(op, position, position, None if label else of_keys.inverted(1))
        return True

    def _visit_rowwise(self, op: Op, labels: list[Label | None]) -> bool:
        position, label = next((n, label) for n, label in enumerate(labels) if label)
        operand, category = op.operands[position], info_of(op).category
        if op.kind == kinds.MANUAL or category is Category.COLLECTIVE:
            return False
        if is_reshape(op):
            self._set(op.results[0], label)
            return True
        dim = _row_dimension(operand, label)
        if dim is None:  # the rows were reshaped, as into [tokens, choices]
            is_aligned = category in (Category.ELEMENTWISE, Category.IDENTITY)
            if not is_aligned or not all(self._has_label(value, label) for value in op.operands):
                return False
            for result in op.results:
                self._set(result, label)
            return True
        along = rowwise_dimension(op, position, dim)
        if along is None or any(
            label and n not in along.operands for n, label in enumerate(labels)
        ):
            return False

        def label_in(value: Value, dim: int) -> Label:
            return label._replace(stride=math.prod(value.shape[dim + 1 :]))

        for n, dim in along.operands.items():
            if not self._has_label(op.operands[n], label_in(op.operands[n], dim), [dim]):
                return False
        for n, dim in along.results.items():
            self._set(op.results[n], label_in(op.results[n], dim))
        return True

    def _has_label(self, value: Value, label: Label, dims: list[int] | None = None) -> bool:
        """A value whose rows are all the same has them in any order."""
        if self._label(value) == label:
            return True
        if dims is None and (dim := _row_dimension(value, label)) is not None:
            dims = [dim]
        return self._repeats(value, dims or range(len(value.shape)))

    def _repeats(self, value: Value, dims: Iterable[int]) -> bool:
        return all(self._indices.repeats_along(value, dim) for dim in dims)

    def _is_ascending(self, sort: Op) -> bool:
        """Whether it sorts a vector by its first operand, and leaves equal keys in their order.

        An unstable sort may leave them so too.
        """
        if len(sort.operands[0].shape) != 1 or not is_integer(sort.operands[0]):
            return False
        body = body_of(sort.node.op)
        (test,), arguments = terminator(body).operands, list(body.arguments)
        if _compares(test, "LT", arguments[:2]):
            return True
        # With two keys, the test is `a < b or (a == b and i < j)`.
        either = defining_op(test, "stablehlo.or")
        both = either and defining_op(either.operands[1], "stablehlo.and")
        return bool(
            either
            and both
            and _compares(either.operands[0], "LT", arguments[:2])
            and _compares(both.operands[0], "EQ", arguments[:2])
            and _compares(both.operands[1], "LT", arguments[2:4])
            and self._indices.counts_up(sort.operands[1])
        )


def _compares(test: SsaValue, direction: str, pair: Sequence[SsaValue]) -> bool:
    op = defining_op(test, kinds.COMPARE)
    return op is not None and comparison_direction(op) == direction and list(op.operands) == pair


def _labels_rows(label: Label, indices: Value, count: int) -> bool:
    """Whether the label permutes whole indices, each of which may have several columns."""
    return label.keys.shape == (count,) and label.stride * count == math.prod(indices.shape)


def _row_dimension(value: Value, label: Label) -> int | None:
    for dim, size in enumerate(value.shape):
        if (size,) == label.keys.shape and math.prod(value.shape[dim + 1 :]) == label.stride:
            return dim
    return None


def prove(graph: OpGraph, equal: EqualValues) -> Proof:
    """Returns the proof for as many sorts as have one, and serve a ragged dot.

    Each round drops the sorts that failed in the one before, so the rounds end.
    """
    # A shard_map has made its routing local already.
    dots = [op for op in graph.ops if op.kind == kinds.RAGGED_DOT and not op.node.manual]
    shapes = {dot.operands[0].shape[:1] for dot in dots}
    sorts = (op for op in graph.ops if op.kind == kinds.SORT and op.operands[0].shape in shapes)
    candidates = {equal.first(sort.operands[0]) for sort in sorts if not sort.node.manual}
    reasons: dict[Op, str] = {}
    while True:
        proof = Proof(graph, equal, candidates)
        keys_of = {op: equal.first(route.sort.operands[0]) for op, route in proof.routes.items()}
        for dot in dots:
            if reason := proof.reasons.get(dot) or proof.failures.get(keys_of[dot]):
                reasons.setdefault(dot, reason)
        proved = {keys_of[dot] for dot in dots if dot in keys_of} - proof.failures.keys()
        if proof.sorts.keys() <= proved:
            proof.reasons = {dot: reasons[dot] for dot in dots if dot not in proof.routes}
            return proof
        candidates = proved
