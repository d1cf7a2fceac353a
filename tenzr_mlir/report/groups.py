"""Groups a report's rows, so that repeated layers take one row. The most costly comes first."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any, Generic, NamedTuple, TypeVar

from tenzr_mlir.analysis.schema import (
    Collective,
    FinalSharding,
    Residual,
    ScopeMemory,
    ScopeTime,
    TemporaryMemory,
)
from tenzr_mlir.model.tensors import Tensor
from tenzr_mlir.plan.folding import fold, fold_all

Row = TypeVar("Row")


class Group(NamedTuple, Generic[Row]):
    total: Row
    """Has the sums of the members' figures, and a name such as `layers/{0..11}/up`."""
    members: list[Row]


def collective_groups(rows: Iterable[Collective]) -> list[Group[Collective]]:
    # The rules need not be equal, since the planner may write other ones for each layer.
    equal = ("kind", "axes", "shape", "dtype", "credited", "op", "phase", "source")
    summed = ("count", "wire_bytes", "network_bytes")
    return _groups(rows, "scope", cost=["seconds"], summed=summed, equal=equal)


def tensor_groups(rows: Iterable[FinalSharding]) -> list[Group[FinalSharding]]:
    equal = ("shape", "dtype", "spec", "origin", "used", "donated", "memory_kind")
    return _groups(rows, "path", cost=["bytes_per_device"], equal=equal)


def memory_groups(rows: Iterable[ScopeMemory]) -> list[Group[ScopeMemory]]:
    return _groups(rows, "scope", cost=["bytes"])


def temporary_groups(rows: Iterable[TemporaryMemory]) -> list[Group[TemporaryMemory]]:
    """Goes by the scope where there is one, and elsewhere takes the layer for the scope."""
    totals = Counter[tuple[str, str]]()
    for row in rows:
        totals[row.scope or row.layer, row.role] += row.bytes
    named = (TemporaryMemory(name, "", role, nbytes) for (name, role), nbytes in totals.items())
    return _groups(named, "scope", cost=["bytes"], equal=["role"])


def time_groups(rows: Iterable[ScopeTime]) -> list[Group[ScopeTime]]:
    return _groups(rows, "scope", cost=["matmul", "memory_bound", "exposed"])


def residual_groups(rows: Iterable[Residual]) -> list[Group[Residual]]:
    """Layers may differ in their scopes, in their weights' paths, or in both."""
    groups = []
    for _, members in fold(rows, lambda row: row.weight or row.scope, attrgetter("op", "source")):
        names = {name: _folded(members, name) for name in ("scope", "weight")}
        sums = {name: _total(members, name) for name in ("count", "bytes", "seconds")}
        groups.append(Group(replace(members[0], **names, **sums), members))
    return groups


def _total(rows: Sequence[Any], field: str) -> Any:
    figures = list(map(attrgetter(field), rows))
    return None if None in figures else sum(figures)


def _folded(rows: Sequence[Residual], field: str) -> Any:
    names = dict.fromkeys(map(attrgetter(field), rows))
    return ", ".join(name for name, _ in fold_all(names)) if len(names) > 1 else next(iter(names))


def rules_of(group: Group[Collective]) -> list[str]:
    """Returns the labels of the rules behind the group's collectives, each once."""
    return list(dict.fromkeys(rule for member in group.members for rule in member.rules))


def unique_paths(tensors: Sequence[Tensor | FinalSharding]) -> list[str]:
    """Returns each tensor's path, or its position, as "#3", if several have that path."""
    uses = Counter(tensor.path for tensor in tensors)
    return [tensor.path if uses[tensor.path] == 1 else f"#{tensor.index}" for tensor in tensors]


def _groups(
    rows: Iterable[Any],
    name: str,
    cost: Sequence[str],
    summed: Sequence[str] = (),
    equal: Sequence[str] = (),
) -> list[Group[Any]]:
    """Groups the rows whose field `name` differs only in numbers, and whose `equal` fields agree.

    The fields in `cost` and `summed` are added up, and the groups are sorted by those in `cost`.
    """
    groups = []
    name_of = attrgetter(name)
    for pattern, members in fold(rows, name_of, attrgetter(*equal) if equal else lambda _: None):
        changes = {field: _total(members, field) for field in (*cost, *summed)}
        if len(set(map(name_of, members))) > 1:  # a single name is shown without escapes
            changes[name] = pattern
        groups.append(Group(replace(members[0], **changes), members))
    return sorted(groups, key=lambda group: -sum(getattr(group.total, field) for field in cost))
