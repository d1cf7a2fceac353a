"""Folding names that differ only in their numbers into one pattern: layers/{0..11}/w."""

import math
import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

from tenzr_mlir.plan.patterns import MAX_ALTERNATIVES, escape

Item = TypeVar("Item")
_LONGEST = 50
_BATCH = 10
_NUMBER = re.compile(r"([0-9]{1,9})")


def fold(
    items: Iterable[Item], name: Callable[[Item], str], alike: Callable[[Item], Hashable]
) -> Iterator[tuple[str, list[Item]]]:
    """Groups of items that are `alike`, each with a pattern for exactly their names."""
    families: dict[Hashable, list[tuple[list[str], Item]]] = {}
    for item in items:
        parts = _NUMBER.split(name(item))
        families.setdefault((alike(item), *parts[::2]), []).append((parts, item))
    for family in families.values():
        yield from _patterns(family)


def _patterns(family: list[tuple[list[str], Item]]) -> Iterator[tuple[str, list[Item]]]:
    columns = [list(dict.fromkeys(column)) for column in zip(*(p for p, _ in family), strict=True)]
    combinations = math.prod(map(len, columns))
    choices = list(map(_choices, columns))
    is_exact = combinations == len({tuple(parts) for parts, _ in family})
    unwieldy = [i for i, text in enumerate(choices) if len(columns[i]) > 1 and len(text) > _LONGEST]
    if is_exact and not unwieldy and combinations <= MAX_ALTERNATIVES:
        yield "".join(choices), [item for _, item in family]
        return
    at = next(iter(unwieldy + [i for i, column in enumerate(columns) if len(column) > 1]))
    # Numbers with no rhythm go into shorter lists; other differences get a pattern each.
    batch = {
        number: i // _BATCH if unwieldy and len(columns[at]) > _BATCH else i
        for i, number in enumerate(columns[at])
    }
    groups: dict[int, list[tuple[list[str], Item]]] = {}
    for parts, item in family:
        groups.setdefault(batch[parts[at]], []).append((parts, item))
    for group in groups.values():
        yield from _patterns(group)


def _choices(column: list[str]) -> str:
    if len(column) == 1:
        return escape(column[0])
    numbers = sorted(column, key=int)
    run = [str(int(numbers[0]) + step) for step in range(len(numbers))]
    return f"{{{run[0]}..{run[-1]}}}" if numbers == run else f"{{{','.join(numbers)}}}"
