"""Builds the page's tables as data for tables.js, with repeated layers both folded and apart."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from tenzr_mlir.analysis import schema
from tenzr_mlir.model.types import describe_bytes, describe_type
from tenzr_mlir.plan.labels import short_label
from tenzr_mlir.report import groups, remat, words
from tenzr_mlir.report.groups import Group
from tenzr_mlir.sharding.mesh import Mesh, custom_order
from tenzr_mlir.sharding.spec import describe_spec, other_axes
from tenzr_mlir.sharding.sub_axes import Axis, SubAxis
from tenzr_mlir.support.errors import some


class Factor(NamedTuple):
    """An axis or a sub-axis, as a digit of a device's row-major position in the mesh.

    The device's index along it is `position // stride % size`.
    """

    name: str
    stride: int
    size: int


class Tiling(NamedTuple):
    """How a tensor is tiled, for tiling.js to draw. Its size does not grow with the mesh."""

    shape: tuple[int, ...]
    # The factors that split each dimension, major first: the digits of a device's tile's index.
    dims: tuple[tuple[Factor, ...], ...]
    unreduced: tuple[str, ...]


class Cell(NamedTuple):
    text: str
    value: float | None = None  # what it sorts by, if not its text
    detail: str = ""  # its tooltip, which the search also reads
    layout: Tiling | None = None  # for a tensor's name, the tiles to draw when it is selected


def page_data(report: schema.Explanation) -> dict[str, Any]:
    """Returns the mesh, the tables, whose titles are in page.html, and the cells that they index.

    Each distinct cell is stored once, since layers repeat their cells. A table has for each group
    its folded row, and then its members' rows if it has several.
    """
    cells: dict[Cell, int] = {}

    def table(folded: Iterable[Group[Any]], row_of: Callable[[Any], list[Cell]]) -> list[Any]:
        numbered = []
        for group in folded:
            members = group.members if len(group.members) > 1 else []
            rows = [row_of(group), *(row_of(Group(member, [member])) for member in members)]
            numbered.append([[cells.setdefault(cell, len(cells)) for cell in row] for row in rows])
        return numbered

    tensor_row = partial(_tensor_row, report.mesh)
    collective_row = partial(_collective_row, bool(report.network_bytes))
    resident = schema.on_device(report.arguments)
    arguments = (schema.ScopeMemory(arg.path, arg.bytes_per_device) for arg in resident)
    tables = {
        "arguments": table(groups.tensor_groups(report.arguments), tensor_row),
        "results": table(groups.tensor_groups(report.results), tensor_row),
        "collectives": table(groups.collective_groups(report.collectives), collective_row),
        "argument-memory": table(groups.memory_groups(arguments), _memory_row),
        "temporaries": table(groups.memory_groups(report.memory_by_scope), _memory_row),
        "times": table(groups.time_groups(report.time_by_scope), _time_row),
    }
    if report.memory_by_layer:  # a stored report may have only the scopes
        by_layer = groups.temporary_groups(report.memory_by_layer)
        tables["temporaries"] = table(by_layer, _temporary_row)
    if report.remat:
        for side in (remat.SAVED, remat.RECOMPUTED):
            tables[side] = table(remat.groups_of(report, side), _residual_row)
    return {"mesh": _mesh_data(report.mesh), "cells": list(cells), "tables": tables}


def _tensor_row(mesh: Mesh | None, group: Group[schema.FinalSharding]) -> list[Cell]:
    tensor = group.total
    notes = tensor.origin + ", donated" * tensor.donated + ", unused" * (not tensor.used)
    notes += words.memory_note(tensor)
    rules = dict.fromkeys(member.rule for member in group.members if member.rule)
    return [
        Cell(tensor.path, layout=_tiling(mesh, tensor)),
        Cell(describe_type(tensor.shape, tensor.dtype), tensor.nbytes),
        Cell(describe_spec(tensor.spec)),
        Cell(notes, detail=", ".join(rules)),
        _bytes(tensor.bytes_per_device),
    ]


def _collective_row(has_network: bool, group: Group[schema.Collective]) -> list[Cell]:
    collective = group.total
    rules = groups.rules_of(group)
    return [
        Cell(words.describe_kind(collective)),
        Cell(",".join(collective.axes), detail=f"groups of {collective.group_size}"),
        Cell(collective.scope or words.NO_SCOPE),
        Cell(f"{collective.count:,}", collective.count),
        _bytes(collective.wire_bytes),
        *[_bytes(collective.network_bytes or 0)] * has_network,
        _seconds(collective.seconds),
        Cell(words.short_source(collective.source), detail=collective.source),
        Cell(some(map(short_label, rules), limit=3), detail="; ".join(rules)),
        Cell(describe_type(collective.shape, collective.dtype), collective.bytes),
        Cell(words.describe_op(collective)),
    ]


def _residual_row(group: Group[schema.Residual]) -> list[Cell]:
    row = group.total
    values = None, None, None, row.count, row.bytes or 0, row.seconds or 0, None
    return list(map(Cell, remat.cells(row), values))


def _memory_row(group: Group[schema.ScopeMemory]) -> list[Cell]:
    return [Cell(group.total.scope or words.NO_SCOPE), _bytes(group.total.bytes)]


def _temporary_row(group: Group[schema.TemporaryMemory]) -> list[Cell]:
    row = group.total
    return [Cell(row.scope or words.NO_LAYER), Cell(row.role), _bytes(row.bytes)]


def _time_row(group: Group[schema.ScopeTime]) -> list[Cell]:
    time = group.total
    parts = time.matmul, time.memory_bound, time.exposed
    return [Cell(time.scope or words.NO_SCOPE), *map(_seconds, parts), _seconds(sum(parts))]


def _bytes(count: int) -> Cell:
    return Cell(describe_bytes(count), count)


def _seconds(seconds: float) -> Cell:
    return Cell(words.describe_seconds(seconds), seconds)


def _mesh_data(mesh: Mesh | None) -> dict[str, Any]:
    if mesh is None or not mesh.ndim:
        return {"axes": [], "ids": None}
    order = custom_order(mesh)
    return {
        "axes": [_factor_of(mesh, name) for name in mesh.axis_names],
        "ids": order and list(map(str, order)),  # an id may not fit JavaScript's numbers
    }


def _tiling(mesh: Mesh | None, tensor: schema.FinalSharding) -> Tiling:
    dims = (
        [tuple(_factor_of(mesh, a) for a in dim.axes) for dim in tensor.spec.dims] if mesh else []
    )
    unreduced = tuple(other_axes(tensor.spec).get("unreduced", ()))
    return Tiling(tensor.shape, (*dims, *[()] * (len(tensor.shape) - len(dims))), unreduced)


def _factor_of(mesh: Mesh, axis: Axis) -> Factor:
    part = axis if isinstance(axis, SubAxis) else SubAxis(axis, 1, mesh.axis_size(axis))
    span = math.prod(mesh.shape[mesh.axis_index(part.name) :])
    return Factor(str(axis), span // (part.pre_size * part.size), part.size)
