"""Decides which constraints an [activations] table puts where. [[values]] rules come first."""

from collections.abc import Iterator, Sequence, Set
from functools import cache, partial
from typing import NamedTuple

from tenzr_mlir.factors.axes import Axes, from_spec, num_shards, to_spec
from tenzr_mlir.model.call_graph import Site
from tenzr_mlir.model.model import Model
from tenzr_mlir.plan.activations import LABEL, RULE_NUMBER
from tenzr_mlir.plan.layout import Layout
from tenzr_mlir.plan.match.conditions import Candidate, Place
from tenzr_mlir.plan.match.value_rules import Win
from tenzr_mlir.plan.plan import Plan, physical_activations
from tenzr_mlir.plan.resolution import Placement, RuleMatch
from tenzr_mlir.plan.rules import Specs
from tenzr_mlir.sharding import Mesh, PartitionSpec
from tenzr_mlir.sharding.mesh import axis_sizes
from tenzr_mlir.structure.boundaries import Crossing
from tenzr_mlir.structure.kinds import Kind, KindedShape
from tenzr_mlir.support.errors import TenzrError, plural

_KEYS = {
    Kind.BATCH: "batch",
    Kind.SEQUENCE: "sequence",
    Kind.FEATURE: "features",
    Kind.EXPERT: "experts",
}


class Anchor(NamedTuple):
    """A boundary of the step, at its place in the module. It holds no IR."""

    crossing: Crossing
    shape: KindedShape
    value: Place | None
    """None if no op makes the value, as with an argument or a loop's carry."""
    uses: tuple[Place, ...]
    """The uses that need the value resharded. If there are none, the value itself is resharded."""
    embedding: int | None = None
    """For the result of a lookup, the number of the argument that it reads."""


class ActivationMatch(NamedTuple):
    wins: list[Win]
    rule: RuleMatch
    notes: list[str]


def match_activations(
    model: Model,
    plan: Plan,
    anchors: Sequence[Anchor],
    taken: Set[Place],
    arguments: Sequence[Placement],
) -> ActivationMatch:
    """Refuses a table that names a dimension which the step lacks. `taken` has the rules' wins."""
    table = physical_activations(plan)
    assert table is not None
    stages = axis_sizes(plan.mesh).get(plan.pipeline.axis, 1) if plan.pipeline else 1
    layout = Layout(table, plan.mesh, _axes_of_embedding(anchors, arguments, plan.mesh), stages)
    spec_of = cache(partial(to_spec, plan.mesh))
    notes = [] if table.optional else list(_check_dimensions(layout, anchors))
    if table.heads and not table.optional:
        _check_attention(anchors)
    wanted: dict[Place, Specs] = {}
    for anchor in anchors:
        if anchor.value not in taken:
            stops = layout.across(anchor.crossing, anchor.shape)
            wanted |= _constraints(anchor, tuple(map(spec_of, stops)))
    wins = []
    for place in sorted(wanted.keys() - taken):
        value = _candidate(model, place)
        # Inlining may have put a reshape between the op and the value that the anchor is for.
        if value is not None and len(value.type.shape) == wanted[place][0].rank:
            wins.append(Win(value, RULE_NUMBER, wanted[place]))
    scopes = tuple("/".join(win.value.site.stack.scope) for win in wins)
    key = ", ".join(name for name, axes in table.axes.items() if axes)
    return ActivationMatch(wins, RuleMatch("activations", 1, key, scopes, len(wins)), notes)


def _axes_of_embedding(
    anchors: Sequence[Anchor], arguments: Sequence[Placement], mesh: Mesh
) -> Axes:
    """Returns the axes along which the first embedding's width is stored."""
    numbers = (anchor.embedding for anchor in anchors if anchor.embedding is not None)
    spec = next((arguments[number].spec for number in numbers), None)
    return from_spec(mesh, spec)[-1] if spec else ()


def _constraints(anchor: Anchor, stops: Specs) -> dict[Place, Specs]:
    if not stops:
        return {}
    if anchor.crossing is Crossing.WEIGHT and len(stops) == 1:
        # Shardy would move a lone constraint up, and so have the weight gathered before its cast.
        stops = (PartitionSpec(*"?" * len(anchor.shape)), *stops)
    if anchor.value is None:
        return dict.fromkeys(anchor.uses, stops)
    if not anchor.uses:
        return {anchor.value: stops}
    if len(stops) == 1:
        return dict.fromkeys(anchor.uses, stops)
    # Without a constraint of its own, Shardy would give the value the sharding of those uses.
    return {anchor.value: stops[:1], **dict.fromkeys(anchor.uses, stops[1:])}


def _candidate(model: Model, place: Place) -> Candidate | None:
    frame = model.call_tree.root
    for call in place.calls:
        frame = frame.enter(frame.function.node(call))
    site = Site(frame, frame.function.node(place.op))
    types = dict(model.operands(site) if place.is_operand else model.results(site))
    if place.position not in types:
        return None
    return Candidate(model, site, place.position, types[place.position], place.is_operand)


def _check_dimensions(layout: Layout, anchors: Sequence[Anchor]) -> Iterator[str]:
    """Refuses a dimension that the step lacks, and yields a note for each that is too small."""
    parts = {part for anchor in anchors for parts in anchor.shape for part in parts}
    for kind, axes in layout.axes.items():
        sizes, shards = sorted(part.size for part in parts if part.kind is kind), num_shards(axes)
        if shards == 1 or any(size % shards == 0 for size in sizes):
            continue
        if not anchors:
            raise TenzrError(
                f"{LABEL}: no matmul of the step applies a weight to data. If `tenzr ls` finds no "
                "batch, name its arguments with batch_args. Or use [[values]] rules."
            )
        if sizes:
            yield (
                f"{LABEL} {_KEYS[kind]}: {plural(shards, 'shard')} do not divide a size of "
                f"{sizes[-1]}, so some of those devices repeat work."
            )
        elif kind in (Kind.BATCH, Kind.SEQUENCE):  # a size of 1 leaves no trace
            yield f"{LABEL} {_KEYS[kind]}: the step has none to split, so devices repeat work."
        else:
            raise TenzrError(
                f"{LABEL} {_KEYS[kind]}: the step has none. `tenzr ls` lists its sizes."
            )


def _check_attention(anchors: Sequence[Anchor]) -> None:
    if not any(anchor.crossing is Crossing.ATTEND for anchor in anchors):
        raise TenzrError(
            f"{LABEL} heads: the step has no attention over a sequence that could be split. "
            "`tenzr ls` lists its sizes."
        )
