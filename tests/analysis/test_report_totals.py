"""A report's throughput, its traffic by link, its temporaries by layer, and its cited rules."""

from collections import Counter

import pytest
from support import TESTDATA, export, mlp_export, normal, plan
from tiny_training import BATCH, HIDDEN, LAYERS, LENGTH, VOCABULARY, training_step

import tenzr_mlir as tz


@pytest.mark.parametrize(
    "tables",
    [
        {},
        {"microbatches": {"count": 8, "args": "tokens"}},  # the loop has one example at a time
        {"microbatches": {"count": 2, "args": "tokens"}, "pipeline": {"axis": "x"}},
    ],
)
def test_throughput_counts_the_whole_batch(tables):
    sharded = tz.shard(training_step(scanned=True), tz.Plan({"x": 2}, **tables))
    report = tz.explain(sharded, hardware="h100")
    assert report.examples_per_second == pytest.approx(BATCH / report.step_seconds)
    assert report.tokens_per_second == pytest.approx(BATCH * LENGTH / report.step_seconds)
    assert "tokens/s" in str(report)


def test_what_is_not_known_is_not_shown():
    report = tz.explain(export(lambda a: a * 2, normal(8)), hardware=tz.Hardware())
    assert report.examples_per_second is report.tokens_per_second is report.network_bytes is None
    assert "Throughput" not in str(report) and "Traffic" not in str(report)
    stored = tz.Report.load(TESTDATA / "report_v1.json")
    assert stored.network_bytes is None and "over the network" not in stored.to_html()


@pytest.mark.parametrize(
    ("mesh", "share"),
    [({"x": 8}, 0), ({"x": 16}, 1 / 8), ({"x": 2, "y": 8}, 1), ({"y": 2, "x": 8}, 0)],
)
def test_traffic_is_split_by_the_links_that_a_ring_crosses(mesh, share):
    product = export(lambda a, b: a @ b, normal(32, 32), normal(32, 32))
    sharded = tz.shard(product, tz.Plan(mesh, {"b": ["x"], "a": [None, "x"]}, {"result": []}))
    report = tz.explain(sharded, hardware="h100")
    (summed,) = report.collectives
    assert report.network_bytes == summed.network_bytes == report.wire_bytes * share
    assert "inside the node" in str(report)


@pytest.mark.parametrize("scanned", [False, True])
def test_temporaries_have_a_layer_and_a_role_without_scopes(scanned):
    report = tz.explain(training_step(scanned), hardware="h100")
    assert [row.scope for row in report.memory_by_scope] == [""]
    held = Counter({(row.layer, row.role): row.bytes for row in report.memory_by_layer})
    assert held.total() == report.memory.temporaries
    assert sum(held[key] for key in held if not key[0]) < held.total() / 50
    layers = ["params/layers"] if scanned else [f"params/layers/{n}" for n in range(LAYERS)]
    hidden = BATCH * LENGTH * HIDDEN * 4 * LAYERS // len(layers)
    assert all(held[layer, "activations"] >= hidden for layer in layers)
    assert held["head", "logits"] % (BATCH * LENGTH * VOCABULARY * 4) == 0


def test_a_finding_quotes_its_rules(tmp_path):
    rules = [
        tz.Rule(scope="*/up", op="dot_general", spec=["model"]),
        tz.Rule(op="maximum", spec=[None, "model"]),
    ]
    report = tz.explain(tz.shard(mlp_export(1), plan(values=rules)))
    (finding,) = (found for found in report.findings if found.kind == "conflicting-rules")
    assert finding.excerpts == (
        '[[values]]\nscope = "*/up"\nop = "dot_general"\nspec = ["model"]',
        '[[values]]\nop = "maximum"\nspec = ["None", "model"]',
    )
    assert 'Rule: [[values]] op = "maximum"; spec = ["None", "model"]' in str(report)
    report.save(tmp_path / "report.json")
    assert tz.Report.load(tmp_path / "report.json") == report
