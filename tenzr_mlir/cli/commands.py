"""The commands. Each imports what it needs when it runs, so that --help stays quick."""

import warnings
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, Literal

import typer
from typer import Option
from typer.core import TyperGroup

import tenzr_mlir as tz
from tenzr_mlir.cli import options, outputs, parsing
from tenzr_mlir.cli.options import option
from tenzr_mlir.cli.outputs import Outputs
from tenzr_mlir.report.terminal import Terminal, write_json, write_out
from tenzr_mlir.support.errors import TenzrError, TenzrWarning, warn
from tenzr_mlir.support.files import format_suffix, write_file
from tenzr_mlir.support.units import as_bytes


class _Commands(TyperGroup):
    def invoke(self, context: Any) -> Any:
        try:
            return super().invoke(context)
        except (EOFError, BrokenPipeError) as error:
            # Typer would exit with 1, the status of a failed comparison.
            raise TenzrError(f"A file or a pipe ended too early: {error!r}.") from error


app = typer.Typer(
    cls=_Commands,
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
    version: bool = Option(False, "--version", callback=_print_version, help="Print the version."),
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
    model: Path = options.MODEL,
    plan: Path | None = options.PLAN,
    mesh: str | None = options.MESH,
    everything: bool = options.ALL,
    as_json: bool = options.JSON,
    imports: list[str] = options.IMPORTS,
    batch: str | None = options.BATCH,
) -> None:
    """Show a step's structure, its arguments, results and scopes, and which rule wins each."""
    from tenzr_mlir.cli.ls import listing_json, print_listing, structure_to_list

    parsing.import_modules(imports)
    rules = parsing.optional_plan(plan, mesh)
    program = parsing.load_model(model)
    resolution = tz.resolve(program, rules) if rules else None
    structure = structure_to_list(program, batch, rules, everything)
    if as_json:
        write_json(listing_json(program, resolution, structure))
    else:
        print_listing(Terminal(), str(model), program, resolution, structure, everything)
    if resolution:
        for note in resolution.notes:
            warn(note)


@app.command()
def shard(
    model: Path = options.MODEL,
    plan: Path = option("PLAN", "A plan in TOML.", "--plan", default=...),
    output: Path | None = options.MODEL_OUTPUT,
    mesh: str | None = options.MESH,
    imports: list[str] = options.IMPORTS,
    force: bool = options.FORCE,
) -> None:
    """Apply a plan. What each rule matched goes to standard error."""
    from tenzr_mlir.cli.shard import print_summary

    files = Outputs(model, [plan, *parsing.import_modules(imports)], force)
    files.add_model(output)
    rules = parsing.load_plan(plan, mesh)
    source = parsing.open_model(model)
    replaces = rules.existing == "replace"
    files.check_replaced_model(
        output, source, lambda: "shardings" if replaces and source.mesh else None
    )
    sharded = tz.shard(source, rules)
    outputs.write_model(sharded, output)
    print_summary(Terminal(stderr=True), sharded)


@app.command()
def check(
    model: Path = options.MODEL,
    plan: Path | None = options.PLAN,
    against: Path | None = option("SHARDED", "The file that will ship."),
    mesh: str | None = options.MESH,
    inputs: list[str] = options.INPUTS,
    ignore: list[str] = options.IGNORE,
    dims: list[str] = options.DIMS,
    seed: int = options.SEED,
    tolerance: float | None = option("ERROR", "By default it follows the dtype.", min=0),
    as_json: bool = options.JSON,
    imports: list[str] = options.IMPORTS,
) -> None:
    """Run a model and its sharded form, and compare. If they differ, exit with 1."""
    from tenzr_mlir.cli.check import print_verdicts, verdicts_json
    from tenzr_mlir.cli.run import with_devices

    if (plan is None) == (against is None):
        raise TenzrError("Give either --plan or --against.")
    parsing.import_modules(imports)
    rules = parsing.optional_plan(plan, mesh)
    source = parsing.load_model(model)
    sharded = parsing.load_model(against) if against else _apply(rules, source)
    sizes = parsing.parse_dims(dims)
    source, sharded = with_devices(source, sharded)
    report = tz.check(
        source, sharded, inputs, dims=sizes, seed=seed, tolerance=tolerance, ignore=ignore
    )
    if as_json:
        write_json(verdicts_json(report))
    else:
        print_verdicts(Terminal(), report, len(source.arguments))
    if not report.ok:
        raise typer.Exit(1)


@app.command()
def run(
    model: Path = options.MODEL,
    plan: Path | None = options.PLAN,
    mesh: str | None = options.MESH,
    inputs: list[str] = options.INPUTS,
    ignore: list[str] = options.IGNORE,
    output: Path | None = option(
        "FILE", ".npz or .safetensors. Without it, each result's mean is printed.", *options.OUT
    ),
    dims: list[str] = options.DIMS,
    seed: int = options.SEED,
    repeat: int | None = option("N", "Time N steps, and the compile.", min=1),
    coordinator: str | None = option("HOST:PORT", "Where process 0 listens."),
    processes: int | None = option("N", "How many there are.", min=1),
    process_id: int | None = option("N", "Which of them this is.", min=0),
    detect_cluster: bool = Option(
        False, "--detect-cluster", help="Let JAX find those three itself."
    ),
    timeout: int = option("SECONDS", "Until a silent process is dead.", default=30, min=1),
    imports: list[str] = options.IMPORTS,
    force: bool = options.FORCE,
) -> None:
    """Run a model, in one process or several. Without accelerators, on virtual CPU devices."""
    from tenzr_mlir.cli.run import check_replaceable, read_inputs, run_program
    from tenzr_mlir.runtime.devices import cluster_of
    from tenzr_mlir.runtime.tensor_files import TENSOR_SUFFIXES

    cluster = cluster_of(coordinator, processes, process_id, detect_cluster, timeout)
    if output:
        format_suffix(output, TENSOR_SUFFIXES)
    read = [plan, *parsing.input_files(inputs), *parsing.import_modules(imports)]
    files = Outputs(model, read, force)
    files.add(output)
    rules = parsing.optional_plan(plan, mesh)
    program = _apply(rules, parsing.open_model(model))
    if output and files.must_keep(output):
        check_replaceable(output, program, files)
    feed = read_inputs(program, inputs, ignore, parsing.parse_dims(dims))
    run_program(program, feed, seed, output, repeat, cluster)


@app.command()
def explain(
    model: Path = options.MODEL,
    plan: Path | None = options.PLAN,
    mesh: str | None = options.MESH,
    compiled: bool = Option(False, "--compiled", help="Ask XLA itself, in place of the estimate."),
    compiler: Literal["gpu", "cpu", "none"] | None = options.COMPILER,
    hlo: Path | None = option("FILE", "Compile, and keep the compiled module."),
    everything: bool = options.ALL,
    as_json: bool = options.JSON,
    html: Path | None = option("FILE", "Also write a page."),
    against: Path | None = option(
        "FILE", "Show what differs from a plan (.toml) or a saved --json report."
    ),
    memory_limit: str | None = options.MEMORY_LIMIT,
    wire_limit: str | None = option("SIZE", "Of one device's wire bytes, such as 2GB."),
    replicated_limit: str | None = option("SHARE", "Of the weights' bytes, such as 10%."),
    redundancy_limit: str | None = option("RATIO", "Of the weights' copies, such as 1.1."),
    weights: str | None = option("PATTERN", "The arguments that are weights."),
    hardware: str | None = options.HARDWARE,
    flops: float | None = options.FLOPS,
    bandwidth: str | None = options.BANDWIDTH,
    latency: float | None = options.LATENCY,
    dims: list[str] = options.DIMS,
    imports: list[str] = options.IMPORTS,
    force: bool = options.FORCE,
) -> None:
    """Show what a sharding costs, and which rule is to blame. Over a limit, exit with 1."""
    from tenzr_mlir.analysis.budget import Budget
    from tenzr_mlir.analysis.json_record import VERSION
    from tenzr_mlir.report.diff import print_changes
    from tenzr_mlir.report.text import print_summary

    read = [plan, against, parsing.cluster_file(hardware), *parsing.import_modules(imports)]
    files = Outputs(model, read, force)
    files.add(html, outputs.PAGE)
    files.add(hlo, outputs.HLO)
    budget = Budget(memory_limit, wire_limit, replicated_limit, redundancy_limit, weights)
    report_of = partial(
        tz.explain,
        compiled=compiled or hlo is not None,
        compiler=compiler,
        hardware=parsing.hardware_of(hardware, flops, bandwidth, latency),
        memory_limit=memory_limit,
        dims=parsing.parse_dims(dims),
    )
    rules = parsing.optional_plan(plan, mesh)
    source = parsing.load_model(model)
    before = None
    if against and against.suffix.lower() == ".toml":
        before = report_of(tz.shard(source, parsing.load_plan(against, mesh)))
    elif against:
        before = tz.Report.load(against)
    report = report_of(_apply(rules, source), hlo=hlo)

    if html:
        write_file(html, report.to_html().encode())
    if before and as_json:
        write_json({"version": VERSION, "changes": list(map(asdict, report.changes_from(before)))})
    elif before:
        print_changes(Terminal(), before, report)
    elif as_json:
        write_json(report.to_dict())
    else:
        print_summary(Terminal(), report, everything)
    overruns = list(budget.overruns(report))
    for overrun in overruns:
        Terminal(stderr=True).say(overrun, "bold red", "over budget")
    if overruns:
        raise typer.Exit(1)


@app.command()
def auto(
    model: Path = options.MODEL,
    mesh: str | None = option(
        "AXIS=SIZE,...", "The mesh; or a number of devices, to choose its shape."
    ),
    strategy: str | None = options.STRATEGY,
    plan: Path | None = option("PINNED", "Rules to plan around."),
    args_from: Path | None = option("PLAN", "Pin those of its argument rules that apply here."),
    arguments_only: bool = Option(False, "--arguments-only", help="Write no rules for values."),
    output: Path | None = options.PLAN_OUTPUT,
    html: Path | None = option("FILE", "Also write a page of the plans, and why each lost."),
    measure: int | None = option("N", "Run the N best plans here, and take the fastest.", min=1),
    microbatches: int | None = options.MICROBATCHES,
    no_remat: bool = options.NO_REMAT,
    no_offload: bool = options.NO_OFFLOAD,
    batch_args: str | None = options.BATCH,
    memory_limit: str | None = options.MEMORY_LIMIT,
    compiler: Literal["gpu", "cpu", "none"] | None = options.COMPILER,
    hardware: str | None = options.HARDWARE,
    flops: float | None = options.FLOPS,
    bandwidth: str | None = options.BANDWIDTH,
    latency: float | None = options.LATENCY,
    dims: list[str] = options.DIMS,
    imports: list[str] = options.IMPORTS,
    force: bool = options.FORCE,
) -> None:
    """Find a plan. Progress goes to standard error."""
    read = [plan, args_from, parsing.cluster_file(hardware), *parsing.import_modules(imports)]
    files = Outputs(model, read, force)
    files.add_plan(output)
    files.add(html, outputs.PAGE)
    pinned = tz.Plan.load(plan) if plan else None
    shared = tz.Plan.load(args_from) if args_from else None
    devices = parsing.mesh_to_plan(mesh, pinned or shared)
    machine = parsing.hardware_of(hardware, flops, bandwidth, latency)
    found = tz.autoshard(
        parsing.open_model(model),
        devices,
        memory_limit,
        machine,
        pinned,
        dims=parsing.parse_dims(dims),
        progress=Terminal(stderr=True).say,
        compiler=compiler,
        arguments_only=arguments_only,
        args_from=shared,
        microbatches=microbatches,
        batch_args=batch_args,
        strategy=parsing.parse_strategy(strategy),
        remat=not no_remat,
        offload=not no_offload,
        measure=measure,
        html=html,
    )
    outputs.write_plan(found, output)


@app.command()
def sweep(
    model: Path = options.MODEL,
    devices: str = option("N,...", "The numbers of devices, such as 8,16,32.", default=...),
    hardware: str | None = option("NAME,...", "Presets or clusters' files, such as h100,b200."),
    as_json: bool = options.JSON,
    html: Path | None = option("FILE", "Also write a page, with the throughput plotted."),
    strategy: str | None = options.STRATEGY,
    microbatches: int | None = options.MICROBATCHES,
    no_remat: bool = options.NO_REMAT,
    no_offload: bool = options.NO_OFFLOAD,
    batch_args: str | None = options.BATCH,
    memory_limit: str | None = options.MEMORY_LIMIT,
    compiler: Literal["gpu", "cpu", "none"] = Option(
        "none", help="Which of XLA's compilers checks each row. With none, the estimate is used."
    ),
    flops: float | None = options.FLOPS,
    bandwidth: str | None = options.BANDWIDTH,
    latency: float | None = options.LATENCY,
    dims: list[str] = options.DIMS,
    imports: list[str] = options.IMPORTS,
    force: bool = options.FORCE,
) -> None:
    """Find the best plan for each hardware and number of devices, to choose a cluster."""
    from tenzr_mlir.api.sweep import named_after_file
    from tenzr_mlir.report.sweep import sweep_text

    names = [None] if hardware is None else [name.strip() for name in hardware.split(",")]
    read = [*map(parsing.cluster_file, names), *parsing.import_modules(imports)]
    Outputs(model, read, force).add(html, outputs.PAGE)
    counts = parsing.parse_devices(devices)
    machines = [parsing.hardware_of(name, flops, bandwidth, latency) for name in names]
    found = tz.sweep(
        parsing.open_model(model),
        counts,
        list(map(named_after_file, machines, names)),
        memory_limit=memory_limit,
        dims=parsing.parse_dims(dims),
        progress=Terminal(stderr=True).say,
        compiler=compiler,
        microbatches=microbatches,
        batch_args=batch_args,
        strategy=parsing.parse_strategy(strategy),
        remat=not no_remat,
        offload=not no_offload,
    )
    if html:
        write_file(html, found.to_html().encode())
    if as_json:
        write_json(found.to_dict())
    else:
        Terminal().say(sweep_text(found, Terminal().width))


@app.command("plan")
def read_plan(
    model: Path = options.MODEL,
    output: Path | None = options.PLAN_OUTPUT,
    imports: list[str] = options.IMPORTS,
    force: bool = options.FORCE,
) -> None:
    """Read the plan back out of a sharded model."""
    Outputs(model, parsing.import_modules(imports), force).add_plan(output)
    outputs.write_plan(tz.extract_plan(parsing.open_model(model)), output)


@app.command()
def lift(
    model: Path = options.MODEL,
    output: Path = option("OUT", ".jaxexport, .mlir, .mlirbc or .bc.", *options.OUT, default=...),
    weights: Path = option("FILE", "The values, as safetensors or .npz.", default=...),
    min_bytes: str = option("SIZE", "Smaller constants stay.", default="1MiB"),
    imports: list[str] = options.IMPORTS,
    force: bool = options.FORCE,
) -> None:
    """Turn large constants into arguments that a plan can shard."""
    from tenzr_mlir.cli.lift import lift_file

    files = Outputs(model, parsing.import_modules(imports), force)
    files.add_model(output)
    files.add(weights)
    lift_file(model, output, weights, as_bytes(min_bytes, "--min-bytes"), files)


@app.command()
def convert(
    model: Path = options.MODEL,
    to: Literal["shardy", "gspmd"] = Option(..., help="Which annotations."),
    output: Path | None = options.MODEL_OUTPUT,
    mesh: str | None = option("AXIS=SIZE,...", "The mesh for Shardy. Inferred by default."),
    imports: list[str] = options.IMPORTS,
    force: bool = options.FORCE,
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
    sizes = None if mesh is None else parsing.parse_mesh(mesh)
    outputs.write_model(program.to_gspmd() if to == "gspmd" else program.to_shardy(sizes), output)


def _apply(plan: "tz.Plan | None", source: "tz.Program") -> "tz.Program":
    return tz.shard(source, plan) if plan else tz.load(source)


def run_command(arguments: Sequence[str]) -> int:
    """Runs a command line, and returns or exits with its status."""
    stderr = Terminal(stderr=True)
    warnings.simplefilter("always", TenzrWarning)
    warnings.showwarning = lambda message, *_, **__: stderr.say(str(message), "yellow", "warning")
    try:
        app(arguments, prog_name="tenzr")
    except TenzrError as error:
        stderr.say(str(error), "bold red", "error")
        return 2
    return 0
