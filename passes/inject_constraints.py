"""Inserting `sdy.sharding_constraint` ops."""

from collections.abc import Mapping, Set
from functools import cache
from typing import Any

from tenzr_mlir.ir.bindings import SsaValue, ir
from tenzr_mlir.ir.builders import add_constraint, per_value
from tenzr_mlir.ir.ops import attribute, bypass, remove_attribute
from tenzr_mlir.model.graph import Graph
from tenzr_mlir.model.shardings import RULE_RECORD, SHARDING, unpack
from tenzr_mlir.passes.specialize_calls import CallPath, specialize_calls
from tenzr_mlir.plan.decide import Assignment, Place
from tenzr_mlir.sharding import UNCONSTRAINED, PartitionSpec
from tenzr_mlir.sharding.named import sharding_attribute

_Edit = tuple[Place, Assignment | None]  # None removes the constraint at that place


def inject_constraints(
    graph: Graph, assignments: Mapping[Place, Assignment], overridden: Set[Place], mesh_symbol: str
) -> None:
    """Constrain each place, in place of what is overridden. The graph is stale afterwards."""
    by_path: dict[CallPath, list[_Edit]] = {}
    removals = ((place, None) for place in sorted(overridden))
    for place, assignment in (*removals, *sorted(assignments.items())):
        by_path.setdefault(place.calls, []).append((place._replace(calls=()), assignment))
    injector = _Injector(graph.module.context, mesh_symbol)
    edits = {path: tuple(each) for path, each in by_path.items()}
    for function, own in specialize_calls(graph, edits):
        for place, assignment in own:
            op = function.nodes[place.op].op
            if assignment is None:
                bypass(op)
            elif place.is_operand:
                injector.constrain_operand(op, place.position, assignment)
            else:
                injector.constrain_result(op, place.position, assignment)


class _Injector:
    def __init__(self, context: ir.Context, mesh_symbol: str) -> None:
        self._context = context
        self._sharding = cache(lambda spec: sharding_attribute(spec, mesh_symbol, context))

    def constrain_operand(self, op: ir.Operation, position: int, assignment: Assignment) -> None:
        chain = self._chain(op.operands[position], assignment, ir.InsertionPoint(op))
        op.operands[position] = chain[-1].result

    def constrain_result(self, op: ir.Operation, position: int, assignment: Assignment) -> None:
        self._open_own_sharding(op, position)
        value = op.results[position]
        chain = self._chain(value, assignment, ir.InsertionPoint.after(op))
        value.replace_all_uses_except(chain[-1].result, chain[0])

    def _chain(
        self, value: SsaValue, assignment: Assignment, at: ir.InsertionPoint
    ) -> list[ir.Operation]:
        rule = ir.IntegerAttr.get(ir.IntegerType.get_signless(32, self._context), assignment.rule)
        chain: list[ir.Operation] = []
        for spec in assignment.specs:
            source = chain[-1].result if chain else value
            chain.append(add_constraint(source, self._sharding(spec), value.location, at))
            chain[-1].attributes[RULE_RECORD] = rule
        return chain

    def _open_own_sharding(self, op: ir.Operation, position: int) -> None:
        """An op may carry its results' shardings itself. The rule overrides that one."""
        if (own := attribute(op, SHARDING)) is None:
            return
        shardings: list[Any] = unpack(own)
        if len(shardings) == 1:
            remove_attribute(op, SHARDING)
            return
        rank = len(shardings[position].dimension_shardings)
        shardings[position] = self._sharding(PartitionSpec(*[UNCONSTRAINED] * rank))
        op.attributes[SHARDING] = per_value(shardings, self._context)
