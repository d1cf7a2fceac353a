"""Passing the number of the trip into a manual computation, which reads nothing from outside."""

from __future__ import annotations

from typing import Any

from tenzr_mlir.ir.bindings import SsaValue, ir, sdy
from tenzr_mlir.ir.builders import per_value
from tenzr_mlir.ir.ops import attribute, blocks
from tenzr_mlir.model.call_graph import MANUAL
from tenzr_mlir.model.microbatch_records import TAKES_TRIP
from tenzr_mlir.model.shardings import shardings_of, unpack
from tenzr_mlir.passes.microbatching.op_tree import ISOLATED, Node
from tenzr_mlir.passes.microbatching.refusals import refusal


class TripIndex:
    """The loop's counter, as one block sees it. It becomes an argument only if it is asked for."""

    def __init__(self, source: SsaValue | tuple[TripIndex, Node]) -> None:
        self._source = source

    def inside(self, node: Node) -> TripIndex:
        return TripIndex((self, node)) if node.kind in ISOLATED else self

    def value(self) -> SsaValue:
        if isinstance(self._source, tuple):
            outer, node = self._source
            if node.kind != MANUAL:
                raise refusal(node, "depends on each example's position in the batch.")
            self._source = _add_argument(node, outer.value())
        return self._source


def remove_trip_argument(manual: ir.Operation) -> None:
    """Undoes `TripIndex.value` for a manual computation in which the argument has no uses left."""
    body = next(blocks(manual))
    body.erase_argument(len(body.arguments) - 1)
    del manual.attributes[TAKES_TRIP]
    _rebuilt(manual, list(manual.operands)[:-1], unpack(attribute(manual, "in_shardings"))[:-1])


def _add_argument(node: Node, trip: SsaValue) -> SsaValue:
    old = node.op
    scalar = sdy.TensorShardingAttr.get(
        mesh_or_ref=shardings_of(old)[0].mesh_or_ref, dimension_shardings=[], context=old.context
    )
    shardings = [*unpack(attribute(old, "in_shardings")), scalar]
    node.op = _rebuilt(old, [*old.operands, trip], shardings)
    node.op.attributes[TAKES_TRIP] = ir.UnitAttr.get()
    for value, result in zip(node.results, node.op.results, strict=True):
        value.ssa = result
    return next(blocks(node.op)).add_argument(trip.type, ir.Location.unknown())


def _rebuilt(old: ir.Operation, operands: list[SsaValue], shardings: list[Any]) -> ir.Operation:
    """Replaces the op with one that has these operands, since the bindings cannot add any."""
    attributes = {name: old.attributes[name] for name in old.attributes}
    attributes["in_shardings"] = per_value(shardings, old.context)
    types, at = [each.type for each in old.results], ir.InsertionPoint(old)
    new = ir.Operation.create(MANUAL, types, operands, attributes, None, 1, old.location, at)
    next(blocks(old)).append_to(new.regions[0])
    for before, after in zip(old.results, new.results, strict=True):
        before.replace_all_uses_with(after)
    old.erase()
    return new
