"""Every code block of the README and the manual, run as it is written. CONTRIBUTING.md says how."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import chdir, redirect_stdout
from io import StringIO
from pathlib import Path
from typing import NamedTuple

import pytest
from support import ROOT, python

import tenzr_mlir as tz

README, CONTRIBUTING = ROOT / "README.md", ROOT / "CONTRIBUTING.md"
PAGES = [README, CONTRIBUTING, *sorted((ROOT / "docs").glob("*.md"))]
BENCHMARKS = ROOT / "docs" / "figures.md"
FENCE = re.compile(
    r'(?P<skip><!-- not run: .+ -->\n)?^```(?P<language>\w*)(?: title="(?P<file>.+)")?\n'
    r"(?P<text>(?s:.*?))^```$",
    re.MULTILINE,
)


class Block(NamedTuple):
    language: str
    file: str | None
    text: str


def blocks(page):
    text = page.read_text("utf-8")
    found = list(FENCE.finditer(text))
    assert len(re.findall(r"^\s*(```|~~~)", text, re.MULTILINE)) == 2 * len(found), "an odd fence"
    return [Block(*each.group("language", "file", "text")) for each in found if not each["skip"]]


def follow(page, folder):
    """Do as the page says, in that folder."""
    names, output = {"__name__": "__main__"}, ""
    with chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        for language, file, text in blocks(page):
            if file:
                Path(file).write_text(text, encoding="utf-8")
            elif language == "sh":
                output = shell(text)
            elif language == "diff":
                output = shell("git apply", text)
            elif language == "python":
                with redirect_stdout(StringIO()) as printed:
                    exec(compile(text, page.name, "exec"), names)
                output = printed.getvalue()
            elif language == "toml":
                output = tz.shard("step.jaxexport", tz.Plan.loads(text)).to_text(names=False)
            else:
                assert language in ("text", "mlir"), f"a block of {language!r} is not tested"
                assert_shows(output, text)


def shell(script, given=""):
    def first(name, folder):
        return os.pathsep.join(filter(None, (str(folder), os.environ.get(name))))

    settings = {
        "PATH": first("PATH", Path(sys.executable).parent),
        "PYTHONPATH": first("PYTHONPATH", Path.cwd()),  # a copy of the source there comes first
        "LIT_OUTPUT": str(Path("lit").absolute()),
        "JAX_PLATFORMS": "cpu",
    }
    finished = subprocess.run(
        ["bash", "-eo", "pipefail", "-c", script],
        input=given,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        env=os.environ | settings,
        timeout=600,
    )
    assert finished.returncode == 0, f"{script}\n{finished.stdout}"
    return finished.stdout


def assert_shows(output, excerpt):
    def lines(text):
        return (" ".join(re.sub(r"%\d+", "%", line).split()) for line in text.splitlines())

    rest = lines(output)
    for line in (line for line in lines(excerpt) if line not in ("", "...")):
        wanted = re.compile(".*".join(map(re.escape, line.split("..."))))
        assert any(map(wanted.fullmatch, rest)), f"{line}\nis not in\n{output}"


@pytest.fixture(scope="module")
def after_the_readme(tmp_path_factory):
    folder = tmp_path_factory.mktemp("readme")
    (folder / "examples").symlink_to(ROOT / "examples")
    (folder / "testdata").symlink_to(ROOT / "testdata")
    follow(README, folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES[2:] if page != BENCHMARKS and blocks(page)],
    ids=lambda page: page.name,
)
def test_a_page(page, after_the_readme, tmp_path):
    follow(page, shutil.copytree(after_the_readme, tmp_path / "clone", symlinks=True))


@pytest.mark.slow
def test_adding_a_pass(tmp_path):
    for name in ("docs", "passes", "tenzr_mlir", "testdata", "tests"):
        shutil.copytree(ROOT / name, tmp_path / name, symlinks=True)
    follow(CONTRIBUTING, tmp_path)


@pytest.mark.slow
def test_the_loader_needs_only_jax(after_the_readme):
    without_us = "import sys; sys.modules['tenzr_mlir'] = None\n"
    loader = blocks(ROOT / "docs" / "serving.md")[-1].text
    check = """
source = jax.export.deserialize(bytearray(Path("step.jaxexport").read_bytes()))
for ours, theirs in zip(*map(jax.tree.leaves, (results, source.call(*args))), strict=True):
    np.testing.assert_allclose(ours, theirs, rtol=1e-4)
up = results[0]["blocks"][0]["up"]
print(len(up.devices()), up.addressable_shards[0].data.shape)
"""
    devices = {"JAX_NUM_CPU_DEVICES": "8"}
    finished = python("-c", without_us + loader + check, cwd=after_the_readme, env=devices)
    assert finished.stdout == "8 (64, 64)\n", finished.stderr


def test_an_excerpt_must_be_there_whole_and_in_order():
    assert_shows("a  1\nb 2\nc 3", "a 1\n\nc ...")
    for excerpt in ("a", "c 3\na 1", "a 1\na 1"):
        with pytest.raises(AssertionError):
            assert_shows("a  1\nb 2\nc 3", excerpt)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_every_public_name_loads_and_is_in_the_manual():
    manual = "".join(page.read_text("utf-8") for page in PAGES)
    for module in (tz, tz.sharding, tz.passes, tz.testing):
        assert [name for name in module.__all__ if name not in manual] == []
        assert all(hasattr(module, name) for name in module.__all__)
