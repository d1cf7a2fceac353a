"""The speed and memory of sharding, listing and running, as ratios taken side by side.

PYTHONPATH=examples python benchmarks/speed.py [SECTION ...]

It prints Markdown. The sections are floor, profile, scaling, memory, startup and running.

The floor is jaxlib deserializing, verifying and serializing the same module. Each time is the least
of several turns, with the caches emptied first. CPU devices share the cores, so the times of
running follow the total work, and say nothing of an accelerator's.
"""

import contextlib
import dataclasses
import functools
import gc
import io
import os
import pkgutil
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import transformer
from against_source import EXAMPLES, compile_source
from reporting import own_peak_bytes, table

import tenzr_mlir as tz
from tenzr_mlir.cli.ls import print_listing, structure_to_list
from tenzr_mlir.ir import propagation
from tenzr_mlir.ir.ops import nested_ops
from tenzr_mlir.ir.serialization import into_portable, read_module
from tenzr_mlir.plan.plan import revised
from tenzr_mlir.report.terminal import Terminal

LAYERS = {4: 15, 41: 7, 413: 3}
"""For about 1,000, 10,000 and 100,000 ops, and how many times each is timed."""
MESH = {"data": 2, "model": 4}
WITH_OUTPUTS = '`scope` and `at = "output"`'
CONSTANTS = 16  # of 64 MiB each
STEPS = {
    "Deserialize, verify, serialize": (
        "api.shard.read_unverified passes.shard.verify api.artifact.Artifact.serialize_alike"
    ),
    "Walk the ops, and look for shardings": "passes.shard.normalize",
    "Read the arguments and results": "api.shard.open_source passes.shard.Model",
    "Match and place them": (
        "plan.match.signature_rules.Placer.__init__ plan.match.signature_rules.Placer.settle"
    ),
    "Write their shardings": "passes.shard.annotate_signature runtime.exporting.make_exported",
    "Look for faults of XLA": "passes.shard.find_guards",
    "Find the values": "plan.match.decide.wins",
    "Count and constrain them": "model.model.Model.occurrences passes.shard.inject_constraints",
}
"""The functions that each step of the profile is made of."""


def forget_names():
    """A user shards a model once, so no run may profit from the one before."""
    for name, module in list(sys.modules.items()):
        if not name.startswith("tenzr_mlir."):
            continue
        for function in vars(module).values():
            is_cached = hasattr(function, "cache_clear") and function.__module__ == name
            if is_cached and "context" not in str(function):
                function.cache_clear()
    gc.collect()


def cpu_seconds(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def least_seconds(preparations, rounds, clock=cpu_seconds):
    """The best of several turns. Each preparation gives the work to time."""
    times = [[] for _ in preparations]
    for _ in range(rounds):
        for prepare, turns in zip(preparations, times, strict=True):
            forget_names()
            turns.append(clock(prepare()))
    return list(map(min, times))


def floor(code):
    module = read_module(code)
    module.operation.verify()
    return into_portable(module)


def shard(exported, plan):
    return tz.shard(exported, plan).to_exported()


def job(work, exported, plan):
    """The plan is read anew, so that its patterns are as a user's are: parsed, and never used."""
    text = plan.dumps()
    return lambda: functools.partial(work, exported, tz.Plan.loads(text))


def plans():
    megatron = tz.Plan.load(EXAMPLES / "megatron.toml")
    by_scope = megatron.values[0]
    by_weight = tz.Rule(op="dot_general", consumes="params/**/up", spec=by_scope.spec)
    return {
        "`scope`": revised(megatron, values=[by_scope]),
        "`consumes`": revised(megatron, values=[by_weight]),
        WITH_OUTPUTS: megatron,
    }


def export_step(layers):
    inputs = transformer.example_inputs(layers, width=8)
    return jax.export.export(jax.jit(transformer.make_step()))(*inputs)


@functools.cache
def train_step(layers):
    """The export, and the time that making it took."""
    made = []

    def prepare():
        jax.clear_caches()
        return lambda: made.append(export_step(layers))

    (seconds,) = least_seconds([prepare], 3 if layers < 100 else 1)
    return made[0], seconds


def count_ops(exported):
    module = read_module(exported.mlir_module_serialized)
    return len(nested_ops(module.operation))


def against_floor():
    def row(layers, rounds):
        exported, exporting = train_step(layers)
        jobs = [job(shard, exported, plan) for plan in plans().values()]
        code = exported.mlir_module_serialized
        least, *times = least_seconds([lambda: lambda: floor(code), *jobs], rounds)
        return (
            f"{count_ops(exported):,}",
            f"{len(exported.in_avals):,}",
            f"{least * 1000:,.0f} ms",
            *(f"{seconds / least:.2f}" for seconds in times),
            f"{exporting / max(times):.1f}",
        )

    columns = ("Ops", "Arguments", "Floor", *plans(), "Export / slowest")
    table(columns, (row(*size) for size in LAYERS.items()))


def step_seconds(work):
    """The time in each of STEPS, and then in none of them."""
    spent = dict.fromkeys(STEPS, 0.0)

    def timed(title, function):
        def call(*args, **kwargs):
            start = time.process_time()
            result = function(*args, **kwargs)
            spent[title] += time.process_time() - start
            return result

        return call

    with contextlib.ExitStack() as patches:
        for title, names in STEPS.items():
            for name in (f"tenzr_mlir.{path}" for path in names.split()):
                patches.enter_context(mock.patch(name, timed(title, pkgutil.resolve_name(name))))
        total = cpu_seconds(work)
    return [*spent.values(), total - sum(spent.values())]


def profile():
    exported, _ = train_step(max(LAYERS))
    (least,) = least_seconds([lambda: lambda: floor(exported.mlir_module_serialized)], 2)
    shard(train_step(min(LAYERS))[0], plans()[WITH_OUTPUTS])  # so that no import is timed
    columns = []
    for plan in plans().values():
        forget_names()
        steps = step_seconds(job(shard, exported, plan)())
        columns.append([f"{seconds / least:.2f}" for seconds in steps])
    table(("Share of the floor", *plans()), zip([*STEPS, "The rest"], *columns, strict=True))


def listing(exported, plan):
    program = tz.load(exported)
    with contextlib.redirect_stdout(io.StringIO()):
        structure = structure_to_list(program, None, plan, False)
        print_listing(Terminal(), "model", program, tz.resolve(program, plan), structure, False)


def explaining(exported, plan):
    text = plan.dumps()

    def prepare():
        sharded = tz.shard(exported, tz.Plan.loads(text))
        return lambda: tz.explain(sharded)

    return prepare


def python_seconds(work):
    """Less the time in native pass pipelines, such as Shardy's propagation."""
    real, native = propagation.passmanager.PassManager, []

    def parse(text):
        run = real.parse(text).run
        return SimpleNamespace(run=lambda module: native.append(cpu_seconds(lambda: run(module))))

    timed = SimpleNamespace(PassManager=SimpleNamespace(parse=parse))
    with mock.patch.object(propagation, "passmanager", timed):
        return cpu_seconds(work) - sum(native)


def many_arguments(count):
    exported = jax.export.export(jax.jit(lambda params: jax.lax.concatenate(params, 0)))(
        [np.zeros((8, 8), np.float32)] * count
    )
    return exported, tz.Plan(MESH, {"params/*": [None, "model"]})


def many_rules(count):
    """Half for arguments and half for values, each with a wildcard."""
    exported, _ = train_step(41)
    slots = [arg.path for arg in tz.load(exported).arguments if len(arg.shape) == 2]
    args = {f"**/{path}": ["data"] for path in slots[: count // 2]}
    names = dict.fromkeys(
        (value.scope, value.op)
        for value in tz.load(exported).values
        if value.phase == "forward" and value.scope and value.shape and "constant" not in value.op
    )
    values = [
        tz.Rule(scope=f"**/{scope}", op=op, nth=0, spec=["?"], optional=True)
        for scope, op in list(names)[: count // 2]
    ]
    assert len(args) + len(values) == count
    return exported, tz.Plan(MESH, args, values=values)


def scaling():
    megatron = tz.Plan.load(EXAMPLES / "megatron.toml")
    split = revised(megatron, microbatches={"count": 2, "args": "tokens"})
    pairs = {
        "Ops, 1,000 to 10,000": (lambda n: (train_step(n)[0], megatron), 4, 41, 3),
        "Ops, 10,000 to 100,000": (lambda n: (train_step(n)[0], megatron), 41, 413, 1),
        "Ops in microbatches, 1,000 to 10,000": (lambda n: (train_step(n)[0], split), 4, 41, 2),
        "Arguments, 1,000 to 10,000": (many_arguments, 1000, 10000, 3),
        "Rules, 100 to 1,000": (many_rules, 100, 1000, 2),
    }

    def row(title, make, few, many, rounds):
        cases = make(few), make(many)
        times = [
            least_seconds([job(shard, *case) for case in cases], max(rounds, 2)),
            least_seconds([job(listing, *case) for case in cases], max(rounds, 2)),
            least_seconds([explaining(*case) for case in cases], rounds, python_seconds),
        ]
        return title, *(f"{large / small:.1f} ({large:.2f} s)" for small, large in times)

    table(("Ten times the", "`shard`", "`ls`", "`explain`"), (row(t, *p) for t, p in pairs.items()))


def write_constants(path):
    random = np.random.default_rng(0)
    weights = [random.random((4096, 4096), np.float32) for _ in range(CONSTANTS)]

    def model(x):
        return functools.reduce(jnp.matmul, weights, x)

    exported = jax.export.export(jax.jit(model))(np.zeros((8, 4096), np.float32))
    Path(path).write_bytes(exported.mlir_module_serialized)


def with_constants(path, task):
    """In a process of its own: print the time and the peak resident size."""
    stub = jax.export.export(jax.jit(jnp.sin))(np.zeros((8, 4096), np.float32))
    plan = tz.Plan(MESH, {"x": ["data"]}, values=[tz.Rule(op="{dot_general,sine}", spec=["data"])])
    shard(stub, plan)
    exported = dataclasses.replace(stub, mlir_module_serialized=Path(path).read_bytes())
    code = exported.mlir_module_serialized
    seconds = cpu_seconds(lambda: floor(code) if task == "floor" else shard(exported, plan))
    print(seconds, own_peak_bytes() / 2**30)


def memory():
    def child(*arguments):
        command = [sys.executable, __file__, *arguments]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout

    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "constants.mlirbc"))
        child("write_constants", path)
        runs = [
            [
                list(map(float, child("with_constants", path, task).split()))
                for task in ("floor", "shard")
            ]
            for _ in range(2)
        ]
    least, ours = np.min(runs, axis=0)
    rows = [
        (title, f"{least[i]:.2f} {unit}", f"{ours[i]:.2f} {unit}", f"{ours[i] / least[i]:.2f}")
        for i, (title, unit) in enumerate([("Time", "s"), ("Peak memory", "GiB")])
    ]
    table(("1 GiB of constants", "Floor", "`shard`", "Ratio"), rows)


def startup():
    def wall_seconds(command):
        start = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        return time.perf_counter() - start

    scripts, inputs = Path(sys.executable).parent, EXAMPLES.parent / "testdata" / "inputs"
    plan = f"-tenzr-shard=plan={inputs / 'two_layers.toml'}"
    commands = {
        '`python -c "import jax"`': [sys.executable, "-c", "import jax"],
        "`tenzr-opt -tenzr-shard` on a small file": [
            scripts / "tenzr-opt",
            inputs / "two_layers.mlir",
            plan,
        ],
        "`tenzr --help`": [scripts / "tenzr", "--help"],
    }
    times = np.min([list(map(wall_seconds, commands.values())) for _ in range(7)], axis=0)

    def imports(command):
        traced = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
        log = subprocess.run(command, capture_output=True, text=True, env=traced).stderr
        names = {line.rpartition("|")[2].strip() for line in log.splitlines()}
        return ", ".join(name for name in ("jax", "jaxlib") if name in names) or "neither"

    rows = (
        (title, f"{seconds:.2f} s", f"{seconds / times[0]:.2f}", imports(command))
        for (title, command), seconds in zip(commands.items(), times, strict=True)
    )
    table(("Command", "Time", "Ratio", "Imports"), rows)


def median_seconds(calls, seconds):
    """Wall time, in turns, for so long in all."""
    times = [[] for _ in calls]
    for call in calls * 2:
        jax.block_until_ready(call())
    turns, end = list(zip(calls, times, strict=True)), time.perf_counter() + seconds
    while time.perf_counter() < end:
        turns.reverse()
        for call, of_call in turns:
            start = time.perf_counter()
            jax.block_until_ready(call())
            of_call.append(time.perf_counter() - start)
    return list(map(statistics.median, times))


def by_recipe(recipe):
    inputs = transformer.example_inputs(width=128, batch=16, length=32)
    plan = tz.Plan.load(EXAMPLES / f"{recipe}.toml")
    return inputs, plan, compile_source(recipe, plan.mesh.to_jax(), *inputs)


def by_sequence():
    """One long sequence. Its 513 tokens cannot be split, but the 512 positions inside can."""
    inputs = transformer.example_inputs(width=128, batch=1, length=512)
    spec = tz.P(None, tuple(MESH))
    rules = [dataclasses.replace(rule, spec=spec) for rule in plans()[WITH_OUTPUTS].values]
    plan = tz.Plan(MESH, {"**": []}, {"**": []}, rules)
    split, whole = (tz.NamedSharding(plan.mesh, s).to_jax() for s in (spec, tz.P()))
    step = transformer.make_step(lambda _, value: jax.lax.with_sharding_constraint(value, split))
    jitted = jax.jit(step, in_shardings=whole, out_shardings=whole)
    return inputs, plan, jitted.lower(*inputs).compile()


def step_times(title, inputs, plan, source):
    exported = jax.export.export(jax.jit(transformer.make_step()))(*inputs)
    shardings = source.input_shardings[0]
    placed = jax.device_put(inputs, shardings)
    program = tz.shard(exported, plan)
    alone = jax.jit(exported.call, in_shardings=shardings, out_shardings=source.output_shardings)
    calls = [functools.partial(step, *placed) for step in (source, program, alone)]
    written, *others = median_seconds(calls, 12)
    return title, f"{written * 1000:.1f} ms", *(f"{seconds / written:.2f}" for seconds in others)


def call_times(count, on_devices):
    def model(params):
        return [param + 1 for param in params]

    params, plan = [np.zeros((8, 8), np.float32)] * count, tz.Plan(MESH, {"**": ["data"]})
    program = tz.shard(jax.export.export(jax.jit(model))(params), plan)
    sharding = tz.NamedSharding(plan.mesh, tz.P("data")).to_jax()
    params = jax.device_put(params, sharding) if on_devices else params
    jitted = jax.jit(model, in_shardings=sharding)
    calls = [functools.partial(call, params) for call in (jitted, program, tz.jit(model, plan))]
    theirs, *ours = median_seconds(calls, 6)
    inputs = f"{count} {'on the mesh' if on_devices else 'from NumPy'}"
    return inputs, f"{theirs * 1e6:,.0f} µs", *(f"{seconds / theirs:.2f}" for seconds in ours)


def running():
    columns = ("Train step", "In the source", "By a plan", "Arguments alone")
    steps = {
        "Megatron": by_recipe("megatron"),
        "FSDP": by_recipe("fsdp"),
        "Sequence split": by_sequence(),
    }
    table(columns, (step_times(title, *step) for title, step in steps.items()))
    cases = [(1, True), (100, True), (100, False)]
    columns = ("Inputs", "Jitted call", "`Program` call", "`tz.jit` call")
    table(columns, (call_times(*case) for case in cases))


SECTIONS = {
    "floor": against_floor,
    "profile": profile,
    "scaling": scaling,
    "memory": memory,
    "startup": startup,
    "running": running,
}
CHILDREN = {"write_constants": write_constants, "with_constants": with_constants}

if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    warnings.simplefilter("ignore", tz.TenzrWarning)
    if (first := "".join(sys.argv[1:2])) in CHILDREN:
        CHILDREN[first](*sys.argv[2:])
    else:
        print(f"jax {jax.__version__}, Python {sys.version.split()[0]}, {os.cpu_count()} cores\n")
        for section in sys.argv[1:] or SECTIONS:
            SECTIONS[section]()
