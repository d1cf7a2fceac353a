"""Renders a report as a page. Its tables are embedded as JSON, and scripts build their rows."""

from typing import Any

from tenzr_mlir.analysis.schema import Explanation
from tenzr_mlir.report import pipeline, remat
from tenzr_mlir.report.html.frame import in_notebook, render
from tenzr_mlir.report.html.tables import page_data
from tenzr_mlir.report.text_width import printable

_SCRIPTS = ("tables.js", "tiling.js", "page.js")


def page(report: Explanation) -> str:
    data = _printable(page_data(report))
    return render("page.html", _SCRIPTS, report=report, remat=remat, pipeline=pipeline, data=data)


def notebook_html(report: Explanation) -> str:
    return in_notebook(page(report), "tenzr explain")


def _printable(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _printable(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return list(map(_printable, data))
    return printable(data) if isinstance(data, str) else data
