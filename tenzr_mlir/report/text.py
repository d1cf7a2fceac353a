"""Renders a report as a summary that fits one screen.

The title and the totals always appear. Findings, collectives and arguments share the lines that are
left, and the last line says how many rows were left out.
"""

from collections.abc import Iterator, Sequence
from io import StringIO

from rich.cells import cell_len

from tenzr_mlir.analysis.schema import Collective, Explanation, FinalSharding, Finding
from tenzr_mlir.model.types import describe_bytes, describe_type
from tenzr_mlir.report import words
from tenzr_mlir.report.groups import (
    collective_groups,
    rules_of,
    tensor_groups,
    time_groups,
    total_seconds,
)
from tenzr_mlir.report.terminal import Terminal
from tenzr_mlir.report.text_width import aligned, shortened, wrapped
from tenzr_mlir.sharding.spec import describe_spec
from tenzr_mlir.support.errors import plural, some

# The size of one screen, in cells and lines.
WIDTH = 100
HEIGHT = 45
# The lines taken by three headings and the last line, each after a blank one, and by CREDIT_NOTE.
_FIXED_LINES = 9
_LONGEST_PARAGRAPH = 5  # lines


def summary_text(explanation: Explanation) -> str:
    text = StringIO()
    print_summary(Terminal(into=text), explanation)
    return text.getvalue().rstrip("\n")


def print_summary(terminal: Terminal, explanation: Explanation, everything: bool = False) -> None:
    """Prints the summary. With `everything`, no row is left out and no name is shortened."""
    width = min(terminal.room, WIDTH)
    limit = None if everything else width
    title = wrapped("", _title(explanation, limit), width)
    figures = [
        line
        for label, text in _totals(explanation)
        for line in _paragraph(f"{label:11}", text, width)
    ]
    findings = [
        _finding_lines(number, each, width, everything)
        for number, each in enumerate(explanation.findings, 1)
    ]
    collectives = collective_groups(explanation.collectives)
    arguments = tensor_groups(explanation.arguments)
    results = tensor_groups(explanation.results)
    heights = [list(map(len, findings)), [2] * len(collectives), [1] * len(arguments)]
    totals = list(map(len, heights))
    shown = (
        totals
        if everything
        else _rows_that_fit(HEIGHT - _FIXED_LINES - len(title + figures), heights)
    )

    terminal.say("\n".join(title), "bold")
    terminal.say("\n".join(figures))
    terminal.heading("Findings, worst first" if findings else "No findings.")
    for lines in findings[: shown[0]]:
        terminal.say("\n".join(lines))
    _print_collectives(terminal, collectives[: shown[1]], limit)
    _print_tensors(terminal, "argument", arguments[: shown[2]], limit)
    if everything:
        _print_tensors(terminal, "result", results, limit)
        return
    hidden = [*(total - count for total, count in zip(totals, shown, strict=True)), len(results)]
    nouns = ("finding", "collective", "argument", "result")
    if left_out := [plural(*each) for each in zip(hidden, nouns, strict=True) if each[0]]:
        text = f"Rows left out: {', '.join(left_out)}. --all shows them."
        terminal.say("\n".join(["", *wrapped("", text, width)]), "dim")


def _title(explanation: Explanation, limit: int | None) -> str:
    name = shortened(explanation.name or "The model", limit)
    devices = shortened(words.describe_devices(explanation.mesh), limit)
    return f"{name} on {devices}: {words.describe_mode(explanation)}, per device"


def _totals(explanation: Explanation) -> Iterator[tuple[str, str]]:
    """Yields the lines of totals, each with its label, which is "" on a continuation."""
    memory, limit = explanation.memory, explanation.memory_limit
    of_limit = "" if limit is None else f" of {describe_bytes(limit)}"
    over = " (over the limit)" * (limit is not None and memory.peak > limit)
    replicated = words.describe_share(explanation.replicated_share)
    yield (
        "Memory",
        f"peak {describe_bytes(memory.peak)}{of_limit}{over}; "
        f"{replicated} of the weights' bytes are replicated",
    )
    yield "", words.describe_memory(memory)
    if host := explanation.host:
        yield "Host", words.describe_host(host)
    uncredited = describe_bytes(explanation.wire_bytes_uncredited)
    is_credited = explanation.wire_bytes_uncredited != explanation.wire_bytes
    yield (
        "Work",
        f"{words.describe_work(explanation)}; wire {describe_bytes(explanation.wire_bytes)}"
        + f", or {uncredited} without the reduce-scatter credit" * is_credited,
    )
    if explanation.kernels:
        yield "Kernels", words.describe_kernels(explanation)
    parts = words.time_parts(explanation).items()
    yield (
        "Step time",
        f"{words.describe_seconds(explanation.step_seconds)} = "
        + " + ".join(f"{name} {words.describe_seconds(seconds)}" for name, seconds in parts)
        + f"{words.describe_peak_share(explanation)}: a model, not a measurement,",
    )
    yield "", f"for {words.describe_hardware(explanation.hardware)}"
    if len(groups := time_groups(explanation.time_by_scope)) > 1:
        totals = ((scope, sum(map(total_seconds, group))) for scope, group in groups)
        named = (f"{scope or words.NO_SCOPE} {words.describe_seconds(n)}" for scope, n in totals)
        yield "By scope", some(named, limit=4)
    if options := explanation.compiler_options:
        yield "Options", ", ".join(options)
    if note := words.compiler_note(explanation):
        yield "Compiler", note


def _paragraph(lead: str, text: str, width: int, everything: bool = False) -> list[str]:
    """Wraps a paragraph, and cuts the middle out of a long one."""
    lines = wrapped(lead, text, width)
    if everything or len(lines) <= _LONGEST_PARAGRAPH:
        return lines
    return [*lines[: _LONGEST_PARAGRAPH - 2], " " * len(lead) + "...", lines[-1]]


def _finding_lines(number: int, finding: Finding, width: int, everything: bool) -> list[str]:
    lead = f"{number}. "
    return [
        *_paragraph(lead, finding.message, width, everything),
        *_paragraph(" " * len(lead), f"Fix: {finding.fix}", width, everything),
    ]


def _rows_that_fit(room: int, heights: Sequence[Sequence[int]]) -> list[int]:
    """Returns how many rows of each list fit in `room` lines, when the lists take turns.

    `heights` has the number of lines in each row of each list. A list's first row always fits.
    """
    shown = [0] * len(heights)
    for turn in range(max(room, 1)):
        for index, rows in enumerate(heights):
            if shown[index] == turn < len(rows) and (rows[turn] <= room or not turn):
                shown[index] += 1
                room -= rows[turn]
    return shown


def _print_collectives(
    terminal: Terminal, groups: Sequence[tuple[str, list[Collective]]], limit: int | None
) -> None:
    if not groups:
        terminal.heading("No collectives.")
        return
    rows = [
        (
            words.describe_kind(group[0]),
            ",".join(group[0].axes),
            str(sum(each.count for each in group)),
            describe_bytes(sum(each.wire_bytes for each in group)),
            describe_type(group[0].shape, group[0].dtype),
            scope or words.NO_SCOPE,
        )
        for scope, group in groups
    ]
    columns = ("collective", "axes", "count", "wire", "type", "scope")
    heading, *lines = aligned([columns, *rows], (2, 3), limit)
    terminal.heading(heading)
    for line, (_, group) in zip(lines, groups, strict=True):
        terminal.say(line)
        terminal.say(_cause(group, limit), "dim")
    if any(group[0].credited for _, group in groups):
        terminal.say(words.CREDIT_NOTE, "dim")


def _cause(group: Sequence[Collective], limit: int | None) -> str:
    """Returns the line that names the collectives' op, source and as many rules as fit."""
    first, rules = group[0], words.short_rules(rules_of(group))
    source = first.source if limit is None else words.short_source(first.source)
    where = " at ".join(filter(None, [words.describe_op(first), source])) or "source unknown"
    line = f"  {where}"
    for count in range(len(rules), 0, -1):
        line = f"  {where}, from {some(rules, limit=count)}"
        if limit is None or cell_len(line) <= limit:
            break
    return shortened(line, limit)


def _print_tensors(
    terminal: Terminal,
    noun: str,
    groups: Sequence[tuple[str, list[FinalSharding]]],
    limit: int | None,
) -> None:
    rows = [
        (
            path,
            f"{len(group)} x " * (len(group) > 1) + describe_type(group[0].shape, group[0].dtype),
            describe_bytes(sum(each.bytes_per_device for each in group)),
            describe_spec(group[0].spec),
            group[0].origin if group[0].used else "unused",
        )
        for path, group in groups
    ]
    if rows:
        heading, *lines = aligned(
            [(noun, "type", "per device", "spec", "origin"), *rows], [2], limit
        )
        terminal.heading(heading)
        terminal.say("\n".join(lines))
