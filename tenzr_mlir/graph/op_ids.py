"""Ids in locations, which identify an op in a module, in its inlined copies and in XLA's HLO.

Inlining, propagation and XLA's compile all make new ops, but they keep locations: XLA turns one
into an instruction's `op_name`. So every op gets a number, written into its location as
`tenzr_12_`. When a call is inlined, the call's id is put in front, and `tenzr_3_tenzr_12_` is op 12
as reached through call 3. That path leads back to the op's scope and source line.
"""

import re
from functools import lru_cache

from tenzr_mlir.ir.bindings import ir
from tenzr_mlir.ir.locations import parts
from tenzr_mlir.ir.ops import nested_ops
from tenzr_mlir.model.call_graph import CallTree, Frame, Site

OpPath = tuple[int, ...]
"""The id of each call on the way to an op, and then the op's own."""

_ID = re.compile(r"tenzr_(\d+)_")


def assign_ids(module: ir.Operation) -> None:
    """Numbers the ops, and keeps each one's own location beneath its id."""
    for number, op in enumerate(nested_ops(module)):
        # A name that ends in a colon makes `name_of` look at the location beneath it.
        op.location = ir.Location.name(f"tenzr_{number}_:", op.location, module.context)


def strip_to_ids(module: ir.Operation) -> None:
    """Drops all else from the locations, so that XLA names each instruction by its path alone."""
    for op in nested_ops(module):
        set_path(op, path_of(op.location))


def set_path(op: ir.Operation, path: OpPath) -> None:
    op.location = location_for(path, op.context)


def location_for(path: OpPath, context: ir.Context) -> ir.Location:
    name = "".join(f"tenzr_{number}_" for number in path)
    return ir.Location.name(name or "untagged", context=context)


def with_id_of_call(op: ir.Operation, call: ir.Operation, site: object) -> ir.Location:
    """Gives an inlined op its location."""
    return location_for(path_of(call.location) + path_of(op.location), op.context)


def path_of(location: ir.Location) -> OpPath:
    """Returns the path in a location, or () if the op was made after the ids were assigned."""
    if isinstance(location, ir.NameLoc):
        return parse_path(location.name_str)
    paths = list(map(path_of, parts(location)))
    if isinstance(location, ir.CallSiteLoc):
        callee, caller = paths
        return caller + callee
    return next(filter(None, paths), ())


@lru_cache(maxsize=2**16)  # each copy of a module has the same names
def parse_path(name: str) -> OpPath:
    return tuple(map(int, _ID.findall(name)))


def sites_by_path(call_graph: CallTree) -> dict[OpPath, Site]:
    """Returns every op of a module that has ids, once for each path of calls that reaches it."""
    sites: dict[OpPath, Site] = {}
    pending: list[tuple[Frame, OpPath]] = [(call_graph.root, ())]
    while pending:
        frame, calls = pending.pop()
        for node in frame.function.nodes:
            sites[path := calls + path_of(node.op.location)] = Site(frame, node)
            if node.callee is not None:
                pending.append((frame.enter(node), path))
    return sites
