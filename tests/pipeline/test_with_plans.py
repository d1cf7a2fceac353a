"""What a pipeline stores, sends and refuses, and what `explain` and the planner say of it."""

from dataclasses import replace
from functools import cache

import jax
import jax.numpy as jnp
import pytest
from gpu import replay, stock
from gpu.llama import Llama
from staged_models import LENGTH, WIDTH, Decoder, staged
from support import normal

import tenzr_mlir as tz
from tenzr_mlir.plan.plan import revised

MESH = {"stage": 2, "data": 2}
LLAMA = Llama(layers=32, vocabulary=32000, uses_cudnn=True, batch=32, length=2048)
ETHERNET = replace(tz.Hardware.preset("h100"), network_bandwidth=200e9 / 64)


@cache
def exported(model):
    return tz.load(model.export())


@cache
def report_of(count):
    source = exported(Decoder(batch=4 * count, dtype="bfloat16"))
    return tz.explain(tz.shard(source, staged(MESH, count, 2)), hardware="h100")


def along(report, axis):
    return sum(row.wire_bytes for row in report.collectives if row.axes == (axis,))


def test_more_microbatches_take_no_more_memory_and_reduce_no_more_gradients():
    few, many = report_of(8), report_of(32)
    assert few.pipeline.residual_bytes == many.pipeline.residual_bytes > 0
    assert many.memory.temporaries < 1.1 * few.memory.temporaries
    assert along(many, "data") < 1.1 * along(few, "data")


def test_the_report_has_the_bubble_a_stages_memory_and_the_traffic():
    report = report_of(8)
    account, layer = report.pipeline, 2 * WIDTH * 16 + 2 * WIDTH * 2
    assert (account.stages, account.microbatches, account.bubble) == (2, 8, pytest.approx(1 / 17))
    assert account.weight_bytes == pytest.approx(2 * layer * 2, rel=0.05)  # two layers, in bf16
    assert account.gradient_bytes >= 2 * layer * 4
    # Each way, there are 17 ticks, and one more send for each of 4 rounds.
    assert account.activation_wire_bytes == 2 * (17 + 4) * (2 * LENGTH * WIDTH * 2)
    assert "the bubble is 6%" in str(report) and 'id="schedule"' in report.to_html()
    assert not {"split-layers", "unused-axis"} & {finding.kind for finding in report.findings}


def test_layers_that_are_split_without_the_table_get_a_finding():
    plan = tz.Plan(MESH, {"params/layers/**": ["stage"]})
    findings = tz.explain(tz.shard(exported(Decoder()), plan)).findings
    (finding,) = (finding for finding in findings if finding.kind == "split-layers")
    assert '[pipeline] table with axis = "stage"' in finding.fix


def test_the_plan_is_read_back_and_another_needs_the_source():
    plan = staged(MESH, 4, 2, existing="replace")
    program = tz.load(tz.shard(exported(Decoder()), plan).to_bytes())
    assert tz.extract_plan(program) == plan == tz.Plan.loads(plan.dumps())
    with pytest.raises(tz.TenzrError, match="start from the source"):
        tz.shard(program, staged(MESH, 2))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"microbatches": None}, r"needs \[microbatches\]"),
        ({"pipeline": {"axis": "stages"}}, 'no axis "stages".*"stage"'),
        (
            {"pipeline": {"axis": "stage", "interleave": 3}},
            "more than the 2 of the scan's 4 layers",
        ),
        ({"pipeline": {"axis": "stage", "interleave": 0}}, "positive integer"),
        ({"pipeline": {}}, "needs the mesh axis of the stages"),
        ({"activations": {"sequence": "stage"}}, r"\[activations\] cannot use it too"),
    ],
)
def test_a_table_that_cannot_work_is_refused(changes, message):
    with pytest.raises(tz.TenzrError, match=message):
        tz.shard(exported(Decoder()), revised(staged(MESH, 4), **changes))


def unrolled(params, x):
    for w in params:
        x = jnp.tanh(x @ w)
    return x


def backwards(params, x):
    return jax.lax.scan(lambda x, w: (x @ w, None), x, params, reverse=True)[0]


def until_small(params, x):
    def layer(x, w):
        return x @ jax.lax.while_loop(lambda w: w.max() > 1, lambda w: w / 2, w), None

    return jax.lax.scan(layer, x, params)[0]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (unrolled, r"(?s)layers are unrolled.*jax\.lax\.scan"),
        (backwards, r"while .*test_with_plans.py:\d+ does not scan over a stack of weights from"),
        (until_small, r"while .*test_with_plans.py:\d+ is in a layer, and its trip count"),
    ],
)
def test_a_step_that_cannot_run_in_stages_is_refused_with_the_op(function, message):
    source = tz.export(function, normal(2, 4, 4), normal(4, 4))
    with pytest.raises(tz.TenzrError, match=message):
        tz.shard(source, staged({"stage": 2}, 2, args={}, batch="x"))


def plan_for(model, devices, hardware, **options):
    return tz.autoshard(exported(model), devices, hardware=hardware, compiler="none", **options)


def test_the_planner_puts_stages_across_a_slow_network_and_none_inside_a_node():
    plan = plan_for(LLAMA, 16, ETHERNET)
    assert plan.mesh.axis_names[0] == plan.pipeline.axis and plan.microbatches.count > 1
    report = tz.explain(tz.shard(exported(LLAMA), plan), hardware=ETHERNET)
    crossing = [row for row in report.collectives if row.network_bytes]
    assert all(plan.pipeline.axis in row.axes for row in crossing)
    assert len(plan.dumps().splitlines()) <= 60
    assert plan_for(replace(LLAMA, layers=2), 8, "h100").pipeline is None


def test_pinned_stages_store_a_share_of_layers_that_they_do_not_divide():
    model, pins = replace(LLAMA, layers=7), {"stages": 4, "fsdp": 2, "interleave": 2}
    plan = plan_for(model, 8, "h100", strategy=pins, microbatches=8, remat=False)
    assert (plan.pipeline.interleave, plan.microbatches.count) == (2, 8)
    arguments = tz.explain(tz.shard(exported(model), plan)).arguments
    assert sum(a.bytes_per_device for a in arguments) < 1.01 * sum(a.nbytes for a in arguments) / 8


@pytest.mark.slow
def test_the_planner_says_what_scanning_unrolled_layers_would_gain():
    model = replace(LLAMA, layers=4, scanned=False, vocabulary=1024, batch=8)
    one_in_a_node = replace(ETHERNET, node_size=1, network_bandwidth=5e9, memory=12 * 2**30)
    assert "If its layers were scanned, a pipeline" in plan_for(model, 2, one_in_a_node).comment
    with pytest.raises(tz.TenzrError, match=r"(?s)layers are unrolled.*jax\.lax\.scan"):
        plan_for(model, 2, one_in_a_node, strategy={"stages": 2})


@pytest.mark.cuda
def test_the_estimate_of_a_pipeline_is_near_the_gpu_compilers():
    pins = {"stages": 2, "fsdp": 2, "tensor": 2, "sequence_parallel": 1, "interleave": 2}
    model = replace(LLAMA, layers=4)
    plan = plan_for(model, 8, "h100", strategy=pins, microbatches=2, remat=False)
    program = tz.shard(exported(model), plan)
    sizes = dict(zip(plan.mesh.axis_names, plan.mesh.shape, strict=True))
    compiled = stock.compile_for_h100s(program, sizes, plan.compiler_options)
    report = tz.explain(program, hardware="h100")
    assert report.step_seconds == pytest.approx(replay.seconds(compiled, 8), rel=0.15)
    assert report.memory.peak == pytest.approx(stock.peak(compiled), rel=0.2)
