"""The page, in headless Chromium."""

import json
import os
import shutil
from dataclasses import replace
from itertools import count

import pytest
from explanations import (
    HOSTILE,
    HOSTILE_SHOWN,
    collective,
    explanation,
    finding,
    hostile_explanation,
    tensor,
)
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from support import MEGATRON, mlp_export, plan
from tiny_training import SLOW, training_step

import tenzr_mlir as tz
from tenzr_mlir.report.html.page import notebook_html, page

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --window-size=1300,1600"
)


class Browser:
    def __init__(self, driver, folder):
        self.driver = driver
        self._files = (folder / f"{number}.html" for number in count())

    def open(self, html):
        file = next(self._files)
        file.write_text(html, encoding="utf-8")
        self.driver.get_log("performance")
        self.driver.get(file.as_uri())

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def select(self, selector, expression="node.textContent"):
        script = f"return [...document.querySelectorAll(arguments[0])].map(node => {expression})"
        return self.driver.execute_script(script, selector)

    def column(self, table, number):
        return self.select(f"#{table} td:nth-child({number})")

    def type(self, selector, text):
        self.find(selector).clear()
        self.find(selector).send_keys(text)

    def requests(self):
        events = (json.loads(e["message"])["message"] for e in self.driver.get_log("performance"))
        sent = (event for event in events if event["method"] == "Network.requestWillBeSent")
        urls = [event["params"]["request"]["url"] for event in sent]
        return urls[urls.index(self.driver.current_url) + 1 :]


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    binary, driver_binary = shutil.which("chromium"), shutil.which("chromedriver")
    if not (binary and driver_binary):
        pytest.skip("chromium and chromedriver are not both on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    profile = f"--user-data-dir={tmp_path_factory.mktemp('profile')}"
    for flag in [*FLAGS.split(), profile, *["--no-sandbox"] * is_root]:
        options.add_argument(flag)
    # A blank first tab: the usual one loads a search engine's page.
    options.add_experimental_option(
        "prefs", {"session": {"restore_on_startup": 4, "startup_urls": ["about:blank"]}}
    )
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver_binary)) as driver:
        yield Browser(driver, tmp_path_factory.mktemp("pages"))


@pytest.fixture
def browser(chromium):
    yield chromium
    assert chromium.driver.get_log("browser") == []
    assert chromium.requests() == []


def test_a_real_report(browser):
    browser.open(page(tz.explain(tz.shard(mlp_export(12), plan(MEGATRON)))))
    (row,) = browser.select("#collectives tbody tr", "[...node.cells].map(td => td.textContent)")
    assert row[:4] == ["all-reduce", "model", "block_{0..11}/down", "12"]
    assert row[6].startswith("support.py:")
    assert '"**/down"' in row[7]
    browser.type("#tensors [type=search]", "7/up")
    assert browser.select("#chosen") == ["params/{0..11}/up  f32[8,16]"]
    assert browser.select("#tiles .cell") == ["0, 4", "1, 5", "2, 6", "3, 7"]


def test_what_is_saved_and_recomputed(browser):
    def matmul(layer):
        return tz.Residual(f"block_{layer}", "dot_general", f"w/{layer}", "m.py:3", 1, 1024, 1e-3)

    inputs = tz.Residual("", "layer input", "", "", 2, 512, None)
    account = tz.RematAccount("the scan", (inputs,), (matmul(0), matmul(1)), "it is odd")
    browser.open(page(explanation(remat=(account,))))
    assert browser.select("#saved td") == ["layer input", "", "", "2", "512 B", "", "(no scope)"]
    folded = ["dot_general", "w/{0..1}", "m.py:3", "2", "2.0 KiB", "2 ms", "block_{0..1}"]
    assert browser.select("#recomputed td") == folded
    assert "[remat] leaves the scan as it is, because it is odd." in browser.select("#remat p")


def test_columns_sort_by_number_and_from_the_keyboard(browser):
    sizes = {"b": 900, "c": 2 << 20, "a": 30 << 10}
    browser.open(page(explanation(collectives=tuple(map(collective, sizes, sizes.values())))))
    assert browser.column("collectives", 5) == ["2.0 MiB", "30.0 KiB", "900 B"]
    browser.find("#collectives th:nth-child(3) button").click()
    assert browser.column("collectives", 3) == ["a", "b", "c"]
    browser.find("#collectives th:nth-child(5) button").send_keys(Keys.ENTER, Keys.SPACE)
    assert browser.column("collectives", 5) == ["900 B", "30.0 KiB", "2.0 MiB"]
    assert browser.select("#collectives [aria-sort=ascending]") == ["Wire"]


def test_search_finds_a_folded_layer_and_the_switch_unfolds_it(browser):
    collectives = (*explanation(300).collectives, collective("head", source="head.py:3"))
    browser.open(page(explanation(300, collectives=collectives)))
    assert browser.column("collectives", 3) == ["block_{0..299}/mlp", "head"]
    assert browser.column("temporaries", 2) == ["150.0 KiB"]
    browser.type("#traffic [type=search]", "HEAD.py")
    assert browser.column("collectives", 3) == ["head"]
    browser.type("#traffic [type=search]", "k_42/")
    assert browser.column("collectives", 3) == ["block_{0..299}/mlp"]
    browser.find("#traffic .fold").click()
    assert browser.column("collectives", 3) == ["block_42/mlp"]
    browser.find("#memory .fold").click()
    browser.find("#temporaries .status button").click()
    assert len(set(browser.column("temporaries", 1))) == 300


def test_each_device_holds_the_tile_that_jax_gives_it(browser):
    mesh = tz.Mesh([2, 2, 2], ["a", "b", "c"], [3, 1, 4, 0, 5, 2, 7, 6])
    shape, specs = (4, 6, 8), [("c", "a", "b"), (("c", "a"), None, None)]
    arguments = tuple(tensor(f"w{i}", shape, spec, 9 - i) for i, spec in enumerate(specs))
    browser.open(page(explanation(mesh=mesh, arguments=arguments)))
    assert browser.select("#mesh .cell") == list(map(str, mesh.devices))
    point = "(node.dispatchEvent(new Event('pointerenter')), holding.textContent)"
    for spec in specs:
        indices = tz.NamedSharding(mesh, tz.P(*spec)).to_jax().devices_indices_map(shape)
        tiles = {
            device.id: [part.indices(size)[:2] for part, size in zip(parts, shape, strict=True)]
            for device, parts in indices.items()
        }
        for id, text in zip(mesh.devices, browser.select("#mesh .cell", point), strict=True):
            assert f"holds [{', '.join(f'{a}:{b}' for a, b in tiles[id])}]" in text
        drawn = [
            [tiles[int(id)] for id in ids.split(",")] for ids in browser.select("#tiles .cell")
        ]
        assert [tile for holders in drawn for tile in holders] == sorted(tiles.values())
        browser.find("#arguments [aria-current]").send_keys(Keys.DOWN)


def test_sub_axes_uneven_tiles_and_scalars(browser):
    spec = (tz.SubAxis("x", 2, 4), tz.SubAxis("x", 1, 2))
    arguments = (tensor("w", (10, 4), spec),)
    browser.open(page(explanation(mesh=tz.Mesh([8], ["x"]), arguments=arguments)))
    assert browser.select("#tiles .cell") == list("04152637")
    ActionChains(browser.driver, 0).move_to_element(
        browser.find("#tiles .cell:last-child")
    ).perform()
    assert browser.find("#holding").text == "(x=7) holds [9:10, 2:4]"
    browser.find("[value=results]").click()
    assert browser.find("#tiles-caption").text == "1 tile, on 8 devices"


def test_a_large_mesh_makes_no_large_page(browser):
    mesh = tz.Mesh([4, 8, 16, 16], ["stage", "expert", "data", "model"])
    html = page(explanation(mesh=mesh))
    assert len(html) < len(page(explanation())) + 200
    browser.open(html)
    browser.type("#device", "8191")
    assert (
        "(stage=3, expert=7, data=15, model=15) holds [0:64, 240:256]"
        in browser.find("#holding").text
    )


def test_names_stay_text(browser):
    browser.open(page(hostile_explanation()))
    assert browser.driver.title == f"{HOSTILE_SHOWN} - tenzr explain"
    assert browser.select("img") == []
    for selector in ("h1", "#findings p", "#arguments td", "#collectives .name", "#temporaries td"):
        assert HOSTILE_SHOWN in browser.select(selector)


def test_links_layers_and_cited_rules(browser):
    cited = replace(finding("It is wrong."), excerpts=(f"[args]\n{HOSTILE}",))
    held = tuple(tz.TemporaryMemory("", f"layers/{n}", "activations", 512) for n in range(4))
    changes = {"network_bytes": 1 << 20, "tokens_per_second": 12345.0, "examples_per_second": 3.0}
    crossing = (collective("a", network_bytes=1024),)
    browser.open(
        page(explanation(findings=(cited,), memory_by_layer=held, collectives=crossing, **changes))
    )
    assert browser.select("#findings pre") == [f"[args]\n{HOSTILE_SHOWN}"]
    assert browser.select("#temporaries td") == ["layers/{0..3}", "activations", "2.0 KiB"]
    assert browser.select("#links li") == ["4.0 MiB inside the node", "1.0 MiB over the network"]
    assert browser.select("#collectives th:nth-child(6)") == ["Network"]
    assert browser.column("collectives", 6) == ["1.0 KiB"]
    assert browser.select("#throughput b") == ["12,300 tokens/s, or 3 examples/s"]


def test_the_page_of_plans(browser, tmp_path):
    hardware, file = replace(SLOW, name=HOSTILE[:-1]), tmp_path / "plans.html"
    found = tz.autoshard(training_step(), {"<b>": 2}, hardware=hardware, html=file)
    assert found == tz.autoshard(training_step(), {"<b>": 2}, hardware=hardware)
    browser.open(file.read_text())
    assert browser.select("img") == [] and "on <b>=2" in browser.select("#winner h2")[0]
    assert tz.Plan.loads(browser.select("#winner pre")[0]) == found
    first, *others = browser.select("#plans .reason")
    assert "fastest" in first and all("slower" in text or "ties" in text for text in others)
    assert {"data parallel", "FSDP", "tensor parallel"} <= set(browser.select("#plans summary"))
    widths = browser.select("#plans td:nth-child(2) i:first-child", "node.offsetWidth")
    assert len(widths) == len(others) + 1 and min(widths) > 0


def test_the_page_of_a_sweep(browser):
    def row(devices, seconds):
        figures = HOSTILE, seconds, {"matmuls": seconds}, 1e3 / seconds, 1 / seconds, 0.5, 9
        return tz.SweepRow(HOSTILE, devices, 10, *figures, plan=plan())

    rows = row(16, 2.0), tz.SweepRow(HOSTILE, 4, 10, reason=HOSTILE), row(8, 4.0), row(32, 2.0)
    browser.open(tz.Sweep(HOSTILE, rows, {HOSTILE: SLOW}, compiled=False).to_html())
    assert browser.select("img") == [] and browser.select("h1") == [HOSTILE_SHOWN]
    assert browser.select(".hardware td:first-child") == ["4", "8", "16", "32"]
    position = "[node.cx.baseVal.value, node.cy.baseVal.value]"
    (x8, y8), (x16, y16), (x32, y32) = browser.select("#total circle", position)
    assert x16 - x8 == pytest.approx(x32 - x16, abs=0.2) and x8 < x16 and y8 > y16 == y32
    (_, y8), (_, y16), (_, y32) = browser.select("#each circle", position)
    assert y8 == y16 < y32


def test_the_policy_forbids_loading_anything(browser):
    browser.open(page(explanation(mesh=None, arguments=(), collectives=())))
    blocked = browser.driver.execute_async_script(
        "document.onsecuritypolicyviolation = (event) => arguments[0](event.effectiveDirective);"
        "fetch('data:,')"
    )
    assert blocked == "connect-src"
    assert browser.driver.get_log("browser")


def test_the_theme_switches(browser):
    browser.open(page(explanation()))
    first = browser.find("body").value_of_css_property("background-color")
    browser.find("#theme").click()
    assert browser.find("body").value_of_css_property("background-color") != first


def test_two_reports_work_in_one_notebook(browser):
    frames = notebook_html(hostile_explanation()) + notebook_html(explanation(80, mode="compiled"))
    browser.open(f"<!doctype html><meta charset=utf-8><style>td {{display: none}}</style>{frames}")
    assert browser.select("body > *", "node.sandbox.value") == ["allow-scripts"] * 2
    browser.driver.switch_to.frame(0)
    assert browser.select("h1") == [HOSTILE_SHOWN]
    browser.driver.switch_to.default_content()
    browser.driver.switch_to.frame(1)
    assert browser.select("#mode") == ["XLA's compiled figures for the CPU"]
    assert browser.find("#arguments td").text == "params/{0..79}/up"
    browser.driver.switch_to.default_content()
