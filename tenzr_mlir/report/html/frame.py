"""Renders a template beside this file as one self-contained page, with its style and scripts."""

import base64
import hashlib
import html
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import jinja2

from tenzr_mlir.model.types import describe_bytes
from tenzr_mlir.plan.labels import short_label
from tenzr_mlir.report import words
from tenzr_mlir.report.text_width import printable
from tenzr_mlir.sharding.mesh import describe_mesh


def render(template: str, assets: Sequence[str], **context: Any) -> str:
    """`assets` names the page's own .css and .js files, which follow those that all pages have."""
    names = ("page.css", "elements.js", "frame.js", *assets)
    style = "\n".join(_asset(name) for name in names if name.endswith(".css"))
    script = "\n".join(_asset(name) for name in names if name.endswith(".js"))
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters |= {
        "bytes": describe_bytes,
        "seconds": words.describe_seconds,
        "rate": words.describe_rate,
        "mesh": describe_mesh,
        "short_label": short_label,
        "share": words.describe_share,
        "printable": lambda text: printable(text.replace("\n", " ")),
        "lines": lambda text: "\n".join(map(printable, text.split("\n"))),
    }
    return environment.get_template(template).render(
        words=words,
        style=style,
        script=script,
        # Only our own style and script apply, and nothing is fetched.
        policy=f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}; "
        "base-uri 'none'; form-action 'none'",
        **context,
    )


def in_notebook(page: str, title: str) -> str:
    """Wraps a page in a frame, so that it shares no styles, ids or origin with a notebook."""
    return (
        f'<iframe sandbox="allow-scripts" title="{title}" '
        'style="width: 100%; height: 820px; border: 0; resize: vertical" '
        f'srcdoc="{html.escape(page)}"></iframe>'
    )


def _asset(name: str) -> str:
    return (files("tenzr_mlir.report.html") / name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    """Returns the hash by which a Content-Security-Policy allows an inline script or style."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
