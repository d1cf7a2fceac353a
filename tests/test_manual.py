"""The commands and code in the README and the manual, run as they are written."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, python

import tenzr_mlir as tz

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EIGHT_DEVICES = {"JAX_NUM_CPU_DEVICES": "8"}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def shell(script, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(
        ["bash", "-ec", script], cwd=folder, env={**os.environ, "PATH": path}, check=True
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Where the README's commands have left step.jaxexport and sharded.jaxexport."""
    folder = tmp_path_factory.mktemp("manual")
    (folder / "examples").symlink_to(ROOT / "examples")
    (folder / "testdata").symlink_to(ROOT / "testdata")
    shell(blocks(PAGES[0], "sh")[2], folder)
    return folder


def test_the_loader_needs_only_jax(folder):
    without_us = "import sys; sys.modules['tenzr_mlir'] = None\n"
    check = """
source = jax.export.deserialize(bytearray(Path("step.jaxexport").read_bytes()))
for ours, theirs in zip(*map(jax.tree.leaves, (results, source.call(*args))), strict=True):
    np.testing.assert_allclose(ours, theirs, rtol=1e-4)
up = results[0]["blocks"][0]["up"]
print(len(up.devices()), up.addressable_shards[0].data.shape)
"""
    script = without_us + blocks(PAGES[0], "python")[-1] + check
    finished = python("-c", script, cwd=folder, env=EIGHT_DEVICES)
    assert finished.stdout == "8 (64, 64)\n", finished.stderr


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python(page, folder):
    finished = python("-c", blocks(page, "python")[0], cwd=folder, env=EIGHT_DEVICES)
    assert finished.returncode == 0, finished.stderr


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "toml")], ids=lambda p: p.name)
def test_plans(page, folder):
    sharded = tz.shard(folder / "step.jaxexport", tz.Plan.loads(blocks(page, "toml")[0]))
    text = re.sub(r"%\d+", "%", sharded.to_text(names=False))
    assert len(sharded.resolution.values) >= 2
    for line in "".join(blocks(page, "mlir")).splitlines():
        assert re.sub(r"%\d+", "%", line) in text


def test_tenzr_opt(folder, capfd):
    shell(blocks(ROOT / "docs" / "tenzr-opt.md", "sh")[0], folder)
    assert capfd.readouterr().out.count("sdy.mesh @mesh") == 2


def test_retargeting(folder):
    shell(blocks(ROOT / "docs" / "retargeting.md", "sh")[0], folder)
    assert tz.load(folder / "four.jaxexport").mesh.shape == [1, 4]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text("utf-8")):
        headings = re.findall(r"^#+ (.*)", (page.parent / file).read_text("utf-8"), re.MULTILINE)
        assert not anchor or anchor in [each.lower().replace(" ", "-") for each in headings]


def test_every_public_name_loads_and_is_in_the_manual():
    manual = "".join(page.read_text("utf-8") for page in PAGES)
    for module in (tz, tz.sharding, tz.passes, tz.testing):
        assert [name for name in module.__all__ if name not in manual] == []
        assert all(hasattr(module, name) for name in module.__all__)
