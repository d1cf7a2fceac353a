"""Deciding which of a step's top-level statements run before the loop, in it, and after it.

A statement that reads or makes a slice of the batch is in the loop, and so is whatever lies between
two of those. Two more kinds could be on either side, and go in because that takes less memory:

- A linear op on partial results, if it makes nothing larger. The gradients of a tied embedding
  then share one accumulator, and a gradient is resharded before it is accumulated.
- A cast, a view or another elementwise op that only the loop reads. Outside, it would keep a second
  copy of a weight for the whole step, and with FSDP a gathered one.
"""

from typing import NamedTuple

from tenzr_mlir.graph.editing import EditableStep, Statement
from tenzr_mlir.graph.graph import Op, Value
from tenzr_mlir.graph.op_table import Category, has_effect, info_of
from tenzr_mlir.ir.bindings import ir
from tenzr_mlir.ir.op_kinds import ADD, BARRIER, BROADCAST, CONSTANT, CONVERT, DYNAMIC_SLICE, REDUCE
from tenzr_mlir.passes.microbatching.labels import Labeling, Sliced
from tenzr_mlir.passes.microbatching.precision import has_range_of_f32
from tenzr_mlir.support.errors import TenzrError

_RECOMPUTED = (Category.IDENTITY, Category.VIEW, Category.ELEMENTWISE, Category.GENERATOR)


class Placement(NamedTuple):
    """Both lists are in program order. The other statements stay before the loop."""

    loop: list[Statement]
    after: list[Statement]
    end: ir.Operation
    """The op in front of which the loop goes, and then the statements after it."""


def place_statements(step: EditableStep, labeling: Labeling, has_stages: bool) -> Placement:
    """Places the step's statements, and takes the labels off those that are outside the loop.

    With stages, no linear op joins the loop, since its operands may be on different ones.

    Raises:
        TenzrError: The loop would be empty, or would repeat an effect.
    """
    placer = _Placer(step, labeling)
    if not placer.loop:
        raise TenzrError("The step cannot run in microbatches: no op reads the batch.")
    placer.add_dependents(shares_accumulators=not has_stages)
    needed = placer.needed_by_loop()
    placer.add_recomputed(needed)
    for statement in step.statements:
        if statement not in placer.loop:
            labeling.forget(statement)
        elif effect := next(filter(has_effect, statement.ops), None):
            raise labeling.kind.refusals.repeats_effect(effect)
    return Placement(
        loop=[statement for statement in step.statements if statement in placer.loop],
        after=[statement for statement in step.statements if statement not in needed],
        end=step.terminator,
    )


class _Placer:
    def __init__(self, step: EditableStep, labeling: Labeling) -> None:
        self._step, self._labeling = step, labeling
        reading = [use.op for use, label in labeling.wanted.items() if isinstance(label, Sliced)]
        making = [value.producers[0] for value in labeling.labels if labeling.is_sliced(value)]
        self.loop = set(map(step.top_statement, reading + making))

    def needed_by_loop(self) -> set[Statement]:
        """Returns the loop's statements, and those that they depend on."""
        needed = set(self.loop)
        for statement in reversed(self._step.statements):
            if statement in needed:
                needed.update(filter(None, map(self._maker, statement.inputs())))
        return needed

    def add_dependents(self, shares_accumulators: bool) -> None:
        """Adds what lies between two of the loop's statements, or saves an accumulator."""
        needed = self.needed_by_loop()
        for statement in self._step.statements:
            if statement in needed:
                belongs = any(self._maker(value) in self.loop for value in statement.inputs())
            else:
                belongs = shares_accumulators and self._saves_an_accumulator(statement)
            if belongs:
                self.loop.add(statement)

    def add_recomputed(self, needed: set[Statement]) -> None:
        for statement in reversed(self._step.statements):
            op = _plain_op(statement)
            if op and statement in needed and _is_cheap_to_repeat(op):
                users = (user for result in op.results for user, _ in result.uses)
                if all(self._step.top_statement(user) in self.loop for user in users):
                    self.loop.add(statement)

    def _saves_an_accumulator(self, statement: Statement) -> bool:
        """Returns whether the op's result can be accumulated in place of its partial operands."""
        op = _plain_op(statement)
        if op is None or not _keeps_or_shrinks(op) or not self._labeling.is_partial(op.results[0]):
            return False
        operands = op.operands
        if op.kind == REDUCE:  # its initial value must be ready before the loop
            operands, initial = operands[:1], operands[1]
            if any(producer.operands for producer in initial.producers):
                return False
        return all(
            self._labeling.is_partial(operand)
            and self._maker(operand) in self.loop
            and len(operand.uses) == 1
            for operand in operands
        )

    def _maker(self, value: Value) -> Statement | None:
        return self._step.top_statement(value.producers[0]) if value.producers else None


def _plain_op(statement: Statement) -> Op | None:
    """Returns the statement's only op, unless it is control flow or a barrier."""
    is_plain = len(statement.ops) == 1 and statement.node.kind != BARRIER
    return statement.ops[0] if is_plain else None


def _is_cheap_to_repeat(op: Op) -> bool:
    return info_of(op).category in _RECOMPUTED and op.kind not in (CONSTANT, DYNAMIC_SLICE)


def _keeps_or_shrinks(op: Op) -> bool:
    if op.kind == CONVERT:  # the total is what the source rounds, so any other cast waits for it
        return has_range_of_f32(op.operands[0]) and op.results[0].dtype == "f32"
    if info_of(op).category in (Category.IDENTITY, Category.VIEW):
        return op.kind != BROADCAST
    return op.kind in (ADD, "stablehlo.subtract", REDUCE)
