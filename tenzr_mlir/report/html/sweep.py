"""Renders a sweep as a page: its throughput plotted against the devices, and its rows."""

from tenzr_mlir.analysis.plan_records import SweepResult
from tenzr_mlir.report import sweep as wording
from tenzr_mlir.report.html import plot
from tenzr_mlir.report.html.frame import render


def sweep_page(sweep: SweepResult) -> str:
    unit, groups = wording.unit_of(sweep), wording.by_hardware(sweep)
    totals = {
        name: [(row.devices, rate) for row in rows if (rate := wording.throughput(row, unit))]
        for name, rows in groups.items()
    }
    shares = {name: [(n, rate / n) for n, rate in points] for name, points in totals.items()}
    devices, plots = [row.devices for row in sweep.rows], {}
    if any(totals.values()):
        plots["total"] = plot.plot(totals, devices, is_total=True)
        plots["each"] = plot.plot(shares, devices, is_total=False)
    kinds = list(dict.fromkeys(kind for row in sweep.rows for kind in row.seconds_by_kind or ()))
    context = {"unit": unit, "groups": groups, "kinds": kinds, "plots": plots, "area": plot}
    return render("sweep.html", ["plans.css"], sweep=sweep, wording=wording, **context)
