"""Copying an op that works on each row of its tensors, for another number of rows."""

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from tenzr_mlir.graph.editing import EditableStep
from tenzr_mlir.graph.graph import Op, Region, Value
from tenzr_mlir.graph.op_table import Category, info_of
from tenzr_mlir.graph.ops.attributes import integers, stated_attributes
from tenzr_mlir.ir import op_kinds as kinds
from tenzr_mlir.ir.bindings import SsaValue, ir
from tenzr_mlir.ir.ops import attribute_value
from tenzr_mlir.passes.experts.exchange import copy_of
from tenzr_mlir.passes.experts.lookups import rowwise_dimension
from tenzr_mlir.passes.experts.tensors import tensor_type
from tenzr_mlir.structure.experts import is_plain


class Rowwise(NamedTuple):
    op: Op
    """The op that makes the value. For a composite, it is the edge that leaves it."""
    operands: dict[int, Value]
    """Those that have the rows, by their position."""

    @property
    def rows(self) -> list[Value]:
        return list(self.operands.values())

    def copy(self, rows: Sequence[SsaValue], count: int) -> SsaValue:
        """Inserts the op with these operands, which have so many rows."""
        op, (old, *rest) = self.op, self.op.results[0].shape
        type = tensor_type((count, *rest), op.results[0].element_type)
        if op.kind == kinds.DATA_FLOW_EDGE and op.region:
            name = attribute_value(op.region.owner.op, "name")
            return ir.Operation.create(name, [type], rows).result
        given = dict(zip(self.operands, rows, strict=True))
        copy = copy_of(op, [given.get(n, value) for n, value in enumerate(op.node.op.operands)])
        copy.result.set_type(type)
        if resize := info_of(op).resize:
            resize(copy, 0, Fraction(count, old))
        return copy.result


def read_rowwise(step: EditableStep, value: Value, region: Region | None) -> Rowwise | None:
    """Returns how an op in the region makes each row of the value from the same row of others."""
    op = value.producer
    if op is None or not value.shape:
        return None
    if op.node.kind == "func.return" and op.region and op.region.outer is region:
        return _read_composite(step, op)
    if op.region is not region or not is_plain(op) or op.flops or op.kernel:
        return None
    if op.kind == kinds.RESHAPE:
        is_same = op.operands[0].shape[:1] == value.shape[:1]
        return Rowwise(op, {0: op.operands[0]}) if is_same else None
    along = next((d for d in info_of(op).dimensions(op) or () if d.results == {0: 0}), None)
    if along is None or any(along.operands.values()) or info_of(op).category is Category.GENERATOR:
        return None
    if not all(rowwise_dimension(op, position, 0) == along for position in along.operands):
        return None
    return Rowwise(op, {position: op.operands[position] for position in along.operands})


def _read_composite(step: EditableStep, edge: Op) -> Rowwise | None:
    """CHLO's ops without attributes, such as the erf of an exact GELU, are elementwise."""
    assert edge.region is not None
    composite = edge.region.owner.op
    if composite.name != kinds.COMPOSITE or stated_attributes(composite):
        return None
    operands = list(filter(None, map(step.value_of, composite.operands)))
    is_aligned = all(operand.shape == edge.results[0].shape for operand in operands)
    is_chlo = attribute_value(composite, "name").startswith("chlo.")
    return Rowwise(edge, dict(enumerate(operands))) if is_aligned and is_chlo else None


def before_constraints(value: Value) -> Value:
    while value.producer and value.producer.kind in kinds.CONSTRAINTS:
        value = value.producer.operands[0]
    return value


def repeated(rows: Value, region: Region | None, shards: int) -> tuple[Value, int]:
    """Returns the tokens that the rows repeat, and how often. Each shard must have whole ones."""
    merge = rows.producer
    if merge and merge.kind == kinds.RESHAPE and merge.region is region:
        copies = before_constraints(merge.operands[0])
        spread = copies.producer
        if spread and spread.kind == kinds.BROADCAST and copies.shape[2:] == rows.shape[1:]:
            dims, tokens = integers(spread.node.op, "broadcast_dimensions"), spread.operands[0]
            is_repeat = dims == [0, *range(2, len(copies.shape))] and len(copies.shape) > 1
            if is_repeat and tokens.shape == (copies.shape[0], *rows.shape[1:]):
                return (tokens, copies.shape[1]) if tokens.shape[0] % shards == 0 else (rows, 1)
    return rows, 1
