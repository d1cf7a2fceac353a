"""Saves a result that is both data and a page, such as a report or a sweep."""

import json
from typing import Any, Protocol

from tenzr_mlir.support.files import PathLike, format_suffix, write_file


class Savable(Protocol):
    def to_dict(self) -> dict[str, Any]: ...

    def to_html(self) -> str: ...


def save_by_suffix(result: Savable, path: PathLike) -> None:
    is_page = format_suffix(path, (".json", ".html")) == ".html"
    text = result.to_html() if is_page else json.dumps(result.to_dict(), indent=2) + "\n"
    write_file(path, text.encode())
