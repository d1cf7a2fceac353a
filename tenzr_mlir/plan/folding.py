"""Folding names that differ only in their numbers into one pattern: layers/{0..11}/w."""

import math
import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

from tenzr_mlir.plan.patterns import MAX_ALTERNATIVES, MAX_LENGTH, escape

Item = TypeVar("Item")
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
    text = "".join(map(_choices, columns))
    is_exact = combinations == len({tuple(parts) for parts, _ in family})
    if combinations == 1 or (
        is_exact and combinations <= MAX_ALTERNATIVES and len(text) <= MAX_LENGTH
    ):
        yield text, [item for _, item in family]
        return
    first = next(index for index, column in enumerate(columns) if len(column) > 1)
    groups: dict[str, list[tuple[list[str], Item]]] = {}
    for parts, item in family:
        groups.setdefault(parts[first], []).append((parts, item))
    for group in groups.values():
        yield from _patterns(group)


def _choices(column: list[str]) -> str:
    if len(column) == 1:
        return escape(column[0])
    numbers = sorted(column, key=int)
    run = [str(int(numbers[0]) + step) for step in range(len(numbers))]
    return f"{{{run[0]}..{run[-1]}}}" if numbers == run else f"{{{','.join(numbers)}}}"
