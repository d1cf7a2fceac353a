"""Deciding which axes split each expert dot, from the shardings that Shardy gives its tensors.

The dots that share their routing get the same axes for their rows and their experts:

| An axis that splits | Does this |
|---|---|
| the rows | Each device routes its own rows. If it also splits the weights, those are gathered. |
| only the weights' features | Each device has a slice of every expert, as in tensor parallelism. |
| only the experts, or is `experts` in [activations] | Expert parallelism: devices share rows. |
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tenzr_mlir.cost.expert_blocks import trades_experts_for_slices
from tenzr_mlir.factors.axes import Axes, Sharding, all_axes, num_shards, prime_axes, without
from tenzr_mlir.graph.graph import Op
from tenzr_mlir.graph.importer import import_graph
from tenzr_mlir.graph.ops.grouped_dots import DotForm, sides_of
from tenzr_mlir.graph.prepare import inline_module, propagate
from tenzr_mlir.graph.specialize import Specialization
from tenzr_mlir.ir.bindings import ir
from tenzr_mlir.ir.op_kinds import EXPERT_DOT, REDUCE, TOP_K
from tenzr_mlir.ir.ops import attribute_value, remove_attribute
from tenzr_mlir.ir.serialization import clone_module
from tenzr_mlir.kernels.lookup import attach_rules
from tenzr_mlir.passes.prepare import prepare_module
from tenzr_mlir.plan.activations import Activations
from tenzr_mlir.sharding import Mesh
from tenzr_mlir.structure.dataflow import ancestors, is_index
from tenzr_mlir.structure.dimensions import Dimensions

_NUMBER = "tenzr.probe"


class Propagated(NamedTuple):
    """The shardings of an op's operands and then of its results."""

    shardings: tuple[Sharding, ...]
    hidden: int | None = None
    """Whether an expert dot's inputs (0) or its outputs (1) are the experts' hidden units."""
    tokens: Axes = ()
    """The axes that split the router's choices, which flattening those to rows may have lost."""


class DotLayout(NamedTuple):
    rows: Axes = ()
    experts: Axes = ()
    inputs: Axes = ()
    outputs: Axes = ()
    traded: Sharding | None = None
    """Where experts are traded for slices, the weights' sharding on the far side of that."""

    def of_weights(self, form: DotForm) -> Sharding:
        axes = dict(zip(weight_dims(form), (self.experts, self.inputs, self.outputs), strict=True))
        return axes[0], axes[1], axes[2]


def weight_dims(form: DotForm) -> tuple[int, int, int]:
    """Returns where the weights or their gradient have the experts, inputs and outputs."""
    return (0, 1, 2) if form.is_gradient else (form.group, form.contracted, form.kept)


def propagated_shardings(
    module: ir.Operation, ops: Sequence[ir.Operation], platforms: int
) -> dict[int, Propagated]:
    """Asks Shardy about expert dots and top-ks, by their index. Dead code gets no answer."""
    i32 = ir.IntegerType.get_signless(32, module.context)
    for number, op in enumerate(ops):
        op.attributes[_NUMBER] = ir.IntegerAttr.get(i32, number)
    copies = [clone_module(module) for _ in range(platforms)]
    for op in ops:
        remove_attribute(op, _NUMBER)
    found: dict[int, Propagated] = {}
    for platform, copy in enumerate(copies):
        prepared = prepare_module(copy, Specialization(platform_index=platform))
        inlined = inline_module(prepared)
        attach_rules(inlined.operation)
        propagate(inlined)
        found |= dict(_answers(import_graph(inlined.operation, prepared.mesh, prepared.sites).ops))
    return found


def _answers(ops: Sequence[Op]) -> Iterator[tuple[int, Propagated]]:
    dimensions = Dimensions(ops)
    matmuls = (op for op in ops if op.flops and op.target != EXPERT_DOT)
    shared = dimensions.all_in(*(value for op in matmuls for value in op.operands))
    for op in ops:
        number = attribute_value(op.site.node.op, _NUMBER) if op.site else None
        if number is None or op.target not in (EXPERT_DOT, TOP_K):
            continue
        answer = Propagated(tuple(value.sharding for value in (*op.operands, *op.results)))
        if op.target == EXPERT_DOT:
            features = (dimensions.of(side)[1] for side in sides_of(op))
            hidden = next((n for n, found in enumerate(features) if found not in shared), None)
            choices = ancestors([op.operands[2]], _passes_choices_on)
            split = sorted({all_axes(value.sharding) for value in choices if is_index(value)})
            answer = answer._replace(hidden=hidden, tokens=max(split, key=num_shards))
        yield number, answer


def _passes_choices_on(op: Op) -> bool:
    return is_index(op.results[0]) and op.kind != REDUCE and op.target != TOP_K


class _Dot(NamedTuple):
    """An expert dot's sizes and shardings, each for its rows, experts, inputs and outputs."""

    form: DotForm
    sizes: tuple[int, int, int, int]
    rows: list[Axes]
    weights: Sharding
    features: tuple[Axes, Axes]
    """Those of the activations, for the inputs and the outputs."""
    hidden: int | None

    @classmethod
    def of(cls, op: Op, propagated: Propagated) -> "_Dot":
        assert op.rule is not None
        form, (rows, inputs, outputs, experts) = DotForm.of(op.node.op), op.rule.factor_sizes
        lhs, other, (of_experts,), weights = propagated.shardings
        if not form.is_gradient:
            other, weights = weights, other
        sizes, of_rows = (rows, experts, inputs, outputs), [other[0], lhs[0], of_experts]
        of_rows.append(propagated.tokens)
        return cls(form, sizes, of_rows, weights, (lhs[1], other[1]), propagated.hidden)


def lay_out(
    ops: Sequence[Op],
    answers: Sequence[Propagated],
    mesh: Mesh,
    free: Axes,
    table: Activations | None,
    is_static: bool,
) -> list[DotLayout]:
    """Returns the layouts of dots that share their routing.

    Args:
        free: The axes that are not manual around them.
        table: The plan's, with no logical axes.
        is_static: Whether they become grouped matmuls, which work on all the rows that may come.
    """
    dots = list(map(_Dot.of, ops, answers))
    (count, experts, _, _), given = dots[0].sizes, table.axes if table else {}
    sequence, features, named = (
        tuple(filter(free.__contains__, prime_axes(mesh, given.get(name, ()))))
        for name in ("sequence", "features", "experts")
    )
    named = _dividing(named, experts)
    rows = max((without(axes, features) for dot in dots for axes in dot.rows), key=num_shards)
    # A reshape of [batch, sequence] to rows loses the sequence's axes.
    rows = _dividing(without(rows + without(sequence, rows + features), named), count)
    stored = dots[0].weights[weight_dims(dots[0].form)[0]]
    parallel = named if table else _dividing(without(stored, rows), experts)

    def split_features(dot: _Dot) -> list[Axes]:
        taken, split = rows + parallel, []
        for side, dim in enumerate(weight_dims(dot.form)[1:]):
            wanted = without(tuple(dict.fromkeys(dot.features[side] + dot.weights[dim])), taken)
            wanted = tuple(axis for axis in wanted if not table or axis in features)
            split.append(_dividing(wanted, dot.sizes[2 + side]))
            taken += split[-1]
        return split

    splits, devices = list(map(split_features, dots)), num_shards(parallel)
    can_trade = all(
        dot.hidden is not None
        and dot.sizes[2 + dot.hidden] % (devices * num_shards(split[dot.hidden])) == 0
        for dot, split in zip(dots, splits, strict=True)
    )
    shared_rows = count // num_shards(rows)
    if not (is_static and can_trade and trades_experts_for_slices(shared_rows, experts, devices)):
        return [DotLayout(rows, parallel, inputs, outputs) for inputs, outputs in splits]
    layouts = []
    for dot, split in zip(dots, splits, strict=True):
        assert dot.hidden is not None
        split[dot.hidden] += parallel
        traded = [without(axes, parallel) for axes in dot.weights]
        traded[weight_dims(dot.form)[1 + dot.hidden]] += parallel
        layouts.append(DotLayout(rows, (), split[0], split[1], tuple(traded)))
    return layouts


def leading_axes(shape: Sequence[int], sharding: Sharding) -> Sharding:
    """Returns the axes that split all but the last dimension evenly."""
    return tuple(map(_dividing, sharding[:-1], shape))


def _dividing(axes: Axes, size: int) -> Axes:
    """Returns the longest prefix that divides the size."""
    while size % num_shards(axes):
        axes = axes[:-1]
    return axes
