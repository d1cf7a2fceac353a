"""How many of which chip: the best plan for each hardware and each number of devices."""

import itertools
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

from tenzr_mlir.analysis.plan_records import SweepResult, SweepRow
from tenzr_mlir.analysis.throughput import per_second, step_size
from tenzr_mlir.api.model_to_plan import ModelToPlan, Target
from tenzr_mlir.api.plan_summary import finished_plan
from tenzr_mlir.api.plan_verdicts import seconds_by_kind
from tenzr_mlir.api.planning import Outcome, Problem
from tenzr_mlir.cost.hardware import Hardware, as_hardware, chip_of
from tenzr_mlir.model.types import describe_bytes
from tenzr_mlir.planner.scoreboard import memory_needed
from tenzr_mlir.report.saving import save_by_suffix
from tenzr_mlir.report.sweep import sweep_text
from tenzr_mlir.report.words import describe_seconds
from tenzr_mlir.sharding.coercion import is_integer
from tenzr_mlir.support.errors import TenzrError, plural, quote, warn
from tenzr_mlir.support.files import PathLike
from tenzr_mlir.xla.platforms import Compiler

VERSION = 1


@dataclass(frozen=True, repr=False)
class Sweep(SweepResult):
    """What `sweep` found. It prints as a table, and shows as a page with plots in a notebook.

    Attributes:
        name: The model's.
        rows: One for each hardware and number of devices, in the order in which those were given.
        hardware: The machine behind each name in the rows.
        compiled: Whether a compiler checked the plans. If not, all figures are the estimate's.
    """

    def to_dict(self) -> dict[str, Any]:
        """Returns the rows and the format's version, as data that JSON can hold. A plan is TOML."""
        rows = [
            {field.name: getattr(row, field.name) for field in fields(row)}
            | {"plan": row.plan and row.plan.dumps()}
            for row in self.rows
        ]
        return {"version": VERSION, "name": self.name, "compiled": self.compiled, "rows": rows}

    def to_html(self) -> str:
        """Returns one HTML page that needs no network, with the throughput plotted."""
        from tenzr_mlir.report.html.sweep import sweep_page

        return sweep_page(self)

    def save(self, path: PathLike) -> None:
        """Writes the sweep atomically: as data to a .json file, or as a page to an .html file."""
        save_by_suffix(self, path)

    def __repr__(self) -> str:
        return sweep_text(self)

    def _repr_html_(self) -> str:
        from tenzr_mlir.report.html.frame import in_notebook

        return in_notebook(self.to_html(), "tenzr sweep")


def sweep(
    source: Any,
    devices: int | Iterable[int],
    hardware: Hardware | str | Iterable[Hardware | str] | None = None,
    *,
    memory_limit: int | str | None = None,
    dims: Mapping[str, int] | None = None,
    progress: Callable[[str], None] | None = None,
    compiler: Compiler = "none",
    microbatches: int | None = None,
    batch_args: str | None = None,
    strategy: Mapping[str, int] | Literal["search"] | None = None,
    remat: bool = True,
    offload: bool = True,
) -> Sweep:
    """Finds the best plan for each hardware and number of devices, or says why nothing fits.

    The model is analysed once, and its batch is the same in every row. The other options are those
    of `autoshard`, and hold for every row. Degrees that one row cannot have are that row's reason.
    The more rows there are, the fewer plans each estimates, so `autoshard` may do a little better.

    Args:
        source: Anything that `shard` takes.
        devices: The numbers of devices.
        hardware: One machine or several, each a Hardware, a preset's name, or a cluster's file.
        progress: A function that is given a line of text as each row is done.
        compiler: By default the estimate counts time and memory, since a compile takes many times
            as long. With "gpu", plans also fit that lack only the estimate's larger margin.
    """
    say = progress or (lambda _: None)
    counts = _checked_counts(devices)
    machines = _by_name(named_after_file(as_hardware(given), given) for given in _as_list(hardware))
    if not machines:
        raise TenzrError('hardware is empty. Give at least one, such as "h100".')
    targets = {name: Target.of(machines[name], memory_limit, compiler) for name in machines}
    model = ModelToPlan(
        source,
        dims=dims,
        microbatches=microbatches,
        batch_args=batch_args,
        remat=remat,
        offload=offload,
        searches=len(targets) * len(counts),
    )
    rows, refusals, caveats = [], [], dict[str, None]()
    for name, target in targets.items():
        for count in counts:
            row = SweepRow(name, count, target.limit)
            try:
                problem = model.problem(count, target, strategy, lambda _: None)
                row, notes = _best_row(row, model, problem)
                caveats |= dict.fromkeys(notes)
            except TenzrError as refusal:
                refusals.append(refusal)
                row = replace(row, reason=" ".join(str(refusal).split()))
            rows.append(row)
            if len(refusals) < len(rows):  # else it may yet turn out to be the input that is bad
                say(f"[{len(rows)}/{len(targets) * len(counts)}] {_describe(row)}")
    if len(refusals) == len(rows):
        raise refusals[0]
    for caveat in caveats:
        warn(caveat)
    is_compiled = any(target.backend for target in targets.values())
    return Sweep(model.name, tuple(rows), machines, is_compiled)


def _best_row(row: SweepRow, model: ModelToPlan, problem: Problem) -> tuple[SweepRow, list[str]]:
    """Fills the row in, and returns it with the plan's caveats."""
    leanest = problem.stages[-1]
    if leanest.least_devices > row.devices:  # no search can help, and it would take seconds
        share = describe_bytes(leanest.argument_bytes // row.devices)
        offloaded = f", with {leanest.host_state} in host memory" if leanest.on_host else ""
        reason = f"The arguments alone take {share} a device{offloaded}. {_describe_limit(row)}"
        return replace(row, reason=reason), []
    outcome = problem.solve(lambda _: None)
    if not outcome.fits:
        return replace(row, reason=f"{_describe_smallest(outcome)} {_describe_limit(row)}"), []
    _, planning, _, chosen = outcome
    assert chosen.verdict is not None
    hardware, seconds = planning.scorer.hardware, chosen.seconds
    size, caveats = step_size(planning.step.structure, chosen.plan), model.caveats(outcome)
    filled = replace(
        row,
        strategy=planning.describe(chosen.description),
        step_seconds=seconds,
        seconds_by_kind=seconds_by_kind(chosen, hardware),
        tokens_per_second=per_second(size.tokens, seconds),
        examples_per_second=per_second(size.examples, seconds),
        share_of_peak_flops=chosen.estimated.flops / chip_of(hardware).flops / (seconds or 1),
        peak_bytes=chosen.verdict.footprint.memory.peak,
        plan=finished_plan(outcome, model.pins, caveats),
    )
    return filled, caveats


def _describe_smallest(outcome: Outcome) -> str:
    assert outcome.chosen.verdict is not None
    footprint = outcome.chosen.verdict.footprint
    memory, needed = footprint.memory, memory_needed(footprint)
    parts = {
        "of arguments and results": memory.peak - memory.temporaries,
        "of temporaries": memory.temporaries,
        "of margin": needed - memory.peak,
    }
    listed = ", ".join(f"{describe_bytes(size)} {part}" for part, size in parts.items() if size)
    name = outcome.planning.describe(outcome.chosen.name)
    return f"The leanest plan ({name}) needs {describe_bytes(needed)} a device: {listed}."


def _describe_limit(row: SweepRow) -> str:
    assert row.memory_limit is not None
    return f"The limit is {describe_bytes(row.memory_limit)}."


def _describe(row: SweepRow) -> str:
    where = f"{row.hardware}, {plural(row.devices, 'device')}"
    if row.step_seconds is None:
        return f"{where}: nothing fits."
    return f"{where}: {describe_seconds(row.step_seconds)} a step."


def _as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def _checked_counts(devices: object) -> list[int]:
    counts = _as_list(devices)
    if (
        isinstance(devices, Mapping)
        or not counts
        or not all(is_integer(n) and n > 0 for n in counts)
    ):
        raise TenzrError(
            f"devices lists numbers of 1 or more, such as 8, 16; not {quote(devices)}."
        )
    return list(dict.fromkeys(map(int, counts)))


def named_after_file(hardware: Hardware, given: object) -> Hardware:
    """A cluster's file that gives no name lends its own, or it would read as its preset."""
    is_file = isinstance(given, str | os.PathLike) and Path(given).suffix.lower() == ".toml"
    if is_file and hardware.name == hardware.chip:
        return replace(hardware, name=Path(str(given)).stem)
    return hardware


def _by_name(machines: Iterable[Hardware]) -> dict[str, Hardware]:
    """Drops repeats, and numbers the machines that differ but have one name."""
    named: dict[str, Hardware] = {}
    for hardware in dict.fromkeys(machines):
        stem = hardware.name or hardware.chip or "hardware"
        names = (stem if number == 1 else f"{stem} #{number}" for number in itertools.count(1))
        named[next(name for name in names if name not in named)] = hardware
    return named
