"""Fits text to a width in terminal cells, and escapes its control characters."""

import re
from collections.abc import Collection, Sequence
from itertools import chain, islice, zip_longest

from rich import get_console
from rich.cells import cell_len, chop_cells
from rich.text import Text

_GAP = "  "
_CUT = "..."
_RANGE = re.compile(r"(\{[0-9.,{}]+\})")
_NARROWEST = 12  # cells; text is never squeezed into fewer, even if it then overflows


def printable(text: str) -> str:
    """Replaces each character that a terminal would not show as text with its escape."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def wrapped(lead: str, text: str, width: int) -> list[str]:
    """Wraps `text` into lines. The first starts with `lead`, and the rest are indented as far."""
    room = max(width - len(lead), _NARROWEST)
    paragraph = Text(printable(text.replace("\n", " ")))
    first, *rest = (line.plain.strip() for line in paragraph.wrap(get_console(), room))
    return [lead + first, *(" " * len(lead) + line for line in rest)]


def shortened(text: str, width: int | None) -> str:
    """Cuts the middle out of a text that is too wide, since a path's ends say the most.

    A folded name keeps its ranges, such as {0..31}, without which it would read as one name.
    """
    text = printable(text)
    if width is None or cell_len(text) <= width:
        return text
    parts = _RANGE.split(text)  # the ranges are at the odd places
    room = width - sum(map(cell_len, parts[1::2]))
    widths = _shrunk(list(map(cell_len, parts[::2])), room, len(_CUT) + 2)
    parts[::2] = map(_cut, parts[::2], widths)
    return _cut("".join(parts), width)


def _cut(text: str, width: int) -> str:
    if cell_len(text) <= width:
        return text
    half = max(width - len(_CUT), 2) // 2
    return chop_cells(text, half)[0] + _CUT + chop_cells(text[::-1], half)[0][::-1]


def _shrunk(widths: list[int], room: int, narrowest: int) -> list[int]:
    """Narrows the widest of the widths until they add up to the room, or are all narrow."""
    widths = [min(width, max(room, narrowest)) for width in widths]
    while sum(widths) > room and max(widths) > narrowest:
        widths[widths.index(max(widths))] -= 1
    return widths


def aligned(rows: Sequence[Sequence[str]], right: Collection[int], width: int | None) -> list[str]:
    """Lays rows out in columns, and shrinks the widest columns until the rows fit `width`.

    `right` has the indices of the columns that are aligned to the right.
    """
    widths = [max(cell_len(printable(c)) for c in column) for column in zip(*rows, strict=True)]
    if width is not None:
        widths = _shrunk(widths, width - len(_GAP) * (len(widths) - 1), _NARROWEST)

    def padded(cell: str, column: int) -> str:
        text = shortened(cell, widths[column])
        padding = " " * (widths[column] - cell_len(text))
        return padding + text if column in right else text + padding

    return [_GAP.join(map(padded, row, range(len(row)))).rstrip() for row in rows]


def aligned_by_wrapping(
    rows: Sequence[Sequence[str]], right: Collection[int], width: int, wrapping: Sequence[int]
) -> list[list[str]]:
    """Returns the lines of each row. The `wrapping` columns take more lines, and lose no text."""
    widths = [max(cell_len(printable(c)) for c in column) for column in zip(*rows, strict=True)]
    fixed = sum(size for column, size in enumerate(widths) if column not in wrapping)
    room = width - fixed - len(_GAP) * (len(widths) - 1)
    narrowed = _shrunk([widths[column] for column in wrapping], room, _NARROWEST)
    limits = dict(zip(wrapping, narrowed, strict=True))
    split = [
        [_wrapped_cell(c, limits[n]) if n in limits else [c] for n, c in enumerate(row)]
        for row in rows
    ]
    lines_of_rows = [list(zip_longest(*cells, fillvalue="")) for cells in split]
    lines = iter(aligned(list(chain.from_iterable(lines_of_rows)), right, None))
    return [list(islice(lines, len(of_row))) for of_row in lines_of_rows]


def _wrapped_cell(text: str, width: int) -> list[str]:
    """Breaks after a space or a comma, since a mesh has no spaces. Later lines are indented."""
    lines = [""]
    for word in re.split(r"(?<=[ ,])(?! )", printable(text)):
        is_long = cell_len(word.rstrip()) > width - len(_GAP) and cell_len(text) > width
        for piece in chop_cells(word, width - len(_GAP)) if is_long else [word]:
            if cell_len((lines[-1] + piece).rstrip()) > width:
                lines.append(_GAP)
            lines[-1] += piece
    return [line.rstrip() for line in lines]
