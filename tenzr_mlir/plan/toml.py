"""Reads and writes the plan file's TOML.

Valid TOML can still mean something that its author did not: a setting below a table's header
belongs to that table, and a key with dots makes nested tables. Those slips are named here.
"""

import difflib
import re
import tomllib
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import tomlkit

from tenzr_mlir.plan.rewrites import REWRITES
from tenzr_mlir.plan.syntax_hints import explain_syntax_error
from tenzr_mlir.sharding import Mesh
from tenzr_mlir.sharding.mesh import as_mesh
from tenzr_mlir.support.errors import TenzrError, located, quote, suggest

VERSION = 4
"""What every plan is written as. Each version has only added to the one before it."""
MAX_BYTES = 2**24  # far above any real plan; it stops a model that is passed as one
_LONG_ARRAY = 80  # characters, above which each table of an array gets a line
# The Unicode categories that are written as escapes, because they can drive a terminal or make a
# line read differently in an editor: controls, format characters such as the bidirectional
# overrides, and the line and paragraph separators.
_INVISIBLE = ("Cc", "Cf", "Zl", "Zp")
_RULE_KINDS = ("spec", "like", "largest", "memory_kind")
_TABLES = (
    "mesh",
    "axes",
    "args",
    "results",
    "values",
    "activations",
    "kernels",
    "compiler_options",
)


def decode(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise TenzrError(f"line {line} is not UTF-8. A plan is TOML, saved as UTF-8.") from error


def parse(text: str, policies: Collection[str]) -> dict[str, Any]:
    """Parses a plan file into the keyword arguments of Plan."""
    document = _document(text)
    settings = ["version", "device_ids", "comment", *policies]
    version = document.pop("version", VERSION)
    if type(version) is not int:
        raise TenzrError(f"version is an integer, as in version = {VERSION}; not {quote(version)}.")
    if not 1 <= version <= VERSION:
        raise TenzrError(
            f"This release reads plans up to version = {VERSION}, not {quote(version)}. "
            "A later version needs a later tenzr-mlir."
        )
    _check_placement(document, settings)
    document["mesh"] = _mesh(document.get("mesh"), document.pop("device_ids", None))
    for table in ("args", "results"):
        if isinstance(document.get(table), dict):
            _check_dotted_keys(table, document[table])
    if isinstance(document.get("values"), dict):
        raise TenzrError("Each value rule starts with [[values]], in double brackets.")
    if isinstance(document.get("kernels"), dict):
        raise TenzrError("Each kernel's table starts with [[kernels]], in double brackets.")
    return document


def render(
    settings: Mapping[str, Any],
    tables: Mapping[str, Mapping[str, Any]],
    arrays: Mapping[str, Sequence[Mapping[str, Any]]],
) -> str:
    """Formats a plan file. Settings that are None and tables that are empty are left out."""
    given = {key: value for key, value in settings.items() if value is not None}
    sections = [_lines({"version": VERSION, **given})]
    sections += [f"[{name}]\n{_lines(table)}" for name, table in tables.items() if table]
    sections += [f"[[{name}]]\n{_lines(table)}" for name in arrays for table in arrays[name]]
    # tomlkit escapes only what TOML requires. The rest can occur only in double-quoted keys and
    # strings, where an escape means the same.
    return re.sub(r"[^\n -~]", _escaped, "\n".join(sections))


def excerpt(header: str, table: Mapping[str, Any]) -> str:
    """Formats some keys of one table under its header, as a plan file has them."""
    return re.sub(r"[^\n -~]", _escaped, f"{header}\n{_lines(table)}".rstrip())


def _escaped(found: re.Match[str]) -> str:
    if unicodedata.category(found[0]) not in _INVISIBLE:
        return found[0]
    code = ord(found[0])
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"


def _lines(table: Mapping[str, Any]) -> str:
    # A whole table at once takes tomlkit quadratic time: two seconds for 2,000 keys.
    return "".join(tomlkit.dumps({key: _inline(value)}) for key, value in table.items())


def _inline(value: Any) -> Any:
    """Keeps a value beside its key. Left to itself, tomlkit gives a nested table a header."""
    if isinstance(value, Mapping):
        table = tomlkit.inline_table().add(tomlkit.ws(" "))
        table.update({key: _inline(item) for key, item in value.items()})
        return table.add(tomlkit.ws(" "))
    if isinstance(value, list | tuple):
        array = tomlkit.array()
        array.extend(map(_inline, value))
        has_tables = all(isinstance(item, Mapping) for item in value)
        return array.multiline(has_tables and len(array.as_string()) > _LONG_ARRAY)
    if isinstance(value, str) and "\n" in value:
        # A line break after the opening quotes is dropped, so all lines can start at the margin.
        lines = (tomlkit.string(line).as_string()[1:-1] for line in value.split("\n"))
        return tomlkit.string("\n" + "\n".join(lines), multiline=True, escape=False)
    return value


def _document(text: str) -> dict[str, Any]:
    if not isinstance(text, str):
        raise TenzrError(f"Expected a plan's text, not {type(text).__name__}.")
    if len(text) > MAX_BYTES:
        raise TenzrError(f"The plan is larger than the limit of {MAX_BYTES:,} bytes.")
    text = text.removeprefix("\ufeff")
    try:
        return tomllib.loads(text)
    except RecursionError as error:
        raise TenzrError("The plan nests lists or tables too deeply.") from error
    except ValueError as error:
        raise TenzrError(explain_syntax_error(text, str(error))) from error


def _check_placement(document: dict[str, Any], settings: list[str]) -> None:
    """Refuses unknown top-level keys, and settings that ended up inside a table."""
    known = [*_TABLES, *REWRITES, *settings]
    for key, content in document.items():
        if key not in known:
            raise TenzrError(f"A plan has no {quote(key)}. {suggest(key, known)}")
        items = content if isinstance(content, list) else [content]
        for table in (item for item in items if isinstance(item, dict)):
            for setting in settings:
                if setting in table and _is_setting(key, setting, table[setting]):
                    raise TenzrError(
                        f"{setting} stands under [{key}]. Move it to the top, above all tables."
                    )


def _is_setting(table: str, key: str, value: object) -> bool:
    """Tells a misplaced setting from an argument or a logical axis of the same name."""
    if key == "comment":  # a value rule and a kernel have one of their own
        return table not in ("values", "kernels", "axes") and isinstance(value, str)
    if table in ("args", "results"):
        return isinstance(value, str | int) or (
            isinstance(value, list) and any(isinstance(item, int) for item in value)
        )
    # version = "data" makes a logical axis, since the setting is an integer.
    return (table, key) != ("axes", "version") or isinstance(value, int)


def _mesh(sizes: object, device_ids: object) -> Mesh:
    if not isinstance(sizes, dict):
        raise TenzrError("The plan needs a [mesh] table, with a line such as data = 8.")
    with located("[mesh]"):
        mesh = as_mesh(sizes)
    with located("device_ids"):
        return Mesh(mesh.shape, mesh.axis_names, device_ids)


def _check_dotted_keys(table: str, rules: dict[str, Any]) -> None:
    """Refuses an unquoted key a.b = [...], which TOML reads as a table `a` that holds `b`."""
    for key, entry in rules.items():
        if not isinstance(entry, dict) or not entry or entry.keys() & set(_RULE_KINDS):
            continue
        parts, inner = [key], entry
        while isinstance(inner, dict) and inner:
            part, inner = next(iter(inner.items()))
            parts.append(part)
        close = difflib.get_close_matches(parts[1], _RULE_KINDS, n=1)
        raise TenzrError(
            f"[{table}] {'.'.join(parts)} reads as a table with no spec. If it is a name, quote "
            f"this key: {quote('.'.join(parts))}, or {quote('/'.join(parts))} for a path."
            + (f" Or did you mean {quote(close[0])}?" if close else "")
        )
