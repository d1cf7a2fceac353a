"""Decides whether a command may replace a file that exists.

An output never replaces an input or another output, under any name. It replaces another file only
if that is of the output's kind, since a mistyped name must not cost a checkpoint or a script.
"""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from tenzr_mlir.support.errors import TenzrError
from tenzr_mlir.support.files import START_BYTES, PathLike, check_writable, is_same_file, is_stream


class Kind(NamedTuple):
    """What an option writes. A file is of this kind if its suffix or its first bytes say so."""

    noun: str
    suffixes: tuple[str, ...]
    start: bytes | None = None
    """A regular expression, for an option that takes any name."""

    def includes(self, path: PathLike) -> bool:
        if Path(path).resolve().suffix.lower() in self.suffixes:
            return True
        if self.start is None or not os.access(path, os.R_OK):
            return False
        with Path(path).open("rb") as file:
            return re.match(self.start, file.read(START_BYTES)) is not None


def check_distinct(output: PathLike, others: Iterable[PathLike | None]) -> None:
    """Refuses an output that cannot be written, or that is the same file as one of `others`."""
    check_writable(output)
    if is_stream(output) and not Path(output).is_file():
        return
    for other in filter(None, others):
        if is_same_file(output, other):
            raise TenzrError(f"Writing {output} would overwrite {other}. Choose another name.")


def has_contents(output: PathLike) -> bool:
    """Returns whether writing an output that is known to be writable would replace any data."""
    return not is_stream(output) and Path(output).is_file() and Path(output).stat().st_size > 0
