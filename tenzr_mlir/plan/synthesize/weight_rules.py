"""Writes rules that name values by the weights that their ops read, whatever their scopes are.

If every product that reads a weight wants the spec ["x"], in both phases, that is one rule:

    op = "dot_general"    consumes = "params/**"    phase = "any"    spec = ["x"]

Each rule is as broad as it can be without matching a value that wants something else.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import product, takewhile
from typing import Any, NamedTuple

from tenzr_mlir.model.model import Model
from tenzr_mlir.model.tensors import Slot
from tenzr_mlir.plan.folding import fold_all, is_pattern
from tenzr_mlir.plan.match.conditions import Place, candidates, short_op
from tenzr_mlir.plan.patterns import escape, pattern
from tenzr_mlir.plan.rules import Rule
from tenzr_mlir.plan.synthesize.wanted import Wanted
from tenzr_mlir.support.grouping import grouped


class _Reader(NamedTuple):
    """A result or an operand of an op that reads an argument."""

    place: Place
    op: str
    operand: int | None
    phase: str
    path: str
    number: int
    wanted: Wanted | None


def weight_rules(model: Model, wanted: Mapping[Place, Wanted]) -> tuple[list[Rule], set[Place]]:
    """Returns rules for those of the wanted places that can be named so, and those places."""
    rules, named = [], set[Place]()
    for readers in grouped(_readers(model, wanted), lambda each: each.operand).values():
        for alike in grouped(_nameable(readers), lambda each: wanted[each.place].specs).values():
            for rule, own in _rules(alike, readers):
                rules.append(rule)
                named.update(each.place for each in own)
    return rules, named


def _nameable(readers: list[_Reader]) -> Iterable[_Reader]:
    """Returns each wanted place with an argument whose other readers all want the same."""
    by_argument = grouped(readers, lambda each: (each.op, each.phase, each.path))
    nameable: dict[Place, _Reader] = {}
    for each in readers:
        peers = by_argument[each.op, each.phase, each.path]
        if each.wanted and all(_wants_alike(peer, each) for peer in peers):
            nameable.setdefault(each.place, each)
    return nameable.values()


def _readers(model: Model, wanted: Mapping[Place, Wanted]) -> Iterator[_Reader]:
    """Yields them for every op of a wanted kind, with the likeliest weight of each op first.

    That is in the tree that the most ops read, as a batch of images may be larger than its kernel.
    """
    ops, sides = {(each.calls, each.op) for each in wanted}, {each.is_operand for each in wanted}
    sites = list(model.sites()) if ops else []
    kinds = {site.node.kind for site in sites if (site.frame.path, site.node.index) in ops}
    reads = [(each, model.arguments_read(each)) for each in sites if each.node.kind in kinds]
    trees = Counter(slot.path.partition("/")[0] for _, slots in reads for slot in slots)

    def weight_first(slot: Slot) -> tuple[int, int]:
        return -trees[slot.path.partition("/")[0]], -(slot.type.nbytes or 0)

    for site, slots in reads:
        op, phase = short_op(site.node.kind), site.stack.stage.phase
        for slot, is_operand in product(sorted(slots, key=weight_first), sorted(sides)):
            for place in (each.place for each in candidates(model, site, is_operand)):
                operand = place.position if is_operand else None
                yield _Reader(place, op, operand, phase, slot.path, slot.number, wanted.get(place))


def _wants_alike(reader: _Reader, other: _Reader) -> bool:
    return bool(reader.wanted and other.wanted and reader.wanted.specs == other.wanted.specs)


def _rules(alike: list[_Reader], readers: list[_Reader]) -> Iterator[tuple[Rule, list[_Reader]]]:
    """Yields one rule for readers that want the same, or else one for each op, or each phase."""
    ops, phases = grouped(alike, lambda each: each.op), grouped(alike, lambda each: each.phase)
    others = {
        (each.path, each.number)
        for each in readers
        if each.op in ops and each.phase in phases and not _wants_alike(each, alike[0])
    }
    patterns = filter(is_pattern, _patterns(list(dict.fromkeys(each.path for each in alike))))
    exact = (text for text in patterns if not any(pattern(text).matches(*e) for e in others))
    if (consumes := next(exact, None)) and (wanted := alike[0].wanted):
        options: dict[str, Any] = dict(zip(("spec", "then"), wanted.specs, strict=False))
        options["operand"] = alike[0].operand
        op, phase = _any_of(list(map(escape, ops))), "any" if len(phases) > 1 else alike[0].phase
        yield Rule(op=op, consumes=consumes, phase=phase, comment=wanted.comment, **options), alike
    elif len(parts := phases if len(phases) > 1 else ops) > 1:
        for part in parts.values():
            yield from _rules(part, readers)


def _patterns(paths: list[str]) -> Iterator[str]:
    """Yields patterns that match all the paths, from the broadest to the exact one."""
    folded = [text for text, _ in fold_all(paths)]
    root = _shared_root(paths)
    if root and len(paths) > 1:
        yield f"{escape(root)}/**"
    if root and len(folded) > 1:
        for length in (1, 2, 3):  # Flax NNX ends a path in a module, a variable and "value"
            below = (path.removeprefix(f"{root}/").split("/") for path in paths)
            ends = dict.fromkeys("/".join(segments[-length:]) for segments in below)
            yield f"{escape(root)}/**/{_any_of([text for text, _ in fold_all(ends)])}"
    yield _any_of(folded)


def _shared_root(paths: list[str]) -> str:
    """Returns the deepest subtree that has all the paths, such as the `params` of a train state."""
    levels = zip(*(path.split("/")[:-1] for path in paths), strict=False)
    return "/".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))


def _any_of(texts: list[str]) -> str:
    return texts[0] if len(texts) == 1 else f"{{{','.join(texts)}}}"
