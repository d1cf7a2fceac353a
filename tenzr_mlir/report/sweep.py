"""The wording of a sweep, and its tables for the terminal."""

from collections.abc import Iterator, Sequence

from tenzr_mlir.analysis.plan_records import SweepResult, SweepRow
from tenzr_mlir.model.types import describe_bytes
from tenzr_mlir.report.text_width import aligned_by_wrapping, wrapped
from tenzr_mlir.report.words import (
    describe_hardware,
    describe_rate,
    describe_seconds,
    describe_share,
)
from tenzr_mlir.support.grouping import grouped

# A cluster is said to scale while each of its devices does this share of what the best one does.
_SCALES = 0.8


def sweep_text(sweep: SweepResult, width: int = 100) -> str:
    lines = wrapped("", f"{sweep.name}: {describe_method(sweep)}", width)
    for name, rows in by_hardware(sweep).items():
        lines += ["", *wrapped("", describe_machine(sweep, name), width)]
        lines += _table(rows, unit_of(sweep), width)
        lines += wrapped("", describe_scaling(rows, unit_of(sweep)), width)
    return "\n".join(lines)


def by_hardware(sweep: SweepResult) -> dict[str, list[SweepRow]]:
    """Returns each hardware's rows, the fewest devices first."""
    return grouped(sorted(sweep.rows, key=lambda row: row.devices), lambda row: row.hardware)


def unit_of(sweep: SweepResult) -> str:
    """Returns the finest thing that is known to be counted: tokens, examples or steps."""
    fitting = [row for row in sweep.rows if row.step_seconds]
    if fitting and all(row.tokens_per_second for row in fitting):
        return "tokens"
    return "examples" if fitting and all(row.examples_per_second for row in fitting) else "steps"


def throughput(row: SweepRow, unit: str) -> float | None:
    """Returns so many a second. It is None if nothing fits, or if the step takes no time."""
    if not row.step_seconds:
        return None
    rates = {"tokens": row.tokens_per_second, "examples": row.examples_per_second}
    return rates.get(unit, 1 / row.step_seconds)


def describe_method(sweep: SweepResult) -> str:
    source = "XLA's compiler" if sweep.compiled else "the estimate"
    return f"the same batch in every row, by {source}. Times are a model, not a measurement."


def describe_machine(sweep: SweepResult, name: str) -> str:
    hardware = sweep.hardware[name]
    limit = next(row.memory_limit for row in sweep.rows if row.hardware == name)
    within = "no memory limit" if limit is None else f"{describe_bytes(limit)} a device"
    lead = "" if name == (hardware.name or hardware.chip or "hardware") else f"{name}: "
    return f"{lead}{describe_hardware(hardware)}; {within}"


def describe_scaling(rows: Sequence[SweepRow], unit: str) -> str:
    """Takes the rows of one hardware, the fewest devices first."""
    fitting = [row.devices for row in rows if row.step_seconds is not None]
    if not fitting:
        return "Nothing fits on any of these."
    text = f"The fewest of these that fit: {fitting[0]:,}."
    each = {row.devices: rate / row.devices for row in rows if (rate := throughput(row, unit))}
    if len(each) < 2:
        return text
    best = max(each, key=each.__getitem__)
    text += f" The throughput per device is highest with {best:,}"
    most = max(devices for devices in each if each[devices] >= _SCALES * each[best])
    share = describe_share(each[most] / each[best])
    return f"{text}, and still {share} of that with {most:,}." if most > best else f"{text}."


def _table(rows: Sequence[SweepRow], unit: str, width: int) -> Iterator[str]:
    titles = "Devices", "Step time", f"{unit.title()}/s", "Per device", "Of peak", "Memory"
    cells = [(*titles, "Strategy"), *(_cells(row, unit) for row in rows)]
    heading, *others = aligned_by_wrapping(cells, range(len(titles)), width, [len(titles)])
    yield from heading
    for row, lines in zip(rows, others, strict=True):
        if row.reason is None:
            yield from lines
        else:  # the reason spans the empty columns
            yield from wrapped(f"{lines[0]}  ", f"Nothing fits. {row.reason}", width)


def _cells(row: SweepRow, unit: str) -> tuple[str, ...]:
    if row.step_seconds is None:
        return f"{row.devices:,}", *[""] * 6
    rate = throughput(row, unit)
    return (
        f"{row.devices:,}",
        describe_seconds(row.step_seconds),
        describe_rate(rate) if rate else "",
        describe_rate(rate / row.devices) if rate else "",
        describe_share(row.share_of_peak_flops or 0),
        describe_bytes(row.peak_bytes or 0),
        row.strategy or "",
    )
