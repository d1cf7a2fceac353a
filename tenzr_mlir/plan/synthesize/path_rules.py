"""Writes few and readable rules that win exactly the arguments or results wanted.

`path_rules` goes down the tree of paths. A subtree whose leaves share a spec gets one `/**` key,
one that mirrors an earlier subtree (as Adam's state mirrors the weights) gets `like`, and the
remaining leaves are folded into patterns. Where kernels and biases alternate all through a tree,
that takes many keys, so its leaves are named by how their paths end, as in `params/**/kernel`.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from tenzr_mlir.model.tensors import Slot
from tenzr_mlir.plan.folding import fold_all, skeleton
from tenzr_mlir.plan.match.signature_rules import fit
from tenzr_mlir.plan.patterns import escape
from tenzr_mlir.plan.rules import PathRule
from tenzr_mlir.plan.synthesize.wanted import Wanted, trimmed
from tenzr_mlir.sharding import PartitionSpec
from tenzr_mlir.support.errors import TenzrError
from tenzr_mlir.support.grouping import grouped

_MOST_MIRRORS = 8  # how many subtrees of arguments are tried as one subtree's `like`
_KEY_DATA = "ui32"
_MANY_KEYS = 6  # fewer are easily read, and say more than the endings of paths do
_STATE_SHARE = 1 / 5  # of a tree's leaves, at least, are in each copy of its weights


def path_rules(
    slots: Sequence[Slot],
    wanted: Mapping[int, Wanted],
    arguments: tuple[Sequence[Slot], Mapping[int, Wanted]] | None = None,
) -> dict[str, PathRule]:
    """Returns the [args] or [results] table that wins exactly the slots numbered in `wanted`.

    `slots` is one whole side of a signature. For the results, `arguments` is the `(slots, wanted)`
    that the plan's [args] were written from, which `like` may then refer to:

        args = path_rules(signature.arguments, for_args)
        results = path_rules(signature.results, for_results, (signature.arguments, for_args))
    """
    tree = _Tree(slots, wanted)
    entries = list(tree.entries(_Tree(*arguments) if arguments else tree))
    table = []
    for key, own in _keys(tree.shortened(entries)):
        numbers = sorted(slot.number for entry in own for slot in entry.slots)
        comment = next(filter(None, (wanted[number].comment for number in numbers)), None)
        specs, target = {wanted[number].specs[0] for number in numbers}, own[0].target
        if isinstance(target, str):
            rule = PathRule(like=f"{escape(target)}/**", comment=comment)
        else:
            # A bare module has a PRNG key as raw data, with a last dimension that the key lacks.
            may_be_key = any(slot.type.dtype == _KEY_DATA for entry in own for slot in entry.slots)
            is_as_given = len(specs) == 1 and not may_be_key
            rule = PathRule(specs.pop() if is_as_given else target, comment=comment)
        table.append((numbers[0], key, rule))
    return {key: rule for _, key, rule in sorted(table, key=lambda row: row[0])}


class _Entry(NamedTuple):
    """One key of [args] or [results], before similar keys are folded.

    Attributes:
        name: A path, the prefix of a subtree, or the ending of several paths.
        tail: What follows it in the pattern: "" for a path, "/**" for a subtree, or "**" for all.
        target: The spec, or the prefix of the arguments that the subtree is like.
        slots: The tensors that it covers.
        head: What comes before an ending in the pattern, such as "params/**/".
    """

    name: str
    tail: str
    target: PartitionSpec | str
    slots: list[Slot]
    head: str = ""


def _keys(entries: list[_Entry]) -> list[tuple[str, list[_Entry]]]:
    kinds = grouped(entries, lambda entry: (entry.head, entry.tail, entry.target))
    return [
        (head + text + tail, own)
        for (head, tail, _), same in kinds.items()
        for text, own in fold_all(same, lambda entry: entry.name)
    ]


def _holds_copies(entries: list[_Entry]) -> bool:
    """Returns whether the entries have an optimizer's state, which should stay `like` weights."""
    least = _STATE_SHARE * sum(len(entry.slots) for entry in entries)
    return any(
        isinstance(entry.target, str)
        and len(entry.slots) >= least
        and skeleton(entry.target) != skeleton(entry.name)
        for entry in entries
    )


class _Tree:
    """The arguments or the results of a signature, as a tree of their paths."""

    def __init__(self, slots: Sequence[Slot], wanted: Mapping[int, Wanted]) -> None:
        self.slots = slots
        self.specs = {s.number: _trimmed(s, wanted[s.number]) for s in slots if s.number in wanted}
        if missing := wanted.keys() - self.specs.keys():
            raise TenzrError(f"The signature has no #{min(missing)}.")
        # A path that several share, or that reads as a number, names none of them.
        by_path = grouped(slots, lambda slot: slot.path)
        self.named = {p: own[0] for p, own in by_path.items() if len(own) == 1 and p[:1] != "#"}

    def entries(self, arguments: "_Tree") -> Iterator[_Entry]:
        """Covers the wanted slots, with the shallowest subtrees first and single paths last."""
        if (spec := self._common_spec(self.slots)) is not None:
            yield _Entry("", "**", spec, list(self.slots))
            return
        left = {slot.number: slot for slot in self.slots}
        for depth in range(1, max((slot.path.count("/") for slot in self.slots), default=0) + 1):
            deep = (s for s in left.values() if s.path.count("/") >= depth - 1 and s.path[0] != "#")
            subtrees = grouped(deep, lambda slot: "/".join(slot.path.split("/")[:depth]))  # noqa: B023
            for entry in list(self._subtree_entries(subtrees, arguments)):
                yield entry
                for slot in entry.slots:
                    del left[slot.number]
        for number, slot in left.items():
            if number in self.specs:
                name = slot.path if slot.path in self.named else f"#{number}"
                yield _Entry(name, "", self.specs[number], [slot])

    def shortened(self, entries: list[_Entry], depth: int = 1) -> list[_Entry]:
        """Names the leaves of the shallowest subtrees by their endings, if that halves the keys."""
        kept = []
        subtrees = grouped(entries, lambda entry: "/".join(entry.name.split("/")[:depth]))
        for prefix, own in subtrees.items():
            if len(own) < _MANY_KEYS or (keys := len(_keys(own))) < _MANY_KEYS:
                kept += own
                continue
            endings = None if _holds_copies(own) else self._by_ending(prefix)
            is_short = endings and 2 * len(_keys(endings)) <= keys
            kept += endings if endings and is_short else self.shortened(own, depth + 1)
        return kept

    def _by_ending(self, prefix: str) -> list[_Entry] | None:
        """Covers a subtree with the shortest endings that tell its specs apart, if any do."""
        left = [slot for slot in self.slots if f"{slot.path}/".startswith(f"{prefix}/")]
        if not all(slot.number in self.specs and slot.path in self.named for slot in left):
            return None
        entries: list[_Entry] = []
        head, length = f"{escape(prefix)}/**/", 0
        while left:
            length += 1
            if any(slot.path.count("/") - prefix.count("/") < length for slot in left):
                return None
            endings = grouped(left, lambda slot: "/".join(slot.path.split("/")[-length:]))  # noqa: B023
            left = []
            for ending, slots in endings.items():
                if len(specs := {self.specs[slot.number] for slot in slots}) == 1:
                    entries.append(_Entry(ending, "", specs.pop(), slots, head))
                else:
                    left += slots
        return entries

    def _subtree_entries(
        self, subtrees: dict[str, list[Slot]], arguments: "_Tree"
    ) -> Iterator[_Entry]:
        mirrors = []
        for prefix, slots in subtrees.items():
            if (spec := self._common_spec(slots)) is not None:
                yield _Entry(prefix, "/**", spec, slots)
            elif len(slots) > 1 and (like := self._mirrored(prefix, slots, arguments)):
                mirrors.append(_Entry(prefix, "/**", like, slots))
        # A `like` for each layer would be longer than patterns over the layers.
        for family in grouped(mirrors, lambda entry: skeleton(entry.name)).values():
            paths = (slot.path for entry in family for slot in entry.slots)
            if len(family) < len(set(map(skeleton, paths))):
                yield from family

    def _common_spec(self, slots: Sequence[Slot]) -> PartitionSpec | None:
        """Returns the spec that all the slots want, if there is one and `**` is worthwhile.

        It is not for paths that differ only in their numbers, which fold into one pattern anyway.
        """
        specs = {self.specs.get(slot.number) for slot in slots}
        if len(specs) != 1 or len({skeleton(slot.path) for slot in slots}) == 1:
            return None
        return specs.pop()

    def _mirrored(self, prefix: str, slots: list[Slot], arguments: "_Tree") -> str | None:
        """Returns the prefix of a subtree of arguments with the same paths, shapes and specs."""

        def mirrors(slot: Slot, other: str) -> bool:
            partner = arguments.named.get(other + slot.path[len(prefix) :])
            return (
                partner is not None
                and (arguments is not self or partner.number < slots[0].number)
                and partner.type.shape == slot.type.shape
                and slot.number in self.specs
                and arguments.specs.get(partner.number) == self.specs[slot.number]
            )

        has_layers = len({skeleton(slot.path) for slot in slots}) < len(slots)
        for other in arguments.prefixes.get(slots[0].path[len(prefix) :], [])[:_MOST_MIRRORS]:
            is_next_layer = skeleton(other) == skeleton(prefix) and not has_layers
            if not is_next_layer and all(mirrors(slot, other) for slot in slots):
                return other
        return None

    @cached_property
    def prefixes(self) -> dict[str, list[str]]:
        """Maps each suffix of a path that starts at a slash to the prefixes that it follows."""
        found: dict[str, list[str]] = {}
        for path in self.named:
            for cut in (at for at, letter in enumerate(path) if letter == "/"):
                found.setdefault(path[cut:], []).append(path[:cut])
        return found


def _trimmed(slot: Slot, wanted: Wanted) -> PartitionSpec:
    if len(wanted.specs) != 1:
        raise TenzrError(f"{slot.path} takes one spec, not {len(wanted.specs)}.")
    return trimmed(fit(wanted.specs[0], slot.type.shape))
