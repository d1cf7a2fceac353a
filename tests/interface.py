"""The public interface as text, one line for each thing that a user's program can depend on.

python tests/interface.py > testdata/inputs/interface.txt
"""

import inspect
import json
from dataclasses import asdict, fields, is_dataclass
from pathlib import Path

import jax
import typer

import tenzr_mlir as tz
from tenzr_mlir.cli.check import verdicts_json
from tenzr_mlir.cli.commands import app
from tenzr_mlir.cli.ls import listing_json
from tenzr_mlir.opt.command_line import FLAGS
from tenzr_mlir.opt.pipeline import our_passes
from tenzr_mlir.plan.rewrites import Rewrite

INPUTS = Path(__file__).parents[1] / "testdata" / "inputs"
PINNED = INPUTS / "interface.txt"
BY_AXIS = ("axes", "bandwidth")  # their keys are a user's names
BY_PATH = ("batch_dims", "roles", "updates", "gradients")


def interface():
    return [*python_names(), *commands(), *opt_flags(), *json_keys()]


def python_names():
    for module, prefix in ((tz, "tz"), (tz.passes, "tz.passes"), (tz.testing, "tz.testing")):
        for name in module.__all__:
            yield from described(f"{prefix}.{name}", getattr(module, name))
    yield from (f"tz.sharding.{name}" for name in tz.sharding.__all__)


def described(name, thing):
    if inspect.isfunction(thing) or inspect.ismethod(thing):
        yield name + signature(thing)
    elif not inspect.isclass(thing):
        yield name
    elif issubclass(thing, Exception):
        yield f"{name}: {thing.__base__.__name__}"
    elif name.endswith(".P"):
        yield f"{name} = {thing.__name__}"
    else:
        # Only `load` and `shard` make a Program.
        yield name + ("" if thing is tz.Program else signature(thing))
        for member in members(thing):
            yield from described(f"{name}.{member}", getattr(thing, member, None))


def members(kind):
    """Its own, less the fields that its signature already shows."""
    ours = [each for each in kind.__mro__ if each.__module__.startswith("tenzr_mlir")]
    if issubclass(kind, tz.passes.Pass):
        ours = ours[:1]
    if issubclass(kind, Rewrite):  # its methods are for `shard` and the planner
        ours = []
    names = {name for each in ours for name in (*vars(each), *inspect.get_annotations(each))}
    if is_dataclass(kind) and kind.__dataclass_params__.init:
        names -= {each.name for each in fields(kind)}
    return sorted(name for name in names if not name.startswith("_") or name == "__call__")


def signature(function):
    """Without annotations: their text differs between versions of Python."""
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(bare))


def commands():
    root = typer.main.get_command(app)
    named = {f"tenzr {name}": command for name, command in root.commands.items()}
    for name, command in {"tenzr": root, **named}.items():
        yield name
        for each in command.params:
            spelled = " ".join(each.opts) if each.opts[0].startswith("-") else each.metavar
            traits = ["required"] * each.required + ["repeatable"] * each.multiple
            traits += [f"default {each.default}"] * (each.default not in (None, False, [], ...))
            yield f"{name} {spelled}" + (f" ({', '.join(traits)})" if traits else "")


def opt_flags():
    yield from (f"tenzr-opt --{name}" for name in FLAGS)
    for name, kind in our_passes().items():
        options = (f"{each.name.replace('_', '-')}=" for each in fields(kind))
        yield " ".join([f"tenzr-opt --{name}", *sorted(options)])


def json_keys():
    source, plan = tz.load(INPUTS / "two_layers.mlir"), tz.Plan.load(INPUTS / "two_layers.toml")
    sharded = tz.shard(source, plan)
    report = tz.explain(sharded, memory_limit=1)
    changes = report.changes_from(tz.explain(tz.shard(source, tz.Plan(plan.mesh))))
    records = {
        "ls --json": listing_json(sharded, None, sharded.structure()),
        "ls --plan --json": listing_json(source, sharded.resolution, source.structure()),
        "check --json": verdicts_json(tz.check(source, sharded)),
        "explain --json": report.to_dict(),
        "explain --against --json, each change": list(map(asdict, changes)),
        "sweep --json": tz.sweep(source, 2).to_dict(),
        "Resolution.to_dict": sharded.resolution.to_dict(),
    }
    for name, record in records.items():
        yield from dict.fromkeys(keys(f"{name}: ", json.loads(json.dumps(record))))


def keys(path, data):
    if isinstance(data, list):
        for item in data:
            yield from keys(path, item)
    elif isinstance(data, dict):
        yield f"{path}{{{', '.join(sorted(data))}}}"
        for key in sorted(data.keys() - {*BY_AXIS, *BY_PATH}):
            yield from keys(f"{path}{key}.", data[key])


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    print(*interface(), sep="\n")
