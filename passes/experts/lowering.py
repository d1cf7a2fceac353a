"""Replacing the expert dots by manual computations, in which each device groups its own rows.

    h = expert_dot(x, up, experts)                routing = route(experts)
    y = expert_dot(tanh(h), down, experts)   ->   h = multiply(dispatch(x, routing), up)
                                                  y = combine(multiply(tanh(h), down), routing)

Grouped rows are ordinary tensors whose first dimension lists each device's in turn. So an op
between two dots is only copied with more rows, and no region has to be found around the dots. Each
dot's result is also combined, for any other op that reads it. What nothing reads is then erased.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tenzr_mlir.cost.expert_blocks import Blocks, blocks_for
from tenzr_mlir.factors.axes import Axes, Sharding, num_shards
from tenzr_mlir.graph.editing import EditableStep
from tenzr_mlir.graph.graph import Op, Value
from tenzr_mlir.graph.ops.grouped_dots import DotForm
from tenzr_mlir.ir import op_kinds as kinds
from tenzr_mlir.ir.bindings import SsaValue, ir
from tenzr_mlir.ir.values import shape_of
from tenzr_mlir.model.expert_records import EXPERT_SHARDS
from tenzr_mlir.passes.experts import blocks, exchange
from tenzr_mlir.passes.experts import tensors as t
from tenzr_mlir.passes.experts.devices import Devices, Input
from tenzr_mlir.passes.experts.layout import DotLayout
from tenzr_mlir.passes.experts.ragged_dots import native_ragged_dot
from tenzr_mlir.passes.experts.rowwise import Rowwise, before_constraints, read_rowwise, repeated
from tenzr_mlir.structure.experts import elements


class _Product(NamedTuple):
    """A dot's result in tiers. If axes split its inputs, each has a first dimension of pieces."""

    tiers: list[SsaValue]
    layout: DotLayout


class GroupedRows:
    """Lowers the dots of one block that share their routing, in their order.

    Attributes:
        replacements: The old result of each dot, and its new one. The caller replaces the uses.
        partial: The results that are sums of pieces.
    """

    def __init__(
        self,
        step: EditableStep,
        dots: Sequence[Op],
        layouts: Sequence[DotLayout],
        devices: Devices,
        is_native: bool,
    ) -> None:
        self.replacements: list[tuple[SsaValue, SsaValue]] = []
        self.partial: dict[Value, exchange.Pieces] = {}
        self._step, self._devices, self._region = step, devices, dots[0].region
        self._rows, self._experts = layouts[0].rows, layouts[0].experts
        self._owners = self._rows + self._experts  # the devices that have different grouped rows
        working = (a for layout in layouts for a in layout.experts + layout.inputs + layout.outputs)
        self._sharing = exchange.along(devices, tuple(dict.fromkeys(working)))
        self._products: dict[Value, _Product] = {}
        self._derived: set[Value] = set()  # from products, row by row
        self._grouped: dict[tuple[Value, Axes], list[SsaValue]] = {}
        self._masked: dict[tuple[Value, Axes], list[SsaValue]] = {}
        self._weights: dict[tuple[Value, int, Sharding], list[Input]] = {}
        self._blocks = None if is_native else _blocks_of(dots[0], layouts[0])
        for dot, layout in zip(dots, layouts, strict=True):
            with dot.node.op.location, ir.InsertionPoint(dot.node.op):
                if dot is dots[0]:
                    self._places, self._groups, *self._sources = self._route(dot)
                form = DotForm.of(dot.node.op)
                lower = self._lower_gradient if form.is_gradient else self._lower_product
                self.replacements.append((dot.node.op.result, lower(dot, form, layout)))

    def _route(self, dot: Op) -> list[Input]:
        assert dot.rule is not None
        experts = self._devices.constrained(dot.node.op.operands[2], None)
        inputs = [
            (experts, (self._rows,)),
            (t.arange(dot.rule.factor_sizes[-1:]), (self._experts,)),
        ]
        count = 4 if self._blocks and self._blocks.further else 3
        tables = self._devices.run(
            lambda chosen, mine: blocks.route(chosen, mine, self._blocks),
            inputs,
            [(self._owners,)] * count,
        )
        return [(table, (self._owners,)) for table in tables]

    def _lower_product(self, dot: Op, form: DotForm, layout: DotLayout) -> SsaValue:
        (result,), rows = dot.results, self._operand(dot.operands[0], layout.inputs)
        count, pieces = len(rows), (layout.inputs,) if layout.inputs else ()

        def multiply(groups: SsaValue, *operands: SsaValue) -> list[SsaValue]:
            tiers, weights = operands[:count], operands[count:]
            if self._blocks:
                made = blocks.multiply(tiers, weights, form, result.element_type)
            else:
                shape = shape_of(tiers[0])[0], shape_of(weights[0])[form.kept]
                made = [self._ragged_dot(dot, shape, [*operands, groups])]
            return [_as_piece(tier) if pieces else tier for tier in made]

        made_as = (*pieces, self._owners, layout.outputs)
        inputs = [self._groups, *rows, *self._weights_of(dot, form, layout)]
        tiers = self._devices.run(multiply, inputs, [made_as] * count)
        self._products[result] = _Product(tiers, layout)
        self._add_derived(result)
        summed = layout.inputs + self._experts

        def combine(places: SsaValue, *local: SsaValue) -> list[SsaValue]:
            combined = blocks.combine(
                [t.view(tier, *shape_of(tier)[-2:]) for tier in local], places
            )
            return [_as_piece(combined) if summed else combined]

        inputs = [self._places, *((tier, made_as) for tier in tiers)]
        sharding = (*[summed] * bool(summed), self._rows, layout.outputs)
        (combined,) = self._devices.run(combine, inputs, [sharding])
        if not summed:
            return combined
        self.partial[result] = exchange.Pieces(combined, summed, self._devices)
        return t.total(combined, 0)

    def _lower_gradient(self, dot: Op, form: DotForm, layout: DotLayout) -> SsaValue:
        lhs = self._operand(dot.operands[0], layout.inputs)
        rhs = self._operand(dot.operands[1], layout.outputs)
        count, element = len(lhs), dot.results[0].element_type

        def multiply(groups: SsaValue, *tiers: SsaValue) -> list[SsaValue]:
            if self._blocks:
                sides = tiers[:count], tiers[count:]
                made = blocks.weight_gradient(*sides, groups, self._blocks, form, element)
            else:
                shape = (*shape_of(groups), *(shape_of(tier)[1] for tier in tiers))
                made = self._ragged_dot(dot, shape, [*tiers, groups])
            return [_as_piece(made) if self._rows else made]

        sharding = (*[self._rows] * bool(self._rows), *layout.of_weights(form))
        (gradient,) = self._devices.run(multiply, [self._groups, *lhs, *rhs], [sharding])
        gradient = t.total(gradient, 0) if self._rows else gradient
        return self._devices.constrained(gradient, layout.traded) if layout.traded else gradient

    def _ragged_dot(self, dot: Op, shape: Sequence[int], operands: list[SsaValue]) -> SsaValue:
        if self._experts:
            wrapper = ir.InsertionPoint.current.block.owner
            wrapper.attributes[EXPERT_SHARDS] = ir.IntegerAttr.get(
                t.i32(), num_shards(self._experts)
            )
        type = t.tensor_type(shape, dot.results[0].element_type)
        return native_ragged_dot(type, DotForm.of(dot.node.op), operands, dot.node.op)

    def _weights_of(self, dot: Op, form: DotForm, layout: DotLayout) -> list[Input]:
        """Returns the matrices of each tier. The dots of both passes share them, as in XLA."""
        devices, sharding = self._devices, layout.of_weights(form)
        key = before_constraints(dot.operands[1]), form.group, sharding
        if key not in self._weights:
            weights = devices.constrained(dot.node.op.operands[1], None)
            if layout.traded:
                weights = devices.constrained(weights, layout.traded)
            self._weights[key] = inputs = [(devices.constrained(weights, sharding), sharding)]
            if len(self._sources) > 1:
                of_copies = (self._owners, *sharding[: form.group], *sharding[form.group + 1 :])
                (copies,) = devices.run(
                    lambda matrices, owners: [t.take(matrices, owners, form.group)],
                    [inputs[0], self._groups],
                    [of_copies],
                )
                inputs.append((copies, of_copies))
        return self._weights[key]

    def _operand(self, rows: Value, features: Axes) -> list[Input]:
        """Returns a dot's operand in tiers, with zeros for padding, which a gradient sums over."""
        rows = before_constraints(rows)
        if (rows, features) not in self._masked:
            tiers = self._in_tiers(rows, features)
            if rows in self._products or self._recipe(rows):
                tiers = list(map(blocks.masked, tiers, (source for source, _ in self._sources)))
            self._masked[rows, features] = tiers
        return [(tier, (self._owners, features)) for tier in self._masked[rows, features]]

    def _in_tiers(self, rows: Value, features: Axes) -> list[SsaValue]:
        key = before_constraints(rows), features
        if key not in self._grouped:
            self._grouped[key] = self._group(*key)
        return self._grouped[key]

    def _group(self, rows: Value, features: Axes) -> list[SsaValue]:
        if product := self._products.get(rows):
            return [t.total(tier, 0) if product.layout.inputs else tier for tier in product.tiers]
        if recipe := self._recipe(rows):
            operands = [
                self._in_tiers(v, features if v.shape == rows.shape else ()) for v in recipe.rows
            ]
            return [
                recipe.copy([tiers[n] for tiers in operands], shape_of(source)[0])
                for n, (source, _) in enumerate(self._sources)
            ]
        tokens, times = repeated(rows, self._region, num_shards(self._rows))
        if self._sharing and not features:
            value = exchange.gathered(self._step, tokens, self._sharing, self._region)
        else:
            value = self._devices.constrained(self._step.ssa_of(tokens, self._region), None)
        value = t.view(value, rows.shape[0] // times, *rows.shape[1:])
        split = (features,) if features else ()
        return self._devices.run(
            lambda local, *sources: blocks.dispatch(local, sources, times),
            [(value, (self._rows, *split)), *self._sources],
            [(self._owners, *split)] * len(self._sources),
        )

    def _recipe(self, rows: Value) -> Rowwise | None:
        """Returns the op that makes the rows, if it had better run on grouped ones.

        That is so between two dots, and for an op that widens its rows, as a bias's lookup does.
        """
        recipe = read_rowwise(self._step, rows, self._region)
        widens = recipe and all(elements(value) < elements(rows) for value in recipe.rows)
        return recipe if widens or rows in self._derived else None

    def _add_derived(self, product: Value) -> None:
        pending = [product]
        while pending:
            for value in _made_from(self._step, pending.pop()):
                if value not in self._derived and read_rowwise(self._step, value, self._region):
                    self._derived.add(value)
                    pending.append(value)


def _made_from(step: EditableStep, value: Value) -> Iterator[Value]:
    """Yields the results of the value's users, and a composite's in place of its arguments."""
    for op, _ in value.uses:
        is_composite = op.node.kind == kinds.COMPOSITE
        yield from step.results_of(step.statement_of(op.node)) if is_composite else op.results


def _blocks_of(dot: Op, layout: DotLayout) -> Blocks:
    assert dot.rule is not None
    rows, inputs, outputs, experts = dot.rule.factor_sizes
    matrix = inputs * outputs // num_shards(layout.inputs + layout.outputs)
    return blocks_for(
        rows // num_shards(layout.rows), experts // num_shards(layout.experts), matrix
    )


def _as_piece(value: SsaValue) -> SsaValue:
    return t.view(value, 1, *shape_of(value))
