"""A report as the data of its JSON file, and back.

A field that has a default may be missing from a file, which is how the format gains a key without
a new version.
"""

from dataclasses import fields
from typing import Any, TypeVar

from tenzr_mlir.analysis.schema import Explanation
from tenzr_mlir.cost.hardware import PRESETS, Hardware
from tenzr_mlir.plan.resolution import plain
from tenzr_mlir.sharding import Mesh, PartitionSpec
from tenzr_mlir.sharding.mesh import as_mesh, axis_sizes
from tenzr_mlir.support.errors import TenzrError, quote

VERSION = 1
_RATES = ("flops", "bandwidth", "latency")  # stored hardware must have these
Kind = TypeVar("Kind", bound=Explanation)


def to_record(report: Explanation) -> dict[str, Any]:
    record = {"version": VERSION, **plain(report), "hardware": _hardware_record(report.hardware)}
    if report.mesh is not None:  # tools such as `jq -S` reorder an object's keys
        record["mesh"]["axis_names"] = list(report.mesh.axis_names)
    # An optional key is left out while it says nothing, so a stored report is saved as it was.
    _drop_defaults(record, report)
    for name in ("arguments", "results", "findings", "collectives"):
        for row, item in zip(record[name], getattr(report, name), strict=True):
            _drop_defaults(row, item)
    return record


def from_record(kind: type[Kind], record: object) -> Kind:
    import msgspec  # most commands read no report

    if not isinstance(record, dict) or "version" not in record or "mode" not in record:
        raise TenzrError("is not a report. `tenzr explain --json` writes one.")
    if record["version"] != VERSION:
        raise TenzrError(
            f"This release reads reports of version {VERSION}, not {quote(record['version'])}. "
            "A later version needs a later tenzr-mlir."
        )
    try:
        return msgspec.convert(_with_objects(record), kind)
    except (msgspec.ValidationError, TenzrError, RecursionError) as error:
        raise TenzrError(f"is damaged: {error}") from error


def _drop_defaults(record: dict[str, Any], item: Any) -> None:
    for field in fields(item):
        if getattr(item, field.name) == field.default:
            del record[field.name]


def _with_objects(data: Any, key: str = "") -> Any:
    """Builds the objects that are not stored as their fields, and which msgspec cannot build."""
    match key, data:
        case "mesh", dict():
            return _mesh(data)
        case "hardware", dict():
            return _hardware(data)
        case "spec", list():
            return PartitionSpec(*data)
        case _, list():
            return [_with_objects(item, "spec" if key == "specs" else "") for item in data]
        case _, dict():
            return {name: _with_objects(value, name) for name, value in data.items()}
    return data


def _hardware_record(hardware: Hardware) -> dict[str, Any]:
    always = (*_RATES, "memory", "name")
    record = {key: value for key, value in plain(hardware).items() if value or key in always}
    record["chip"] = hardware.chip
    if hardware.chip == _implied_chip(record):
        del record["chip"]
    return record


def _hardware(data: dict[str, Any]) -> Hardware:
    given = {"chip": _implied_chip(data), **dict.fromkeys(_RATES), **data}
    return Hardware(*(given.get(field.name, field.default) for field in fields(Hardware)))


def _implied_chip(record: dict[str, Any]) -> str | None:
    """Hardware that is stored without a "chip" is the preset that it is named after, if any."""
    return record.get("name") if record.get("name") in list(PRESETS) else None


def _mesh(data: dict[str, Any]) -> Mesh:
    sizes = axis_sizes(as_mesh(data.get("axes")))
    names = data.get("axis_names", list(sizes))
    if not isinstance(names, list) or sorted(names, key=str) != sorted(sizes):
        raise TenzrError(f"axis_names is {quote(names)}, but the axes are {quote(list(sizes))}.")
    return Mesh([sizes[name] for name in names], names, data.get("device_ids"))
