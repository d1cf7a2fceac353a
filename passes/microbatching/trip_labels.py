"""What a value holds on one trip of the loop. A value with no label is the same on every trip."""

import math
from dataclasses import dataclass, field

from tenzr_mlir.factors.axes import Shape
from tenzr_mlir.passes.microbatching.op_tree import Node, Use, Value


@dataclass(frozen=True)
class Rows:
    """The microbatch's part of one dimension: each index i with `i // run % count == trip`.

    An argument has runs of 1, so trip 1 of 4 holds rows 1, 5, 9 and so on. Each device's block of
    the batch then gives rows to every trip, whatever the mesh. Flattening batch x tokens makes runs
    as long as a sequence.
    """

    dim: int
    run: int = 1

    def fits(self, shape: Shape, count: int) -> bool:
        return shape[self.dim] % (self.run * count) == 0

    def reshaped(self, shape: Shape, target: Shape, count: int) -> "Rows | None":
        """Returns the same elements after a reshape, or None if no one dimension has them."""
        if 0 in shape:  # there are no elements to follow, so any dimension of that size will do
            same = (dim for dim, size in enumerate(target) if size == shape[self.dim])
            return next((Rows(dim, self.run) for dim in same), None)
        elements = self.run * math.prod(shape[self.dim + 1 :])
        for dim in range(len(target)):
            row = math.prod(target[dim + 1 :])
            if elements % row == 0 and (rows := Rows(dim, elements // row)).fits(target, count):
                return rows
        return None


@dataclass(frozen=True)
class Partial:
    """One trip's contribution to a reduction over the batch. It has the shape of the total."""

    combiner: str
    """The op that combines the contributions, such as "stablehlo.add"."""
    reduction: Node = field(compare=False)
    """The op that reduced over the batch, for messages."""


@dataclass(frozen=True)
class Total:
    """A value that needs a finished reduction, and so exists only after the loop."""

    reduction: Node


Label = Rows | Partial | Total


@dataclass
class Labeling:
    """The result of the analyses."""

    count: int
    labels: dict[Value, Label] = field(default_factory=dict)
    wanted: dict[Use, Rows | Partial] = field(default_factory=dict)
    """The form in which a use reads its value. If that has no label, the loop converts it."""
    row_columns: dict[Node, int] = field(default_factory=dict)
    """For a gather or scatter that indexes the batch, the column of its indices that does so."""

    def forget(self, top: Node) -> None:
        """Leaves the op, and those inside it, to run on whole values."""
        for node in top.walk():
            self.row_columns.pop(node, None)
            for value in node.defined:
                self.labels.pop(value, None)
            for use in node.uses:
                self.wanted.pop(use, None)
