"""`tenzr check`: finds devices, runs the comparison, and prints its verdicts."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from tenzr_mlir.api.check import CheckReport, ResultCheck, check
from tenzr_mlir.api.program import Program
from tenzr_mlir.cli.device_fallback import with_devices
from tenzr_mlir.plan.folding import fold_all
from tenzr_mlir.report.terminal import Terminal
from tenzr_mlir.sharding.spec import describe_spec
from tenzr_mlir.support.errors import plural

JSON_VERSION = 1


def check_programs(
    source: Program,
    sharded: Program,
    files: Sequence[str],
    ignore: Sequence[str],
    dims: dict[str, int],
    seed: int,
    tolerance: float | None,
) -> CheckReport:
    source, sharded = with_devices(source, sharded)
    return check(
        source, sharded, list(files), dims=dims, seed=seed, tolerance=tolerance, ignore=ignore
    )


def verdicts_json(report: CheckReport) -> dict[str, Any]:
    record = {"version": JSON_VERSION, **report.to_dict()}
    for result in record["results"]:
        for key in ("error", "tolerance"):
            result[key] = result[key] if math.isfinite(result[key]) else None  # JSON has no inf
    return record


def print_verdicts(terminal: Terminal, report: CheckReport, arguments: int) -> None:
    terminal.say(f"{len(report.seeded)} of {plural(arguments, 'argument')} are seeded.")
    terminal.table(("result", "error", "tolerance", "layout", "verdict"), _rows(report.results))
    failed, total = sum(not each.ok for each in report.results), len(report.results)
    verdict = f"FAILED: {failed} of" if failed else "OK:"
    terminal.say(f"\n{verdict} {plural(total, 'result')}.", "bold")


def _rows(results: Sequence[ResultCheck]) -> Iterator[tuple[str, ...]]:
    """Yields a row for the worst of each group of like results. Failures come last, to be seen."""

    def cells(result: ResultCheck) -> tuple[str, ...]:
        layout = "open" if result.spec is None else describe_spec(result.spec)
        return layout, "; ".join(result.problems) or "ok"

    groups = fold_all(results, lambda result: result.path, cells)
    for paths, group in sorted(groups, key=lambda each: not each[1][0].ok):
        worst = max(group, key=lambda result: result.error)
        yield paths, f"{worst.error:.1e}", f"{worst.tolerance:.1e}", *cells(worst)
