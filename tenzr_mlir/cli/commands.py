"""The commands. Each imports what it needs when it runs, so that --help stays quick."""

import warnings
from functools import partial
from typing import Annotated, cast

import typer

import tenzr_mlir as tz
from tenzr_mlir.cli import outputs, parameters, parsing
from tenzr_mlir.cli.outputs import Outputs
from tenzr_mlir.report.terminal import Terminal, write_json, write_out
from tenzr_mlir.support.errors import TenzrError, TenzrWarning, warn
from tenzr_mlir.support.files import format_suffix
from tenzr_mlir.support.units import as_bytes

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        write_out(f"tenzr-mlir {tz.__version__}\n")
        raise typer.Exit


@app.callback()
def tenzr(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Shard a model after it has been exported.

    Exit status: 0 fine, 1 a comparison or a budget failed, 2 bad input or another failure.
    """


@app.command()
def demo() -> None:
    """Shard a small transformer on eight CPU devices, and compare."""
    from tenzr_mlir.cli.demo import run_demo

    if not run_demo(Terminal()):
        raise typer.Exit(1)


@app.command()
def ls(
    model: parameters.ModelFile,
    plan: parameters.Plan = None,
    mesh: parameters.MeshSizes = None,
    everything: parameters.Everything = False,
    as_json: parameters.Json = False,
    imports: parameters.Imports = None,
) -> None:
    """List arguments, results and scopes, and which rule wins each."""
    from tenzr_mlir.cli.ls import listing_json, print_listing

    parsing.import_modules(imports)
    rules = parsing.optional_plan(plan, mesh)
    program = parsing.load_model(model)
    resolution = tz.resolve(program, rules) if rules else None
    if as_json:
        write_json(listing_json(program, resolution))
    else:
        print_listing(Terminal(), str(model), program, resolution, everything)
    for note in resolution.notes if resolution else ():
        warn(note)


@app.command()
def shard(
    model: parameters.ModelFile,
    plan: parameters.RequiredPlan,
    output: parameters.Output = None,
    mesh: parameters.MeshSizes = None,
    imports: parameters.Imports = None,
    force: parameters.Force = False,
) -> None:
    """Apply a plan. What each rule matched goes to standard error."""
    from tenzr_mlir.cli.shard import print_summary

    files = Outputs(model, [plan, *parsing.import_modules(imports)], force)
    files.add_model(output)
    rules, source = parsing.load_plan(plan, mesh), parsing.open_model(model)
    replaces = rules.existing == "replace"
    files.check_replaced_model(
        output, source, lambda: "shardings" if replaces and source.mesh else None
    )
    sharded = tz.shard(source, rules)
    outputs.write_model(sharded, output)
    assert sharded.resolution is not None
    print_summary(Terminal(stderr=True), sharded.resolution)


@app.command()
def check(
    model: parameters.ModelFile,
    plan: parameters.Plan = None,
    against: parameters.Sharded = None,
    mesh: parameters.MeshSizes = None,
    inputs: parameters.InputFiles = None,
    ignore: parameters.Ignore = None,
    dims: parameters.Dims = None,
    seed: parameters.Seed = 0,
    tolerance: parameters.Tolerance = None,
    as_json: parameters.Json = False,
    imports: parameters.Imports = None,
) -> None:
    """Run a model and its sharded form, and compare. If they differ, exit with 1."""
    from tenzr_mlir.cli.check import check_programs, print_verdicts, verdicts_json

    if (plan is None) == (against is None):
        raise TenzrError("Give either --plan or --against.")
    parsing.import_modules(imports)
    rules, source = parsing.optional_plan(plan, mesh), parsing.load_model(model)
    sharded = parsing.load_model(against) if against else tz.shard(source, cast("tz.Plan", rules))
    report = check_programs(
        source, sharded, inputs or [], ignore or [], parsing.parse_dims(dims), seed, tolerance
    )
    if as_json:
        write_json(verdicts_json(report))
    else:
        print_verdicts(Terminal(), report, len(source.arguments))
    if not report.ok:
        raise typer.Exit(1)


@app.command()
def run(
    model: parameters.ModelFile,
    plan: parameters.Plan = None,
    mesh: parameters.MeshSizes = None,
    inputs: parameters.InputFiles = None,
    ignore: parameters.Ignore = None,
    output: parameters.TensorOutput = None,
    dims: parameters.Dims = None,
    seed: parameters.Seed = 0,
    repeat: parameters.Repeat = None,
    coordinator: parameters.Coordinator = None,
    processes: parameters.Processes = None,
    process_id: parameters.ProcessId = None,
    detect_cluster: parameters.DetectCluster = False,
    timeout: parameters.Timeout = 30,
    imports: parameters.Imports = None,
    force: parameters.Force = False,
) -> None:
    """Run a model, in one process or several. Without accelerators, on virtual CPU devices."""
    from tenzr_mlir.cli.run import check_replaceable, run_program
    from tenzr_mlir.runtime.devices import cluster_of
    from tenzr_mlir.runtime.tensor_files import TENSOR_SUFFIXES

    cluster = cluster_of(coordinator, processes, process_id, detect_cluster, timeout)
    if output is not None:
        format_suffix(output, TENSOR_SUFFIXES)
    read = [plan, *parsing.input_files(inputs), *parsing.import_modules(imports)]
    files = Outputs(model, read, force)
    files.add(output)
    rules, source = parsing.optional_plan(plan, mesh), parsing.open_model(model)
    program = tz.shard(source, rules) if rules else tz.load(source)
    if output and files.must_keep(output):
        check_replaceable(output, program)
    sizes = parsing.parse_dims(dims)
    run_program(program, inputs or [], ignore or [], sizes, seed, output, repeat, cluster)


@app.command()
def explain(
    model: parameters.ModelFile,
    plan: parameters.Plan = None,
    mesh: parameters.MeshSizes = None,
    compiled: parameters.Compiled = False,
    compiler: parameters.Compiler = None,
    hlo: parameters.Hlo = None,
    everything: parameters.Everything = False,
    as_json: parameters.Json = False,
    html: parameters.Html = None,
    against: parameters.Baseline = None,
    memory_limit: parameters.MemoryLimit = None,
    wire_limit: parameters.WireLimit = None,
    replicated_limit: parameters.ReplicatedLimit = None,
    redundancy_limit: parameters.RedundancyLimit = None,
    weights: parameters.WeightsPattern = None,
    hardware: parameters.Preset = None,
    flops: parameters.Flops = None,
    bandwidth: parameters.Bandwidth = None,
    latency: parameters.Latency = None,
    dims: parameters.Dims = None,
    imports: parameters.Imports = None,
    force: parameters.Force = False,
) -> None:
    """Show what a sharding costs, and which rule is to blame. Over a limit, exit with 1."""
    from tenzr_mlir.analysis.budget import Budget
    from tenzr_mlir.cli.explain import Display, baseline, is_within, show

    read = [plan, against, parsing.cluster_file(hardware), *parsing.import_modules(imports)]
    files = Outputs(model, read, force)
    files.add(html, outputs.PAGE)
    files.add(hlo, outputs.HLO)
    budget = Budget.of(memory_limit, wire_limit, replicated_limit, redundancy_limit, weights)
    explained = partial(
        tz.explain,
        compiled=compiled or hlo is not None,
        compiler=compiler,
        hardware=parsing.hardware_of(hardware, flops, bandwidth, latency),
        memory_limit=memory_limit,
        dims=parsing.parse_dims(dims),
    )
    rules, source = parsing.optional_plan(plan, mesh), parsing.load_model(model)
    before = baseline(against, source, mesh, explained) if against else None
    report = explained(tz.shard(source, rules) if rules else source, hlo=hlo)
    show(report, before, Display(as_json, everything, html))
    if not is_within(budget, report):
        raise typer.Exit(1)


@app.command()
def auto(
    model: parameters.ModelFile,
    mesh: parameters.MeshToPlan = None,
    plan: parameters.Pinned = None,
    args_from: parameters.ArgsFrom = None,
    arguments_only: parameters.ArgumentsOnly = False,
    output: parameters.PlanOutput = None,
    microbatches: parameters.MicrobatchCount = None,
    batch_args: parameters.BatchArgs = None,
    memory_limit: parameters.MemoryLimit = None,
    compiler: parameters.Compiler = None,
    hardware: parameters.Preset = None,
    flops: parameters.Flops = None,
    bandwidth: parameters.Bandwidth = None,
    latency: parameters.Latency = None,
    dims: parameters.Dims = None,
    imports: parameters.Imports = None,
    force: parameters.Force = False,
) -> None:
    """Find a plan. Progress goes to standard error."""
    read = [plan, args_from, parsing.cluster_file(hardware), *parsing.import_modules(imports)]
    Outputs(model, read, force).add_plan(output)
    pinned, shared = (tz.Plan.load(each) if each else None for each in (plan, args_from))
    devices = parsing.mesh_to_plan(mesh, plan or args_from)
    machine = parsing.hardware_of(hardware, flops, bandwidth, latency)
    say, sizes = Terminal(stderr=True).say, parsing.parse_dims(dims)
    found = tz.autoshard(
        *(parsing.open_model(model), devices, memory_limit, machine, pinned),
        dims=sizes,
        progress=say,
        compiler=compiler,
        arguments_only=arguments_only,
        args_from=shared,
        microbatches=microbatches,
        batch_args=batch_args,
    )
    outputs.write_plan(found, output)


@app.command("plan")
def read_plan(
    model: parameters.ModelFile,
    output: parameters.PlanOutput = None,
    imports: parameters.Imports = None,
    force: parameters.Force = False,
) -> None:
    """Read the plan back out of a sharded model."""
    Outputs(model, parsing.import_modules(imports), force).add_plan(output)
    outputs.write_plan(tz.extract_plan(parsing.open_model(model)), output)


@app.command()
def lift(
    model: parameters.ModelFile,
    output: parameters.RequiredOutput,
    weights: parameters.WeightsFile,
    min_bytes: parameters.MinBytes = "1MiB",
    imports: parameters.Imports = None,
    force: parameters.Force = False,
) -> None:
    """Turn large constants into arguments that a plan can shard."""
    from tenzr_mlir.cli.lift import lift_file

    files = Outputs(model, parsing.import_modules(imports), force)
    files.add_model(output)
    files.add(weights)
    lift_file(model, output, weights, as_bytes(min_bytes, "--min-bytes"), files)


@app.command()
def convert(
    model: parameters.ModelFile,
    to: parameters.Annotations,
    output: parameters.Output = None,
    mesh: parameters.MeshForShardy = None,
    imports: parameters.Imports = None,
    force: parameters.Force = False,
) -> None:
    """Rewrite the shardings between GSPMD and Shardy."""
    files = Outputs(model, parsing.import_modules(imports), force)
    files.add_model(output)
    if to == "gspmd" and (mesh is not None or (output and output.suffix.lower() == ".jaxexport")):
        raise TenzrError("GSPMD has no mesh, and no place in a .jaxexport: write .mlir or .mlirbc.")
    program = parsing.load_model(model)
    files.check_replaced_model(
        output, program, lambda: "mesh" if to == "gspmd" and program.mesh else None
    )
    sizes = None if mesh is None else parsing.parse_sizes(mesh)
    outputs.write_model(program.to_gspmd() if to == "gspmd" else program.to_shardy(sizes), output)


def run_command() -> int:
    """Runs the command that `sys.argv` names, and returns or exits with its status."""
    stderr = Terminal(stderr=True)
    warnings.simplefilter("always", TenzrWarning)
    warnings.showwarning = lambda message, *_, **__: stderr.say(str(message), "yellow", "warning")
    try:
        app(prog_name="tenzr")
    except TenzrError as error:
        stderr.say(str(error), "bold red", "error")
        return 2
    return 0
