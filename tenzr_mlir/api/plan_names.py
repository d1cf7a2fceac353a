"""Names the plans of a comparison so that no two read alike.

| They differ in | The names |
|---|---|
| Tables of one title | "FSDP, selective remat [a]" and "FSDP, selective remat [b]" |
| Degrees, on one mesh | "HSDP (data=2,fsdp=4)" and "HSDP (data=4,fsdp=2)" |
| Which axis has which job | "HSDP" and "HSDP, layout 2" |
"""

from collections import Counter
from collections.abc import Sequence
from string import ascii_lowercase
from typing import NamedTuple

from tenzr_mlir.plan.plan import rewrites_of
from tenzr_mlir.plan.tables import to_table
from tenzr_mlir.plan.toml import excerpt
from tenzr_mlir.planner.options import Option
from tenzr_mlir.planner.scoreboard import Candidate
from tenzr_mlir.sharding import Mesh
from tenzr_mlir.support.grouping import grouped

Entry = Candidate | Option
"""A recipe that has only its quick cost is an Option."""


class _Table(NamedTuple):
    title: str
    text: str


def distinct_names(entries: Sequence[Entry]) -> tuple[list[str], dict[str, str]]:
    """Returns the names, and the TOML of the table behind each letter in them."""
    namesakes = grouped(entries, lambda entry: entry.name)
    tables = {entry: _tables_of(entry) for entry in entries}
    letters: dict[str, str] = {}

    def title(table: _Table, alike: list[Entry]) -> str:
        if all(table in tables[other] for other in alike):
            return table.title
        laps, place = divmod(len(letters), len(ascii_lowercase))
        letter = letters.setdefault(table.text, ascii_lowercase[place] * (laps + 1))
        return f"{table.title} [{letter}]"

    names, seen = [], Counter[tuple[str, Mesh]]()
    for entry in entries:
        alike, mesh = namesakes[entry.name], mesh_of(entry)
        strategy = _option_of(entry).name
        if len({_pins_of(other) for other in alike if mesh_of(other) == mesh}) > 1:
            strategy += f" ({_pins_of(entry)})"
        variant = entry.variant if isinstance(entry, Candidate) else ""
        parts = strategy, *(title(table, alike) for table in tables[entry]), variant
        name = ", ".join(filter(None, parts))
        seen[name, mesh] += 1
        names.append(name if seen[name, mesh] == 1 else f"{name}, layout {seen[name, mesh]}")
    return names, {letter: text for text, letter in letters.items()}


def mesh_of(entry: Entry) -> Mesh:
    """A recipe's plan is not written just for this."""
    placement = _option_of(entry).placement
    return placement.mesh if placement else entry.plan.mesh


def _option_of(entry: Entry) -> Option:
    return entry.option if isinstance(entry, Candidate) else entry


def _pins_of(entry: Entry) -> str:
    placement = _option_of(entry).placement
    return placement.strategy.as_pins() if placement else ""


def _tables_of(entry: Entry) -> list[_Table]:
    tables = rewrites_of(entry.plan) if isinstance(entry, Candidate) else {}
    return [
        _Table(table.title(), excerpt(f"[{name}]", to_table(table)))
        for name, table in tables.items()
        if not table.is_identity
    ]
