"""Writes few and readable rules that win exactly the values wanted.

`value_rules` works in four steps:

1. Values that share a scope, an op, a phase and an operand index form a *pool*: all that a rule
   with only those conditions would match. Those of a pool that want the same specs are a *subset*.
2. Each subset gets the most readable condition that tells it from the rest of its pool: none,
   `shape`, `result`, `consumes`, `source`, or as a last resort `nth`.
3. Subsets whose scopes differ only in numbers, as repeated layers do, become one draft of a rule.
4. Drafts that differ only in operand, phase, op or one segment of the scope are merged.

So the dots in block_0/q, block_0/k, block_1/q and block_1/k, if they want one spec, become a rule
with scope = "block_{0..1}/{q,k}" and op = "dot_general".
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

from tenzr_mlir.model.model import Model, is_library_file, traceback
from tenzr_mlir.model.scopes import Scope
from tenzr_mlir.model.types import Shape
from tenzr_mlir.plan.folding import fold, fold_all, fold_siblings, is_pattern, skeleton, starred
from tenzr_mlir.plan.indices import indices_of
from tenzr_mlir.plan.match.conditions import Candidate, Place, candidates, shape_fits, short_op
from tenzr_mlir.plan.patterns import escape, pattern
from tenzr_mlir.plan.rules import Rule
from tenzr_mlir.plan.synthesize.wanted import Wanted
from tenzr_mlir.sharding import PartitionSpec
from tenzr_mlir.support.errors import TenzrError, plural
from tenzr_mlir.support.grouping import grouped

_PoolKey = tuple[Scope, str, str]  # a scope, an op and a phase


def value_rules(
    model: Model, wanted: Mapping[Place, Wanted], names_sizes: bool = True
) -> list[Rule]:
    """Returns rules that win exactly these places, in program order. No two overlap.

    A place that no rule can name is refused. `Model.results` and `Model.operands`, for each of
    `Model.sites`, give those that one can. Without `names_sizes`, a `shape` states only a rank, so
    that the rules outlive a change of the batch.
    """
    subsets = _subsets(model, wanted)
    if missing := len(wanted) - sum(len(subset.chosen) for subset in subsets):
        raise TenzrError(f"No rule can name {plural(missing, 'place')} of those wanted.")
    scopes = ["/".join(scope) for scope in model.scopes]
    drafts = _across_scopes(subsets, scopes, names_sizes)
    drafts = _merged(drafts, "operand", indices_of)
    drafts = _merged(drafts, "phase", lambda _: "any")
    drafts = _merged(drafts, "op", lambda ops: f"{{{','.join(ops)}}}")
    rules: list[tuple[int, Rule]] = []
    for siblings in grouped(drafts, lambda draft: draft.without("scope")).values():
        for scope, own in fold_siblings((d.options["scope"], d.subsets) for d in siblings):
            options = siblings[0].options.copy()
            options["scope"] = scope if any(scopes) else None
            comments = (each for subset in own for each in subset.comments)
            rule = Rule(**options, comment=min(comments, default=(0, None))[1])
            rules.append((min(subset.order for subset in own), rule))
    return [rule for _, rule in sorted(rules, key=lambda each: each[0])]


class _Pool:
    """All the values that one `scope`, `op`, `phase` and `operand` match, in program order."""

    def __init__(self, key: _PoolKey, operand: int | None) -> None:
        scope, op, phase = key
        self.scope = "/".join(scope)
        self.options = {"op": escape(op), "phase": phase, "operand": operand}
        self.values: list[Candidate] = []

    @cached_property
    def shapes(self) -> Counter[Shape]:
        return Counter(value.type.shape for value in self.values)

    @cached_property
    def positions(self) -> Counter[int]:
        return Counter(value.position for value in self.values)

    @cached_property
    def readers(self) -> Counter[str]:
        return _readers(self.values)

    @cached_property
    def lines(self) -> list[list[str]]:
        """For each value, the lines of the user's files that lead to it, innermost first."""
        return [
            [
                f"{PureWindowsPath(file).name}:{line}"  # it reads both kinds of slash
                for file, line in traceback(value.site)
                if not is_library_file(file)
            ]
            for value in self.values
        ]


def _readers(values: Iterable[Candidate]) -> Counter[str]:
    """Counts, for each name of an argument, the values that `consumes` would match with it."""
    return Counter(
        name
        for value in values
        for name in {
            each
            for slot in value.model.arguments_read(value.site)
            for each in (slot.path, f"#{slot.number}")
        }
    )


class _Subset:
    """The values of a pool that want the same specs, and the ways to tell them from the rest."""

    def __init__(self, pool: _Pool, specs: tuple[PartitionSpec, ...], order: int) -> None:
        if len(specs) not in (1, 2):
            raise TenzrError(f"A rule has a spec and at most one more, not {len(specs)} in all.")
        self.pool, self.order = pool, order
        self.options = pool.options | dict(zip(("spec", "then"), specs, strict=False))
        self.chosen: list[int] = []  # indices into the pool's values
        self.comments: list[tuple[int, str]] = []  # the first comment, with its program order

    @cached_property
    def values(self) -> list[Candidate]:
        return [self.pool.values[index] for index in self.chosen]

    @cached_property
    def readers(self) -> Counter[str]:
        return _readers(self.values)

    def by_type(self, names_sizes: bool) -> dict[str, Any] | None:
        """Returns no condition, a `shape` or a `result`, if one of those is exact; else None."""
        if len(self.chosen) == len(self.pool.values):
            return {}
        shapes = {value.type.shape for value in self.values}
        if len(set(map(len, shapes))) == 1:
            shape = tuple(
                size if names_sizes and isinstance(size, int) and {size} >= set(rest) else "*"
                for size, *rest in zip(*shapes, strict=True)
            )
            fitting = (n for each, n in self.pool.shapes.items() if shape_fits(shape, each))
            if sum(fitting) == len(self.chosen):
                return {"shape": shape}
        positions = {value.position for value in self.values}
        if sum(self.pool.positions[each] for each in positions) == len(self.chosen):
            return {"result": indices_of(positions)}
        return None

    def weights(self) -> list[str] | None:
        """Returns for each value an argument that the rest of the pool does not read, or None."""
        if not all(value.model.arguments_read(value.site) for value in self.values):
            return None
        read = ([slot.path for slot in v.model.arguments_read(v.site)] for v in self.values)
        own = [next(filter(self.is_only_reader, paths), "") for paths in read]
        return own if all(own) else None

    def is_only_reader(self, name: str) -> bool:
        return self.readers[name] == self.pool.readers[name]

    def by_source(self) -> dict[str, Any] | None:
        """Returns the innermost line that leads to all these values and to no other, or None."""
        lines, chosen = self.pool.lines, set(self.chosen)
        shared = set.intersection(*(set(lines[index]) for index in chosen))
        shared.difference_update(*(own for index, own in enumerate(lines) if index not in chosen))
        return next(({"source": line} for line in lines[self.chosen[0]] if line in shared), None)

    def by_position(self) -> dict[str, Any]:
        return {"nth": indices_of(self.chosen, len(self.pool.values))}


class _Draft(NamedTuple):
    """The options of a Rule that may yet be merged with others, and the subsets that it wins."""

    options: dict[str, Any]
    subsets: list[_Subset]

    def without(self, option: str) -> Hashable:
        """Returns a key that is equal for drafts that differ only in this option."""
        return frozenset(item for item in self.options.items() if item[0] != option)


def _subsets(model: Model, wanted: Mapping[Place, Wanted]) -> list[_Subset]:
    """Divides the wanted places into subsets, and fills their pools."""
    pools: dict[Hashable, _Pool] = {}
    subsets: dict[Hashable, _Subset] = {}
    for order, (key, value) in enumerate(_pool_members(model, wanted)):
        operand = value.position if value.is_operand else None
        if (pool := pools.get((key, operand))) is None:
            pool = pools[key, operand] = _Pool(key, operand)
        if (own := wanted.get(value.place)) is not None:
            if (subset := subsets.get((pool, own.specs))) is None:
                subset = subsets[pool, own.specs] = _Subset(pool, own.specs, order)
            subset.chosen.append(len(pool.values))
            if own.comment and not subset.comments:
                subset.comments.append((order, own.comment))
        pool.values.append(value)
    return list(subsets.values())


def _pool_members(model: Model, places: Iterable[Place]) -> Iterator[tuple[_PoolKey, Candidate]]:
    """Yields the values that share a scope, op and phase with some place, in program order."""
    ops = {(place.calls, place.op, place.is_operand) for place in places}
    sites = [
        (site, (site.stack.scope, short_op(site.node.kind), site.stack.stage.phase))
        for site in (model.sites() if ops else ())
    ]
    needed = {
        (key, is_operand)
        for site, key in sites
        for is_operand in (True, False)
        if (site.frame.path, site.node.index, is_operand) in ops
    }
    for site, key in sites:
        for is_operand in (True, False):
            if (key, is_operand) in needed:
                yield from ((key, value) for value in candidates(model, site, is_operand))


def _across_scopes(subsets: list[_Subset], scopes: list[str], names_sizes: bool) -> list[_Draft]:
    """Chooses each subset's condition, and joins those whose scopes differ only in numbers."""
    drafts = []
    families = grouped(
        subsets, lambda subset: (skeleton(subset.pool.scope), *subset.options.items())
    )
    for family in families.values():
        conditions = {subset: subset.by_type(names_sizes) for subset in family}
        unsettled = [subset for subset in family if conditions[subset] is None]
        weights = {subset: names for subset in unsettled if (names := subset.weights())}
        if consumes := _consumes(weights):
            conditions |= dict.fromkeys(weights, consumes)
        settled = {
            subset: (subset.by_source() or subset.by_position()) if own is None else own
            for subset, own in conditions.items()
        }
        for same in grouped(family, lambda subset: (*settled[subset].items(),)).values():  # noqa: B023
            options = same[0].options | settled[same[0]]
            drafts += [_Draft(options | {"scope": s}, own) for s, own in _scopes(same, scopes)]
    return drafts


def _consumes(weights: dict[_Subset, list[str]]) -> dict[str, Any] | None:
    """Returns one `consumes` for all these subsets, if it matches nothing else in their pools."""
    names = dict.fromkeys(name for own in weights.values() for name in own)
    texts = [text for text, _ in fold_all(names)]
    if len(texts) != 1 or not is_pattern(texts[0]):
        return None
    for subset in weights:
        if not all(subset.is_only_reader(name) for name in subset.pool.readers if name in names):
            return None
    return {"consumes": texts[0]}


def _scopes(subsets: list[_Subset], scopes: list[str]) -> list[tuple[str, list[_Subset]]]:
    """Returns patterns for the subsets' scopes: one with stars if that is shorter and exact."""
    folded = list(fold(subsets, lambda subset: subset.pool.scope, lambda _: None))
    if len(folded) == 1 or not is_pattern(text := starred(subset.pool.scope for subset in subsets)):
        return folded
    return [(text, subsets)] if sum(map(pattern(text).matches, scopes)) == len(subsets) else folded


def _merged(drafts: list[_Draft], option: str, join: Callable[[list[Any]], Any]) -> list[_Draft]:
    """Joins the drafts that differ only in this option, whose values `join` combines.

    A draft with `nth` stays apart, because a wider rule would count other values.
    """

    def rest(draft: _Draft) -> Hashable:
        own = draft.options[option]
        is_apart = "nth" in draft.options or own is None or (option == "op" and "," in own)
        return id(draft) if is_apart else draft.without(option)

    return [
        _Draft(
            same[0].options | {option: join([draft.options[option] for draft in same])},
            [subset for draft in same for subset in draft.subsets],
        )
        if len(same) > 1
        else same[0]
        for same in grouped(drafts, rest).values()
    ]
