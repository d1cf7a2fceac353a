"""What a location says: a name, and the source lines that it came from."""

from collections.abc import Iterator
from typing import cast

from tenzr_mlir.ir.bindings import ir


def name_of(location: ir.Location) -> str:
    """The name that a producer gave an op or an argument, or "" when it has none."""
    if isinstance(location, ir.NameLoc):
        name = location.name_str
        # A name such as "closed_call:" only gives the op's type; the real one lies under it.
        return name_of(location.child_loc) if name.endswith(":") else name
    if isinstance(location, ir.CallSiteLoc):
        # An inlined op. A Python traceback has this form too, but its names are functions.
        callee = location.callee
        is_traceback = isinstance(callee, ir.NameLoc) and isinstance(
            callee.child_loc, ir.FileLineColLoc
        )
        return "" if is_traceback else name_of(callee)
    if isinstance(location, ir.FusedLoc):
        return next(filter(None, map(name_of, _parts(location))), "")
    return ""


def source_lines(location: ir.Location) -> Iterator[tuple[str, int]]:
    """Each file and line of the traceback, innermost first."""
    pending = [location]
    while pending:
        location = pending.pop()
        if isinstance(location, ir.NameLoc):
            pending.append(location.child_loc)
        elif isinstance(location, ir.CallSiteLoc):
            pending += (location.caller, location.callee)
        elif isinstance(location, ir.FusedLoc):
            pending += reversed(_parts(location))
        elif isinstance(location, ir.FileLineColLoc) and location.filename != "-":
            yield location.filename, location.start_line


def _parts(location: ir.FusedLoc) -> list[ir.Location]:
    return cast(list[ir.Location], location.locations)
