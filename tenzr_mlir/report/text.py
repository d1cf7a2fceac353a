"""Renders a report as a summary that fits one screen.

The title and the totals always appear. Findings, collectives and arguments share the lines that are
left, and the last line says how many rows were left out.
"""

import math
from collections.abc import Iterator, Sequence
from io import StringIO

from rich.cells import cell_len

from tenzr_mlir.analysis.schema import Collective, Explanation, FinalSharding, Finding
from tenzr_mlir.model.types import describe_bytes, describe_type
from tenzr_mlir.plan.labels import short_label
from tenzr_mlir.report import pipeline, remat, words
from tenzr_mlir.report.groups import (
    Group,
    collective_groups,
    rules_of,
    temporary_groups,
    tensor_groups,
    time_groups,
)
from tenzr_mlir.report.terminal import Terminal
from tenzr_mlir.report.text_width import aligned, shortened, wrapped
from tenzr_mlir.sharding.spec import describe_spec
from tenzr_mlir.support.errors import plural, some

_HEIGHT = 45  # of one screen, in lines
# The lines taken by three headings and the last line, each after a blank one, and by CREDIT_NOTE.
_FIXED_LINES = 9
_LONGEST_PARAGRAPH = 5  # lines
_MOST_RULES = 2  # for one finding


def summary_text(report: Explanation) -> str:
    text = StringIO()
    print_summary(Terminal(into=text), report)
    return text.getvalue().rstrip("\n")


def print_summary(terminal: Terminal, report: Explanation, everything: bool = False) -> None:
    """Prints the summary. With `everything`, no row is left out and no name is shortened."""
    width = terminal.width
    limit = None if everything else width
    name = shortened(report.name or "The model", limit)
    devices = shortened(words.describe_devices(report.mesh), limit)
    title = wrapped("", f"{name} on {devices}: {words.describe_mode(report)}, per device", width)
    totals = []
    for label, text in _totals(report):
        totals += _paragraph(f"{label:11}", text, width)
    terminal.say("\n".join(title), "bold")
    terminal.say("\n".join(totals))

    findings = []
    for number, finding in enumerate(report.findings, 1):
        lead = f"{number}. "
        fix = _paragraph(" " * len(lead), f"Fix: {finding.fix}", width, everything)
        message = _paragraph(lead, finding.message, width, everything)
        findings.append(
            [*message, *_cited_rules(finding, " " * len(lead), width, everything), *fix]
        )
    collectives = collective_groups(report.collectives)
    arguments = tensor_groups(report.arguments)
    results = tensor_groups(report.results)
    residuals = {side: remat.groups_of(report, side) for side in (remat.SAVED, remat.RECOMPUTED)}
    heights = {
        "finding": list(map(len, findings)),
        "collective": [2] * len(collectives),
        "argument": [1] * len(arguments),
    }
    room = math.inf if everything else _HEIGHT - _FIXED_LINES - len(title + totals)
    shown = _rows_that_fit(room, heights)
    terminal.heading("Findings, worst first" if findings else "No findings.")
    for lines in findings[: shown["finding"]]:
        terminal.say("\n".join(lines))
    _print_collectives(terminal, collectives[: shown["collective"]], limit)
    _print_tensors(terminal, "argument", arguments[: shown["argument"]], limit)
    if everything:
        _print_tensors(terminal, "result", results, limit)
        _print_temporaries(terminal, report)
        for side, groups in residuals.items():
            if rows := [remat.cells(group.total) for group in groups]:
                terminal.rows(aligned([(side, *remat.HEADINGS[1:]), *rows], (3, 4, 5), limit))
        return
    hidden = {noun: len(heights[noun]) - shown[noun] for noun in heights} | {"result": len(results)}
    hidden["residual"] = sum(map(len, residuals.values()))
    if left_out := [plural(count, noun) for noun, count in hidden.items() if count]:
        terminal.say()
        terminal.paragraph(f"Rows left out: {', '.join(left_out)}. --all shows them.", "dim")


def _totals(report: Explanation) -> Iterator[tuple[str, str]]:
    """Yields the lines of totals, each with its label, which is "" on a continuation."""
    peak = f"peak {describe_bytes(report.memory.peak)}"
    if report.memory_limit is not None:
        peak += f" of {describe_bytes(report.memory_limit)}"
        if report.memory.peak > report.memory_limit:
            peak += " (over the limit)"
    replicated = words.describe_share(report.replicated_share)
    yield "Memory", f"{peak}; {replicated} of the weights' bytes are replicated"
    yield "", words.describe_memory(report.memory)
    if roles := words.bytes_by_role(report):
        sizes = (f"{role} {describe_bytes(size)}" for role, size in roles.items())
        yield "At peak", some(sizes, limit=3) + ", by the estimate" * (report.mode == "compiled")
    if report.host:
        yield "Host", words.describe_host(report.host)

    if report.remat:
        yield "Remat", remat.describe_remat(report)
        yield from (("", sentence) for sentence in remat.obstacles(report))

    yield from zip(("Pipeline", "", ""), pipeline.sentences(report), strict=False)

    wire = describe_bytes(report.wire_bytes)
    if report.wire_bytes_uncredited != report.wire_bytes:
        uncredited = describe_bytes(report.wire_bytes_uncredited)
        wire += f", or {uncredited} without the reduce-scatter credit"
    yield "Work", f"{words.describe_work(report)}; wire {wire}"
    if links := words.traffic_parts(report):
        yield "Traffic", ", ".join(f"{describe_bytes(n)} {link}" for link, n in links.items())
    if report.kernels:
        yield "Kernels", words.describe_kernels(report)

    parts = words.time_parts(report).items()
    time = " + ".join(f"{name} {words.describe_seconds(seconds)}" for name, seconds in parts)
    if report.share_of_peak_flops is not None:
        time += f", at {words.describe_share(report.share_of_peak_flops)} of the peak flops"
    step = words.describe_seconds(report.step_seconds)
    yield "Step time", f"{step} = {time}: a model, not a measurement,"
    yield "", f"for {words.describe_hardware(report.hardware)}"
    if report.routes_tokens:
        yield "Experts", words.ROUTING
    if rates := words.describe_throughput(report.tokens_per_second, report.examples_per_second):
        yield "Throughput", f"{rates}, on all devices together"
    scopes = []
    for total, _ in time_groups(report.time_by_scope):
        seconds = total.matmul + total.memory_bound + total.exposed
        scopes.append(f"{total.scope or words.NO_SCOPE} {words.describe_seconds(seconds)}")
    if len(scopes) > 1:
        yield "By scope", some(scopes, limit=4)
    if report.compiler_options:
        yield "Options", ", ".join(report.compiler_options)
    if note := words.compiler_note(report):
        yield "Compiler", note


def _cited_rules(finding: Finding, indent: str, width: int, everything: bool) -> Iterator[str]:
    shown = finding.excerpts if everything else finding.excerpts[:_MOST_RULES]
    for excerpt in shown:
        yield from _paragraph(f"{indent}Rule: ", words.on_one_line(excerpt), width, everything)
    if hidden := len(finding.excerpts) - len(shown):
        yield f"{indent}      and {hidden} more"


def _paragraph(lead: str, text: str, width: int, everything: bool = False) -> list[str]:
    """Wraps a paragraph, and cuts the middle out of a long one."""
    lines = wrapped(lead, text, width)
    if everything or len(lines) <= _LONGEST_PARAGRAPH:
        return lines
    return [*lines[: _LONGEST_PARAGRAPH - 2], " " * len(lead) + "...", lines[-1]]


def _rows_that_fit(room: float, heights: dict[str, list[int]]) -> dict[str, int]:
    """Returns how many rows of each list fit in `room` lines, when the lists take turns.

    `heights` has the number of lines in each row of each list. A list's first row always fits.
    """
    shown = dict.fromkeys(heights, 0)
    for turn in range(max(map(len, heights.values()))):
        for noun, rows in heights.items():
            if shown[noun] == turn < len(rows) and (rows[turn] <= room or turn == 0):
                shown[noun] += 1
                room -= rows[turn]
    return shown


def _print_collectives(
    terminal: Terminal, groups: Sequence[Group[Collective]], limit: int | None
) -> None:
    if not groups:
        terminal.heading("No collectives.")
        return
    rows = [("collective", "axes", "count", "wire", "type", "scope")]
    for total, _ in groups:
        kind = words.describe_kind(total)
        wire = describe_bytes(total.wire_bytes)
        type = describe_type(total.shape, total.dtype)
        scope = total.scope or words.NO_SCOPE
        rows.append((kind, ",".join(total.axes), str(total.count), wire, type, scope))
    heading, *lines = aligned(rows, (2, 3), limit)
    terminal.heading(heading)
    for line, group in zip(lines, groups, strict=True):
        terminal.say(line)
        terminal.say(_cause(group, limit), "dim")
    if any(group.total.credited for group in groups):
        terminal.say(words.CREDIT_NOTE, "dim")


def _cause(group: Group[Collective], limit: int | None) -> str:
    """Returns the line that names the collectives' op, source and as many rules as fit."""
    rules = list(map(short_label, rules_of(group)))
    source = group.total.source if limit is None else words.short_source(group.total.source)
    where = " at ".join(filter(None, [words.describe_op(group.total), source])) or "source unknown"
    line = f"  {where}"
    for count in range(len(rules), 0, -1):
        line = f"  {where}, from {some(rules, limit=count)}"
        if limit is None or cell_len(line) <= limit:
            break
    return shortened(line, limit)


def _print_tensors(
    terminal: Terminal, noun: str, groups: Sequence[Group[FinalSharding]], limit: int | None
) -> None:
    rows = [(noun, "type", "per device", "spec", "origin")]
    for total, members in groups:
        count = f"{len(members)} x " if len(members) > 1 else ""
        type = count + describe_type(total.shape, total.dtype)
        size = describe_bytes(total.bytes_per_device)
        origin = total.origin + words.memory_note(total) if total.used else "unused"
        rows.append((total.path, type, size, describe_spec(total.spec), origin))
    if groups:
        terminal.rows(aligned(rows, [2], limit))


def _print_temporaries(terminal: Terminal, report: Explanation) -> None:
    totals = (group.total for group in temporary_groups(report.memory_by_layer))
    rows = [(row.scope or words.NO_LAYER, row.role, describe_bytes(row.bytes)) for row in totals]
    terminal.table(("temporaries at the peak", "role", "per device"), rows)
