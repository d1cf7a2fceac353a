"""Turns a command's options into what they name: modules, models, plans, meshes and hardware."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, TypeVar

import tenzr_mlir as tz
from tenzr_mlir.cost.hardware import Hardware, adjusted, as_hardware
from tenzr_mlir.support.errors import TenzrError, located, quote, warn
from tenzr_mlir.support.files import is_same_file
from tenzr_mlir.support.units import parse_count

Number = TypeVar("Number", int, float)


def import_modules(names: list[str]) -> list[Path]:
    """Imports each `--import`, which names a module or a .py file, and returns their files."""
    if names:
        sys.path.append(str(Path.cwd()))
    files = []
    for name in names:
        path = Path(name)
        is_file = path.suffix == ".py"
        if is_file:
            sys.path.insert(0, str(path.parent.absolute()))
        try:
            module = importlib.import_module(path.stem if is_file else name)
        except Exception as error:  # the user's code can raise anything
            raise TenzrError(f"--import {name}: {type(error).__name__}: {error}") from error
        imported = getattr(module, "__file__", None)
        if is_file and not (imported and is_same_file(imported, path)):
            raise TenzrError(f"--import {name}: the name {path.stem} leads to {module!r} instead.")
        if imported:
            files.append(Path(imported))
    return files


def open_model(path: Path) -> tz.Program:
    """Unlike `load_model`, saves a parse for a command that parses and checks the model anyway."""
    from tenzr_mlir.api.load import open_file

    return tz.Program(open_file(path, strict=True))


def load_model(path: Path) -> tz.Program:
    return tz.load(open_model(path))


def cluster_file(hardware: str | None) -> Path | None:
    """Returns the file that `--hardware` names, or None for a preset."""
    return Path(hardware) if hardware and hardware.lower().endswith(".toml") else None


def input_files(inputs: list[str]) -> list[Path | None]:
    """Returns every file behind `--inputs`, with the shards and the index of each checkpoint."""
    from tenzr_mlir.runtime.checkpoints import find_checkpoint

    checkpoints = map(find_checkpoint, inputs)
    return [file for found in checkpoints for file in (found.index_file, *found.files)]


def parse_dims(entries: list[str]) -> dict[str, int]:
    return _pairs(",".join(entries), "--dim", "NAME=SIZE", parse_count) if entries else {}


def parse_mesh(text: str) -> dict[str, int]:
    return _pairs(text, "--mesh", "AXIS=SIZE", parse_count)


def parse_devices(text: str) -> list[int]:
    with located("--devices"):
        return [parse_count(entry.strip()) for entry in text.split(",")]


def parse_strategy(text: str | None) -> dict[str, int] | Literal["search"] | None:
    if text is None:
        return None
    if text.strip() == "search":
        return "search"
    return _pairs(text, "--strategy", "DEGREE=N", parse_count)


def hardware_of(
    preset: str | None, flops: float | None, bandwidth: str | None, latency: float | None
) -> Hardware:
    """Returns the preset with these figures. Without one, they describe hardware by hand."""
    figures: dict[str, Any] = {"flops": flops, "latency": latency}
    if bandwidth is not None:
        try:
            figures["bandwidth"] = float(bandwidth)
        except ValueError:
            figures["bandwidth"] = _pairs(bandwidth, "--bandwidth", "a number, or AXIS=RATE", float)
    given = {name: figure for name, figure in figures.items() if figure is not None}
    base = Hardware() if given and preset is None else as_hardware(preset)
    return adjusted(base, **given)


def _pairs(text: str, option: str, form: str, read: Callable[[str], Number]) -> dict[str, Number]:
    """Parses "a=1,b=2". An error names the `option`, and the `form` that an entry should have."""
    pairs: dict[str, Number] = {}
    for entry in text.split(","):
        separator = "=" if "=" in entry else ":"  # as tenzr-opt writes a mesh
        name, _, value = (part.strip() for part in entry.rpartition(separator))
        if name in pairs:
            raise TenzrError(f"{option} gives {quote(name)} twice.")
        with suppress(ValueError):
            pairs[name] = read(value)
        if not name or name not in pairs:
            raise TenzrError(f"{option}: {quote(entry)} is not {form}.")
    return pairs


def optional_plan(path: Path | None, mesh: str | None) -> tz.Plan | None:
    if mesh is not None and path is None:
        raise TenzrError("--mesh changes the sizes of a plan's mesh, so it needs --plan.")
    return load_plan(path, mesh) if path else None


def load_plan(path: Path, mesh: str | None) -> tz.Plan:
    """Loads a plan, and resizes the axes that `--mesh` names."""
    plan = tz.Plan.load(path)
    return plan if mesh is None else plan.with_mesh(_resized(plan.mesh, parse_mesh(mesh)))


def mesh_to_plan(text: str | None, pinned: tz.Plan | None) -> tz.Mesh | dict[str, int] | int:
    """Returns the mesh or the number of devices for `tenzr auto`.

    An axis of the pinned plan keeps its size unless `--mesh` gives another.
    """
    if text is None:
        if pinned is None:
            raise TenzrError("Give a mesh, as --mesh data=2,model=4, or devices, as --mesh 8.")
        return pinned.mesh
    if text.strip().isdecimal():
        return parse_count(text.strip())
    sizes = parse_mesh(text)
    if pinned and all(map(pinned.mesh.has_axis, sizes)):
        return _resized(pinned.mesh, sizes)
    return sizes


def _resized(old: tz.Mesh, sizes: dict[str, int]) -> tz.Mesh:
    shape = [sizes.get(name, old.axis_size(name)) for name in old.axis_names]
    with located("--mesh"):
        for name in sizes:
            old.axis_size(name)  # refuses an unknown axis
        mesh = tz.Mesh(shape, old.axis_names)
    if mesh.size == old.size:
        return tz.Mesh(shape, old.axis_names, old.devices)
    if old.devices != list(range(old.size)):
        warn(f"The plan's device_ids are for {old.size} devices, so the new mesh has none.")
    return mesh
