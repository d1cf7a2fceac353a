"""Tells a plan file that a command wrote from one that somebody has worked on.

A command ends the file with a comment that holds a checksum of the rest.
"""

import zlib
from pathlib import Path

import tenzr_mlir as tz
from tenzr_mlir.support.errors import TenzrError

_LEAD = "\n# Once this file is edited, tenzr does not overwrite it. Checksum: "


def stamped(text: str) -> str:
    return f"{text}{_LEAD}{zlib.crc32(text.encode()):08x}\n"


def is_generated(path: Path) -> bool:
    """Returns whether the file is as a command, or `Plan.save`, wrote it."""
    try:
        plan = tz.Plan.load(path)
    except TenzrError:
        return False
    text = path.read_text(encoding="utf-8-sig")
    return text in (stamped(text.partition(_LEAD)[0]), plan.dumps())
