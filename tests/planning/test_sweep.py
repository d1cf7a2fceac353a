"""`sweep`: its rows against `autoshard` and `explain`, its reasons, and its command."""

import json
from functools import cache

import jax
import jax.numpy as jnp
import pytest
from support import export, normal
from tiny_training import BATCH, LENGTH, SLOW, training_step

import tenzr_mlir as tz
from tenzr_mlir.api import model_to_plan

FAST = tz.Hardware(flops=4e9, bandwidth=1e9, name="fast")


@cache
def swept():
    said = []
    return tz.sweep(training_step(), [4, 2], [SLOW, FAST], progress=said.append), said


def test_each_row_is_what_explain_says_of_its_plan():
    sweep, said = swept()
    assert [(row.hardware, row.devices) for row in sweep.rows] == [
        (name, count) for name in ("slow", "fast") for count in (4, 2)
    ]
    assert [line[:5] for line in said] == ["[1/4]", "[2/4]", "[3/4]", "[4/4]"]
    for row in sweep.rows[1:3]:
        sharded = tz.shard(training_step(), row.plan)
        report = tz.explain(sharded, hardware=sweep.hardware[row.hardware])
        assert sharded.mesh.size == row.devices and row.reason is None
        assert row.step_seconds == pytest.approx(report.step_seconds)
        assert row.step_seconds == pytest.approx(sum(row.seconds_by_kind.values()))
        assert row.tokens_per_second == pytest.approx(BATCH * LENGTH / report.step_seconds)
        assert row.examples_per_second == pytest.approx(report.examples_per_second)
        assert row.share_of_peak_flops == pytest.approx(report.share_of_peak_flops)
        assert row.peak_bytes == report.memory.peak
    slow, _, fast, _ = sweep.rows
    assert fast.step_seconds < slow.step_seconds < sweep.rows[1].step_seconds
    assert max(map(len, str(sweep).splitlines())) <= 100


def test_a_lone_row_has_the_plan_of_autoshard():
    (row,) = tz.sweep(training_step(), 2, SLOW).rows
    assert row.plan == tz.autoshard(training_step(), 2, hardware=SLOW, compiler="none")


def test_the_model_is_analysed_once(monkeypatch):
    graphs, make = [], model_to_plan.StepGraph
    monkeypatch.setattr(model_to_plan, "StepGraph", lambda *a: graphs.append(a) or make(*a))
    sweep = tz.sweep(training_step(), [2, 4], ["h100", "tpu-v5p"], memory_limit=1)
    assert len(graphs) == 1 and len(sweep.rows) == 4
    assert all(row.reason.startswith("The arguments alone take") for row in sweep.rows)
    assert "Nothing fits on any of these." in str(sweep) and "<svg" not in sweep.to_html()


def test_a_row_says_why_nothing_fits_and_the_rest_go_on():
    weights = sum(argument.nbytes for argument in training_step().arguments)
    options = {"remat": False, "offload": False, "microbatches": 1}
    (tight,) = tz.sweep(training_step(), 2, SLOW, memory_limit=weights // 2 + 1, **options).rows
    assert tight.step_seconds is None and tight.plan is None
    assert "The leanest plan" in tight.reason and "of temporaries" in tight.reason
    odd, even = tz.sweep(training_step(), [3, 2], SLOW, strategy={"tensor": 2}, **options).rows
    assert odd.step_seconds is None and "does not divide the number of devices, 3" in odd.reason
    assert "tensor=2" in even.strategy


def test_a_program_with_no_batch_counts_steps():
    sweep = tz.sweep(export(lambda a: jnp.tanh(a) * 2, normal(64, 64)), [2], "h100")
    assert sweep.rows[0].step_seconds and sweep.rows[0].tokens_per_second is None
    assert "Steps/s" in str(sweep) and "Steps a second" in sweep.to_html()


def test_a_symbolic_batch_needs_a_size():
    batch = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("b"), 8), "float32")
    with pytest.raises(tz.TenzrError, match='symbolic sizes "b"'):
        tz.sweep(export(jnp.tanh, batch), [2, 4], SLOW)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": []}, "devices lists numbers"),
        ({"devices": [2, 0]}, "devices lists numbers"),
        ({"devices": "2,4"}, "devices lists numbers"),
        ({"hardware": []}, "hardware is empty"),
        ({"hardware": ["h100", "h10"]}, 'no preset "h10"'),
        ({"strategy": {"tensr": 2}}, 'Did you mean "tensor"'),
        ({"batch_args": "tokns"}, "matches no argument"),
    ],
)
def test_bad_input_is_an_error_and_no_row(options, message):
    with pytest.raises(tz.TenzrError, match=message):
        tz.sweep(training_step(), **{"devices": [2, 4], "hardware": "h100", **options})


def test_the_command(command, tmp_path):
    model, cluster, page = (tmp_path / name for name in ("m.jaxexport", "ours.toml", "s.html"))
    training_step().save(model)
    cluster.write_text('preset = "h100"\nnetwork_bandwidth = "1GB/s"\n')
    flags = (
        "--devices",
        "2,3",
        "--strategy",
        "data=2",
        "--hardware",
        f"h100, {cluster}",
        "--no-remat",
    )
    done = command("sweep --json --html", page, model, *flags)
    record = json.loads(done.stdout)
    fitting, other, ours, _ = record["rows"]
    assert record["version"] == 1 and "[4/4] ours, 3 devices: nothing fits." in done.stderr
    assert (fitting["hardware"], fitting["devices"]) == ("h100", 2) and fitting["step_seconds"] > 0
    assert tz.Plan.loads(fitting["plan"]).mesh.size == 2 and ours["hardware"] == "ours"
    assert other["step_seconds"] is None and "<svg" in page.read_text()
    refused = command("sweep --html", cluster, model, *flags)
    assert refused.status == 2 and "would overwrite" in refused.stderr
    assert "--devices: Expected a number" in command("sweep --devices 2,x", model).stderr
