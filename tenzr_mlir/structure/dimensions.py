"""Which dimensions of a program's values are the same one.

In `tanh(x @ w) @ v`, the rows of x, of both matmuls and of the tanh are one *logical dimension*,
because each op's sharding rule gives them one factor. Joining dimensions op by op, with a
union-find, follows a model's batch, width and heads through the whole step. Sizes play no part, so
a batch of 512 stays apart from a width of 512.

A reshape from [batch, tokens] to [batch * tokens] makes one dimension of two *parts*. That one
counts as its major part, the batch, which is what a mesh axis would split. `parts` lists both.
"""

import math
from collections.abc import Iterable, Set
from typing import NamedTuple

from tenzr_mlir.graph.graph import Op, Value
from tenzr_mlir.graph.op_table import Category, info_of
from tenzr_mlir.graph.ops.attributes import convolution_numbers
from tenzr_mlir.ir.op_kinds import CONVOLUTION, GATHER, SCATTER
from tenzr_mlir.structure.dataflow import is_baked_weight

Dimension = int
"""The number of a logical dimension."""

# Shardy may have no rule for these, but their operands and results line up.
_ALIGNED = (Category.IDENTITY, Category.ELEMENTWISE, Category.COLLECTIVE)


class Part(NamedTuple):
    dimension: Dimension
    size: int


def size_of(parts: list[Part]) -> int:
    return math.prod(part.size for part in parts)


class Dimensions:
    def __init__(self, ops: Iterable[Op], computed: Set[Value] = frozenset()) -> None:
        """`computed` has the values that depend on a matmul."""
        self._parents: list[Dimension] = []
        self._of_value: dict[Value, list[Dimension]] = {}
        self._splits: list[tuple[Dimension, list[Part]]] = []
        self._generated: set[Value] = set()  # made of scalars alone, as zeros or a causal mask
        self._computed = computed
        for op in ops:
            self._join_through(op)
        # Parts belong to a dimension as it is before the join with its major part. After that
        # join, [batch] and [batch * tokens] could no longer be told apart.
        self._unsplit = {number: self._root(number) for number in range(len(self._parents))}
        self._parts: dict[tuple[Dimension | None, int], list[Part]] = {}
        for whole, parts in self._splits:
            self._join_split(whole, parts)

    def of(self, value: Value) -> tuple[Dimension, ...]:
        """Returns the logical dimension of each of the value's dimensions."""
        return tuple(map(self._root, self._nodes(value)))

    def parts(self, value: Value) -> list[list[Part]]:
        """Returns the parts of each of the value's dimensions. One of size 1 has none."""
        return list(map(self._parts_of, self._nodes(value), value.shape))

    def _parts_of(self, dimension: Dimension, size: int) -> list[Part]:
        """A part may have parts too, as the tokens do in a mixture's [tokens * choices]."""
        if parts := self._parts.get((self._unsplit.get(dimension), size)):
            return [inner for part in parts for inner in self._parts_of(*part)]
        return [Part(self._root(dimension), size)] if size > 1 else []

    def all_in(self, *values: Value) -> set[Dimension]:
        """Returns every part of every dimension of the values."""
        return {part.dimension for v in values for parts in self.parts(v) for part in parts}

    def with_minor_parts(self, wholes: Iterable[Dimension]) -> set[Dimension]:
        """Adds the parts that these are split into, as heads are into KV heads and a group."""
        found = set(wholes)
        for whole, parts in self._splits:
            if self._root(whole) in found:
                found.update(self._root(part.dimension) for part in parts)
        return found

    def _join_through(self, op: Op) -> None:
        is_generated = all(not v.shape or v in self._generated for v in op.operands)
        if is_generated and not is_baked_weight(op):
            self._generated.update(value for value in op.results if value.producer)
        if info_of(op).category in _ALIGNED and len(op.results) == 1:
            self._join_aligned(op)
        elif op.rule is not None:
            self._join_factors(op)
        if op.kind in (GATHER, SCATTER) and op.operands[1] not in self._generated:
            self._join_row_indices(op)

    def _join_aligned(self, op: Op) -> None:
        (result,) = op.results
        for operand in op.operands:
            if len(operand.shape) == len(result.shape) and operand not in self._generated:
                for position, size in enumerate(operand.shape):
                    # One device's share of a dimension may be 1.
                    if size > 1 or result.shape[position] > 1:
                        self._join(self._nodes(operand)[position], self._nodes(result)[position])

    def _join_factors(self, op: Op) -> None:
        assert op.rule is not None
        sizes = op.rule.factor_sizes
        factors = self._new(len(sizes))
        mappings = (*op.rule.operands, *op.rule.results)
        skipped = self._join_image_rows(op) if op.kind == CONVOLUTION else ()
        for number, value in enumerate((*op.operands, *op.results)):
            # Zeros or a mask may serve tensors that have nothing in common but their shape.
            if number < len(op.operands) and value in self._generated:
                continue
            for position, dimension in enumerate(self._nodes(value)):
                parts = [Part(factors[f], sizes[f]) for f in mappings[number][position]]
                parts = [part for part in parts if part.size > 1]
                if not parts or value.shape[position] == 1 or (number, position) in skipped:
                    continue
                if len(parts) == 1 or op.kind == CONVOLUTION:
                    self._join(dimension, parts[0].dimension)
                else:
                    self._splits.append((dimension, parts))

    def _join_image_rows(self, convolution: Op) -> set[tuple[int, int]]:
        """Joins the input's rows and columns to the result's.

        Shardy's rule would join them to the kernel's too. So this returns the spatial dimensions of
        all three tensors, as (tensor, position), for the caller to skip.
        """
        numbers = convolution_numbers(convolution.node.op)
        image, kernel, result = (*convolution.operands, *convolution.results)
        spatial = (
            numbers.input_spatial_dimensions,
            numbers.kernel_spatial_dimensions,
            numbers.output_spatial_dimensions,
        )
        # If the "kernel" is computed, it is a cotangent, and the result is a kernel's gradient.
        if kernel not in self._computed:
            for before, after in zip(spatial[0], spatial[2], strict=True):
                self._join(self._nodes(image)[before], self._nodes(result)[after])
        return {(tensor, position) for tensor in range(3) for position in spatial[tensor]}

    def _join_row_indices(self, op: Op) -> None:
        """In `logits[arange(n), labels]`, joins the rows of the logits to those of the labels."""
        indices = op.operands[1]
        # A scatter may start from zeros, whose dimensions are joined to nothing.
        table = op.operands[0] if op.kind == GATHER else op.results[0]
        for along in info_of(op).dimensions(op) or ():
            if along.index_column is not None and indices.shape[along.operands[1]] > 1:
                self._join(
                    self._nodes(table)[along.operands[0]], self._nodes(indices)[along.operands[1]]
                )

    def _join_split(self, whole: Dimension, parts: list[Part]) -> None:
        """Joins a dimension to its major part, and its minor parts to those of earlier splits."""
        key = self._unsplit[whole], size_of(parts)
        earlier = self._parts.setdefault(key, parts)
        for old, new in zip(reversed(earlier), reversed(parts), strict=False):
            if old.size != new.size:
                break
            self._join(old.dimension, new.dimension)
        self._join(whole, parts[0].dimension)

    def _nodes(self, value: Value) -> list[Dimension]:
        """Returns the value's nodes in the union-find."""
        if value not in self._of_value:
            self._of_value[value] = self._new(len(value.shape))
        return self._of_value[value]

    def _new(self, count: int) -> list[Dimension]:
        new = list(range(len(self._parents), len(self._parents) + count))
        self._parents += new
        return new

    def _join(self, first: Dimension, second: Dimension) -> None:
        self._parents[self._root(second)] = self._root(first)

    def _root(self, dimension: Dimension) -> Dimension:
        parents = self._parents
        while parents[dimension] != dimension:
            parents[dimension] = parents[parents[dimension]]
            dimension = parents[dimension]
        return dimension


class OperandDimensions(NamedTuple):
    """The positions of an operand's dimensions, by what a matmul or a lookup does with them."""

    free: list[int]
    """The result has them, and the other operand does not."""
    shared: list[int]
    """The result and the other operand have them. `dot_general` calls them batch dimensions."""
    contracted: list[int]
    """The result lacks them."""


def operand_dimensions(op: Op, number: int) -> OperandDimensions:
    """Sorts the dimensions of operand 0 or 1, and leaves out those of size 1."""
    assert op.rule is not None
    in_result = {factor for factors in op.rule.results[0] for factor in factors}
    in_other = {factor for factors in op.rule.operands[1 - number] for factor in factors}
    found = OperandDimensions([], [], [])
    for position, factors in enumerate(op.rule.operands[number]):
        if op.operands[number].shape[position] == 1:
            continue
        if in_result.isdisjoint(factors):
            found.contracted.append(position)
        elif factors[0] in in_other:
            found.shared.append(position)
        else:
            found.free.append(position)
    return found
