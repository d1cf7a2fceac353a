"""The arguments and options that the commands share."""

from __future__ import annotations

import importlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import tenzr_mlir as tz
from tenzr_mlir.errors import TenzrError, located, quote, warn

if TYPE_CHECKING:
    from tenzr_mlir.plan.plan import Plan

ModelFile = Annotated[
    Path,
    typer.Argument(
        metavar="MODEL",
        help="A serialized Exported, or StableHLO as text, bytecode or a portable artifact.",
    ),
]
Output = Annotated[
    Path | None,
    typer.Option(
        "-o",
        "--output",
        metavar="OUT",
        help=".jaxexport, .mlir, or .mlirbc or .bc. Without it, text goes to standard output.",
    ),
]
MeshSizes = Annotated[
    str | None,
    typer.Option("--mesh", metavar="AXIS=SIZE,...", help="Other sizes for the plan's axes."),
]
Imports = Annotated[
    list[str] | None,
    typer.Option(
        "--import",
        metavar="MODULE",
        help="Import this first, to register the pytree types that the file needs. Repeatable.",
    ),
]
InputFiles = Annotated[
    list[Path] | None,
    typer.Option(
        "--inputs", metavar="FILE", help=".npz or safetensors, keyed by path. Repeatable."
    ),
]
Dims = Annotated[
    list[str] | None,
    typer.Option("--dim", metavar="NAME=SIZE", help="A symbolic size. Repeatable."),
]
PLAN = typer.Option("--plan", metavar="PLAN", help="A plan in TOML.")


def import_modules(names: list[str] | None) -> None:
    if names:
        sys.path.append(str(Path.cwd()))
    for name in names or ():
        file = Path(name)
        if file.suffix == ".py":
            sys.path.insert(0, str(file.parent))
        try:
            importlib.import_module(file.stem if file.suffix == ".py" else name)
        except Exception as error:  # the user's code can raise anything
            raise TenzrError(f"--import {name}: {type(error).__name__}: {error}") from error


def parse_dims(entries: list[str] | None) -> dict[str, int]:
    return parse_sizes(",".join(entries), "--dim") if entries else {}


def parse_sizes(text: str, option: str = "--mesh") -> dict[str, int]:
    sizes: dict[str, int] = {}
    for entry in text.split(","):
        name, _, size = (part.strip() for part in entry.rpartition("="))
        if not (name and size.isascii() and size.isdecimal() and len(size) < 20):
            raise TenzrError(
                f"{option}: {quote(entry)} is not {'AXIS' if option == '--mesh' else 'NAME'}=SIZE."
            )
        if name in sizes:
            raise TenzrError(f"{option} gives {quote(name)} twice.")
        sizes[name] = int(size)
    return sizes


def optional_plan(path: Path | None, sizes: str | None) -> Plan | None:
    if sizes is not None and path is None:
        raise TenzrError("--mesh changes the sizes of a plan's mesh, so it needs --plan.")
    return load_plan(path, sizes) if path else None


def load_plan(path: Path, sizes: str | None) -> Plan:
    plan = tz.Plan.load(path)
    if sizes is None:
        return plan
    changes, old = parse_sizes(sizes), plan.mesh
    with located("--mesh"):
        for name in changes:
            old.axis_size(name)
        mesh = tz.Mesh([changes.get(n, old.axis_size(n)) for n in old.axis_names], old.axis_names)
    if mesh.size == old.size:
        mesh = tz.Mesh(mesh.shape, mesh.axis_names, old.devices)
    elif old.devices != list(range(old.size)):
        warn(f"The plan's device_ids are for {old.size} devices, so the new mesh has none.")
    return plan.with_mesh(mesh)
