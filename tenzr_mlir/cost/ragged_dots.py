"""What a ragged dot costs, which its shapes alone do not say.

On a GPU, XLA's `RaggedDotRewriter` gives each group a masked copy of all the rows, and multiplies
those densely. A compiler with a kernel for the op instead skips the rows that no group has. Under
expert parallelism those are most, since a device has room for the rows of all the others.
"""

from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction

from tenzr_mlir.factors.sharding_rule import identity_rule
from tenzr_mlir.graph.graph import Op, OpGraph, Use, Value
from tenzr_mlir.ir.bindings import ir
from tenzr_mlir.ir.op_kinds import RAGGED_DOT
from tenzr_mlir.ir.ops import attribute_value
from tenzr_mlir.model.collectives import RAGGED_ALL_TO_ALL
from tenzr_mlir.model.expert_records import EXPERT_SHARDS, EXPERTS

MASK = "stablehlo.mask_groups"
"""The kind of the op that stands for the fusion which makes the masked copies."""


def model_ragged_dots(graph: OpGraph, is_expanded: bool) -> None:
    """Changes a propagated graph in place, to the work that its ragged dots will be."""
    if not is_expanded:
        for op, share in _filled_shares(graph).items():
            assert op.rule is not None
            op.rule = op.rule.updated(flops=round(op.rule.flops * share))
    elif any(op.kind == RAGGED_DOT for op in graph.ops):
        graph.ops[:] = [new for op in graph.ops for new in (*_masks_for(op), op)]


def routes_tokens(graph: OpGraph, module: ir.Operation) -> bool:
    """Returns whether the module has a dropless mixture, as it was written or as rewritten."""
    is_ragged = any(op.target in (RAGGED_DOT, RAGGED_ALL_TO_ALL) for op in graph.ops)
    return is_ragged or EXPERTS in module.attributes


def _filled_shares(graph: OpGraph) -> dict[Op, Fraction]:
    """Returns the share of its rows that balanced routing fills, for each dot with spare ones.

    In the source's own shard_map, those are the dots with as many rows as a ragged all-to-all has
    on its larger side.
    """
    exchanges = (op for op in graph.ops if op.target == RAGGED_ALL_TO_ALL)
    sides = (sorted(value.shape[0] for value in op.operands[:2]) for op in exchanges)
    by_rows = {room: Fraction(filled, room) for filled, room in sides if filled < room}
    shares = {}
    for op in graph.ops:
        if op.kind == RAGGED_DOT and (manual := op.node.manual):
            if shards := attribute_value(manual.op, EXPERT_SHARDS):
                shares[op] = Fraction(1, shards)
            elif op.operands[0].shape[0] in by_rows:
                shares[op] = by_rows[op.operands[0].shape[0]]
    return shares


def _masks_for(dot: Op) -> Iterator[Op]:
    """Gives each operand that has the ragged dimension a new first one, for the groups."""
    if dot.kind != RAGGED_DOT or (rule := dot.rule) is None:
        return
    groups = len(rule.factor_sizes) - 1
    ragged = rule.need_replication - {groups}
    operands, mappings = list(dot.operands), list(rule.operands)
    for position, rows in enumerate(dot.operands[:2]):
        dims = [
            dim for dim, factors in enumerate(mappings[position]) if ragged.intersection(factors)
        ]
        if not dims:
            continue
        sharding = ((), *(() if dim in dims else axes for dim, axes in enumerate(rows.sharding)))
        shape = (rule.factor_sizes[groups], *rows.shape)
        dense = Value(shape, rows.dtype, rows.element_bytes, rows.element_type, None, sharding)
        spread = identity_rule(shape)
        spread = spread.updated(operands=(spread.operands[0][1:],))
        mask = replace(dot, kind=MASK, target="", rule=spread, operands=(rows,), results=(dense,))
        rows.uses[rows.uses.index(Use(dot, position))] = Use(mask, 0)
        dense.producers.append(mask)
        dense.uses.append(Use(dot, position))
        operands[position], mappings[position] = dense, ((groups,), *mappings[position])
        yield mask
    if ragged:  # with a ragged batch dimension, it is a plain dot
        dot.operands, flops = tuple(operands), rule.flops * rule.factor_sizes[groups]
        dot.rule = rule.updated(operands=tuple(mappings), flops=flops)
