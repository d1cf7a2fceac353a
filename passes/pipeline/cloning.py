"""Backward slices of a step, and copies of them: the ops that it takes to make some values."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from tenzr_mlir.ir.bindings import SsaValue, ir
from tenzr_mlir.ir.ops import nested_ops
from tenzr_mlir.structure.residuals.equivalence import captured_values


class Slice(NamedTuple):
    ops: list[ir.Operation]
    """In the order in which they run."""
    inputs: list[SsaValue]
    """What they read, and do not make."""


class Slicer:
    """Takes slices among some ops, which must not change while it is used.

    An op is known by its results, since the hash of an op depends on its operands.
    """

    def __init__(self, ops: Iterable[ir.Operation]) -> None:
        self.ops = [op for op in ops if len(op.results)]
        self._numbers: dict[SsaValue, int] = {
            value: n for n, op in enumerate(self.ops) for value in op.results
        }
        self._inputs = list(map(inputs_of, self.ops))

    def __contains__(self, value: SsaValue) -> bool:
        return value in self._numbers

    def inputs_of(self, value: SsaValue) -> list[SsaValue]:
        """Returns what the op reads that makes the value."""
        return self._inputs[self._numbers[value]]

    def slice(self, wanted: Iterable[SsaValue], given: Collection[SsaValue] = ()) -> Slice:
        numbers, inputs = self._search(wanted, given)
        return Slice([self.ops[number] for number in numbers], inputs)

    def copy(
        self,
        wanted: Sequence[SsaValue],
        given: Mapping[SsaValue, SsaValue],
        from_outside: Callable[[SsaValue], SsaValue],
    ) -> list[SsaValue]:
        """Inserts a copy of the slice that reads the given values, and returns the wanted ones."""
        numbers, inputs = self._search(wanted, given)
        copies = {value: given.get(value) or from_outside(value) for value in inputs}
        for number in numbers:
            original = self.ops[number]
            copy = original.clone().operation
            for op in nested_ops(copy) if len(copy.regions) else [copy]:
                operands = op.operands
                for position in range(len(operands)):
                    if (operand := copies.get(operands[position])) is not None:
                        operands[position] = operand
            for position in range(len(copy.results)):
                copies.setdefault(original.results[position], copy.results[position])
        return [copies[value] for value in wanted]

    def _search(
        self, wanted: Iterable[SsaValue], given: Collection[SsaValue]
    ) -> tuple[list[int], list[SsaValue]]:
        pending, numbers, inputs = list(wanted)[::-1], set[int](), dict[SsaValue, None]()
        while pending:
            value = pending.pop()
            if value in given or (number := self._numbers.get(value)) is None:
                inputs[value] = None
            elif number not in numbers:
                numbers.add(number)
                pending += self._inputs[number]
        return sorted(numbers), list(inputs)


def inputs_of(op: ir.Operation) -> list[SsaValue]:
    operands = [op.operands[position] for position in range(len(op.operands))]
    return operands + captured_values(op) if len(op.regions) else operands
