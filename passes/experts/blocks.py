"""What one device does: grouping its rows by expert, multiplying them, and putting them back.

Grouped rows are in *tiers*, each a matrix of rows. For a grouped matmul those are the first and
the further blocks of `cost/expert_blocks.py`. For a ragged dot there is one, of the sorted rows.
"""

from collections.abc import Sequence

from tenzr_mlir.cost.expert_blocks import Blocks
from tenzr_mlir.graph.ops.grouped_dots import DotForm
from tenzr_mlir.ir.bindings import SsaValue, ir
from tenzr_mlir.ir.values import shape_of
from tenzr_mlir.passes.experts import tensors as t

_NONE = -1  # for a row that has no place, and a place that has no row


def route(experts: SsaValue, mine: SsaValue, blocks: Blocks | None) -> list[SsaValue]:
    """Returns each row's place, the groups, and for each tier the row in each of its places.

    `mine` has the consecutive numbers of this device's experts. The groups are the expert of each
    further block or, with no `blocks`, the group sizes.
    """
    (rows,), (count,) = shape_of(experts), shape_of(mine)
    first = t.spread(t.view(t.take(mine, t.full((1,), t.i32()))), (rows,))
    experts = t.apply("subtract", experts, first)
    is_mine = t.apply("and", t.holds(experts, "GE", 0), t.holds(experts, "LT", count))
    experts = t.where(is_mine, experts, count)
    order = t.argsort(experts)
    is_chosen = t.holds(t.spread(experts, (rows, count), 0), "EQ", t.arange((rows, count), 1))
    sizes = t.total(t.cast(is_chosen, t.i32()), 0)
    position = t.argsort(order)
    if blocks is None:
        return [
            t.where(is_mine, position, _NONE),
            sizes,
            t.where(t.take(is_mine, order), order, _NONE),
        ]

    size, starts = blocks.size, t.apply("subtract", t.running_total(sizes), sizes)

    def rows_in(owners: SsaValue, numbers: SsaValue) -> SsaValue:
        """Each block is the one of that number among its expert's."""
        shape = (*shape_of(owners), size)
        rank = t.apply(
            "add", t.spread(t.apply("multiply", numbers, size), shape, 0), t.arange(shape, 1)
        )
        is_filled = t.holds(rank, "LT", t.spread(t.take(sizes, owners), shape, 0))
        sorted_at = t.apply("add", rank, t.spread(t.take(starts, owners), shape, 0))
        flat = shape[0] * size
        return t.where(t.view(is_filled, flat), t.take(order, t.view(sorted_at, flat)), _NONE)

    rank = t.apply("subtract", position, t.take(starts, experts))
    place = t.apply("add", t.apply("multiply", experts, size), rank)
    tiers = [rows_in(t.arange((count,)), t.full((count,), t.i32()))]
    if not blocks.further:
        return [t.where(is_mine, place, _NONE), sizes, *tiers]
    further = t.apply("divide", t.apply("maximum", t.apply("subtract", sizes, 1), 0), size)
    ends = t.running_total(further)
    before = t.apply("subtract", t.apply("subtract", ends, further), 1)
    # The blocks that no expert needs go to the last, past the end of its rows.
    owners = t.apply("minimum", t.groups_at(ends, blocks.further), count - 1)
    tiers.append(
        rows_in(owners, t.apply("subtract", t.arange(shape_of(owners)), t.take(before, owners)))
    )
    offsets = t.apply("multiply", t.apply("add", before, count), size)
    place = t.where(
        t.holds(rank, "LT", size), place, t.apply("add", t.take(offsets, experts), rank)
    )
    return [t.where(is_mine, place, _NONE), owners, *tiers]


def dispatch(rows: SsaValue, sources: Sequence[SsaValue], times: int) -> list[SsaValue]:
    """Returns the tiers of rows that are each repeated so many times."""
    indices = (t.apply("divide", source, times) if times > 1 else source for source in sources)
    return [
        masked(t.take(rows, index), source) for index, source in zip(indices, sources, strict=True)
    ]


def masked(tier: SsaValue, source: SsaValue) -> SsaValue:
    """Sets the padding to zero. It selects, since an op on padding may have made a NaN."""
    return t.where(t.holds(source, "GE", 0), tier, 0)


def combine(tiers: Sequence[SsaValue], places: SsaValue) -> SsaValue:
    """Returns the rows in their own order, and zeros for those of other devices' experts."""
    rows, start = t.take(tiers[0], places), shape_of(tiers[0])[0]
    for tier in tiers[1:]:
        later = t.take(tier, t.apply("subtract", places, start))
        rows = t.where(t.holds(places, "LT", start), rows, later)
    return masked(rows, places)


def multiply(
    tiers: Sequence[SsaValue], weights: Sequence[SsaValue], form: DotForm, element: ir.Type
) -> list[SsaValue]:
    """`weights` has the experts' matrices, and for further blocks `take` of those."""
    copied = (0, form.contracted + (form.contracted < form.group))
    results = []
    dims = ((form.group, form.contracted), copied)
    for tier, matrices, (group, summed) in zip(tiers, weights, dims, strict=False):
        blocked = _in_blocks(tier, shape_of(matrices)[group])
        made = t.matmul(blocked, matrices, element, form.precision, (2, summed), (0, group))
        results.append(t.view(made, shape_of(tier)[0], shape_of(made)[2]))
    return results


def weight_gradient(
    lhs: Sequence[SsaValue],
    rhs: Sequence[SsaValue],
    owners: SsaValue,
    blocks: Blocks,
    form: DotForm,
    element: ir.Type,
) -> SsaValue:
    first, *further = (
        t.matmul(_in_blocks(a, n), _in_blocks(b, n), element, form.precision, (1, 1), (0, 0))
        for a, b, n in zip(lhs, rhs, (blocks.first, blocks.further), strict=False)
    )
    if not further:
        return first
    if not isinstance(element, ir.FloatType) or element.width >= 32:
        return t.add_at(first, owners, further[0])
    # A scatter would round after each block of an expert, whereas a matmul adds them up in f32.
    shape = (blocks.first, blocks.further)
    is_owner = t.cast(t.holds(t.spread(owners, shape, 1), "EQ", t.arange(shape)), element)
    return t.apply("add", t.matmul(is_owner, further[0], element, form.precision, (1, 0)), first)


def _in_blocks(tier: SsaValue, count: int) -> SsaValue:
    rows, features = shape_of(tier)
    return t.view(tier, count, rows // count, features)
