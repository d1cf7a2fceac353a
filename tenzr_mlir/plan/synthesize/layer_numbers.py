"""Finds the numbers in paths or scopes that count layers, so that a star can replace them.

    params/layers/3/mlp/w1          the 3, but not the 1
    stages/1/Block_3/kernel         both
    net/block/linear/w              Haiku writes no number for the first of block, block_1, ...
    opt_state/0/mu/h.3.mlp          the 3, but not the 0

This is a guess from names alone. So whoever writes a star checks what it matches.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from tenzr_mlir.plan.patterns import escape

# A number, or the end of a module's name, where Haiku leaves out the 0.
_NUMBER = re.compile(r"_?(?<![0-9])[0-9]{1,9}(?![0-9])|(?<=[A-Za-z])(?=/[^0-9]|$)")
_ENDS_IN_LAYER_NAME = re.compile(r"(?:layers?|blocks?|(?<![^/.])h)[/.-]?$", re.IGNORECASE)
# Haiku's `__layer_stack_no_per_layer` holds all the layers, and is not the first of them.
_ENDS_IN_SINGULAR = re.compile(r"(?<!per_)(?:layer|block)$", re.IGNORECASE)
# The items of these are positions in a tuple, such as the transforms in a chain of Optax's.
_TUPLE = re.compile(r"(?:^result|^args|opt[^/]*|\b(?:inner_|train_)?state)/$")
# In `chain(clip, adamw)`, the second is a chain again, and only its first transform has state.
_NESTED_CHAIN = re.compile(r"opt[^/]*/(?:[0-9]+/)+$")
# Layers that alternate, such as dense ones and mixtures of experts, still share their attention and
# norms. An embedding and a head that both have a `weight` share far less of the model.
_SHARED_PATHS = 1 / 4


class LayerNumber(NamedTuple):
    text: str
    """As the path has it, with any underscore before it: "3", "_3", or "" for Haiku's first."""
    star: str
    """A pattern for the text of every layer."""

    @property
    def digits(self) -> str:
        return self.text.removeprefix("_") or "0"


Parts = tuple[str | LayerNumber, ...]
"""A path as its layer numbers, and the patterns for the text around them."""


class LayerNumbers:
    """The layer numbers of one tree of names: a side of a signature, or a module's scopes."""

    def __init__(self, paths: Iterable[str]) -> None:
        # For the text before a number, each such number with the text after it.
        endings: dict[str, set[tuple[str, str]]] = defaultdict(set)
        self._children: dict[str, set[str]] = defaultdict(set)
        for path in paths:
            for before, number, after in _numbers(path):
                endings[before].add((number, after))
            for slash in re.finditer("/", path):
                self._children[path[: slash.end()]].add(path[slash.end() :].partition("/")[0])
        self._stars = {
            before: _star({number for number, _ in found})
            for before, found in endings.items()
            if self._counts_layers(before, found)
        }

    def split(self, path: str) -> Parts:
        """Splits one of the paths, or a prefix of one, at its layer numbers."""
        parts: list[str | LayerNumber] = []
        start = 0
        for before, number, _ in _numbers(path):
            if before in self._stars:
                parts += [escape(before[start:]), LayerNumber(number, self._stars[before])]
                start = len(before) + len(number)
        return (*parts, escape(path[start:]))

    def starred(self, path: str) -> str:
        """Returns the pattern with a star for each layer number."""
        return "".join(part if isinstance(part, str) else part.star for part in self.split(path))

    def outermost_starred(self, path: str) -> str:
        """Returns the pattern with a star for the first layer number, such as Block_*/Dense_0."""
        before, *rest = self.split(path)
        if rest and isinstance(rest[0], LayerNumber):
            rest[0] = rest[0].star
        return written((before, *rest))

    @property
    def generalizations(self) -> tuple[Callable[[str], str], ...]:
        """The ways to write a pattern for a path, from the broadest to the exact one."""
        return self.starred, self.outermost_starred, escape

    def is_in_layer(self, path: str) -> bool:
        return len(self.split(path)) > 1

    def _counts_layers(self, before: str, found: set[tuple[str, str]]) -> bool:
        numbers = {number for number, _ in found}
        if numbers == {""}:
            return bool(_ENDS_IN_SINGULAR.search(before))
        if _ENDS_IN_LAYER_NAME.search(before):
            return True
        is_pair = found == {("0", ""), ("1", "")}  # such as a weight and its bias
        if is_pair or _TUPLE.search(before):
            return False
        if self._children[before] == {"0"}:  # a list of one layer, or else of one transform
            return not _NESTED_CHAIN.search(before)
        starts_at_zero = any(not number.strip("_0") for number in numbers)
        return starts_at_zero and _share_of_repeats(found) >= _SHARED_PATHS


def written(parts: Parts) -> str:
    """Returns the pattern of the parts, in which a layer number stands for itself."""
    return "".join(part if isinstance(part, str) else part.text for part in parts)


def _numbers(path: str) -> Iterator[tuple[str, str, str]]:
    """Yields each number of the path, between the text before it and the text after it."""
    if not path.startswith("#"):
        for found in _NUMBER.finditer(path):
            yield path[: found.start()], found[0], path[found.end() :]


def _star(numbers: set[str]) -> str:
    return "_*" if all(number.startswith("_") for number in numbers) else "*"


def _share_of_repeats(found: set[tuple[str, str]]) -> float:
    """Returns the share of the paths that differ from another only in this number."""
    counts = Counter(after for _, after in found)
    return sum(count for count in counts.values() if count > 1) / len(found)
