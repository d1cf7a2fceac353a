"""Named strategies: what each splits, how they are pinned and placed, and which one wins."""

import re
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import optax
import pytest
from gpu import replay, stock
from gpu.llama import Llama
from graphs import f32
from structure.zoo import Transformer
from support import specs

import tenzr_mlir as tz
from tenzr_mlir.planner.search import Search
from tenzr_mlir.planner.strategy import JOBS

SLOW = tz.Hardware(flops=1e9, bandwidth=1e9)  # splitting pays even at these sizes
H100 = tz.Hardware.preset("h100")
ETHERNET = replace(H100, network_bandwidth=200e9 / 64)
TINY = Transformer(8, 16, 32, heads=8, kv_heads=2, hidden=64, vocabulary=48, layers=2, scanned=True)
MIXTURE = Llama(2, 32, heads=4, kv_heads=4, hidden=48, vocabulary=40, length=16, experts=4)
LLAMA = Llama(layers=8, uses_cudnn=True, batch=16, length=4096)


@cache
def step(**changes):
    return replace(TINY, **changes).export_training(optax.adam(0.1))


@cache
def exported(model, platform="cuda"):
    return tz.load(model.export(platform))


def plan_for(source, mesh=8, hardware=SLOW, **options):
    return tz.autoshard(source, mesh, hardware=hardware, compiler="none", **options)


def report_of(source, plan, hardware=SLOW):
    return tz.explain(tz.shard(source, plan), hardware=hardware)


def axes_of(plan):
    return dict(zip(plan.mesh.axis_names, plan.mesh.shape, strict=True))


def assert_is_sound(source, plan):
    report = report_of(source, plan)
    assert report.flops * plan.mesh.size <= 1.1 * tz.explain(source).flops
    assert "conflicting-rules" not in [finding.kind for finding in report.findings]
    assert len(plan.dumps().splitlines()) <= 60
    return report


@pytest.mark.parametrize(
    ("pins", "name", "shards"),
    [
        ({"data": 8}, "data parallel", (1, 1)),
        ({"data": 8, "zero": True}, "ZeRO", (1, 8)),
        ({"fsdp": 8}, "FSDP", (8, 8)),
        ({"data": 2, "fsdp": 4}, "HSDP", (4, 4)),
        ({"data": 4, "tensor": 2, "sequence_parallel": False}, "data + tensor parallel", (2, 2)),
        ({"fsdp": 2, "context": 4}, "FSDP + context parallel", (8, 8)),
    ],
)
def test_a_pinned_strategy_splits_all_the_work_and_its_own_share_of_the_state(pins, name, shards):
    plan = plan_for(step(), strategy=pins)
    assert axes_of(plan) == {job: n for job, n in pins.items() if not isinstance(n, bool)}
    assert plan.comment.startswith(f"Strategy: {name} (")
    shares = {
        a.path: a.nbytes // a.bytes_per_device for a in assert_is_sound(step(), plan).arguments
    }
    assert (shares["params/layers/up"], shares["opt/0/mu/layers/up"]) == shards


@pytest.mark.parametrize(
    ("mesh", "pins", "changes"),
    [
        (8, {"context": 8}, {"remat": True}),  # four devices to a KV head
        (8, {"context": 2, "tensor": 2, "sequence_parallel": 1}, {"scanned": False, "tied": True}),
        pytest.param({"x": 8}, {"fsdp": 2, "context": 4}, {}, marks=pytest.mark.slow),
        pytest.param({"x": 8}, {"fsdp": 4, "tensor": 2}, {}, marks=pytest.mark.slow),
        pytest.param(8, {"spare": 2, "fsdp": 4}, {"attention": "repeat"}, marks=pytest.mark.slow),
    ],
)
def test_the_results_are_the_sources(mesh, pins, changes):
    source = step(**changes)
    assert tz.check(source, tz.shard(source, plan_for(source, mesh, strategy=pins))).ok


def test_context_parallelism_exchanges_heads_and_gathers_no_sequence():
    report = report_of(step(), plan_for(step(), 4, strategy={"context": 4}))
    in_attention = [c for c in report.collectives if len(c.shape) > 3]
    assert any(c.kind == "all-to-all" for c in in_attention)
    # A device receives one whole KV head, of the two, and nothing larger.
    assert {c.shape for c in in_attention if c.kind == "all-gather"} == {(8, 16, 1, 4)}


def test_more_devices_than_heads_split_the_queries():
    source = step(heads=2, kv_heads=1, head_size=16)
    plan = plan_for(source, strategy={"context": 8})
    assert_is_sound(source, plan)
    assert "repeat" not in plan.comment


def test_layers_with_only_a_width_are_left_to_the_solver():
    def loss(weights, x):
        for weight in weights:
            x = x + jnp.tanh(x @ weight)
        return x.sum()

    source = tz.export(jax.grad(loss), [f32(256, 256)] * 3, f32(4, 256))
    assert_is_sound(source, plan_for(source))


def test_a_pinned_plans_strategy_stands_and_its_comment_is_written_anew():
    first = plan_for(step(), strategy={"fsdp": 4, "tensor": 2})
    again = plan_for(step(), pinned=first)
    assert again.activations == first.activations and again.comment.count("Strategy: ") == 1
    with pytest.raises(tz.TenzrError, match="Give only one"):
        plan_for(step(), pinned=first, strategy={"fsdp": 8})


def test_experts_are_split_and_their_tokens_travel():
    source = exported(MIXTURE, "cpu")
    plan = plan_for(source, strategy={"fsdp": 2, "experts": 4})
    report = assert_is_sound(source, plan)
    assert specs(report.arguments)["weights/layers/up"] == tz.P(None, "experts", "fsdp", None)
    assert any(c.kind == "all-to-all" and c.axes == ("experts",) for c in report.collectives)


def test_the_degrees_that_are_left_out_are_searched():
    axes = axes_of(plan_for(step(), strategy={"tensor": 2}))
    assert axes.pop("tensor") == 2 and axes and "spare" not in axes
    assert axes_of(plan_for(step(), strategy={"tensor": 8, "stages": 1})) == {"tensor": 8}


@pytest.mark.parametrize("pins", [{"fsdp": 2, "context": 4}, {"fsdp": 4, "tensor": 2}])
def test_one_axis_does_two_jobs(pins):
    plan = plan_for(step(), {"x": 8}, strategy=pins)
    assert axes_of(plan) == {"x": 8} and "x:(" in plan.dumps()
    assert_is_sound(step(), plan)
    tz.shard(step(), plan).to_exported()  # which refuses a sub-axis in the signature


@pytest.mark.parametrize(("for_tensor", "for_fsdp"), [("tensor", "fsdp"), ("model", "data")])
def test_an_axis_that_is_named_for_a_job_gets_it(for_tensor, for_fsdp):
    plan = plan_for(step(), {for_tensor: 2, for_fsdp: 2}, strategy={"fsdp": 2, "tensor": 2})
    assert (plan.activations.batch, plan.activations.features) == ((for_fsdp,), (for_tensor,))


def test_a_cache_is_split_by_more_devices_than_it_has_heads():
    source = replace(TINY, batch=1, sequence=1).export_decoding(context=32)
    plan = plan_for(source, strategy={"tensor": 8})
    assert axes_of(plan) == {"tensor": 2, "group": 4}
    assert specs(tz.shard(source, plan).arguments)["past/0"][3] == ["tensor"]


@pytest.mark.parametrize(
    ("mesh", "strategy", "message"),
    [
        (8, {"tensor": 3}, "multiply to 3, which does not divide the number of devices, 8"),
        (8, dict.fromkeys(JOBS[1:], 1), "1, which is not"),
        (16, {"tensor": 16}, "tensor=16 does not divide the 8 heads"),
        (16, {"data": 4, "fsdp": 4}, "data=4,fsdp=4 would split the batch 16 ways"),
        (32, {"context": 32}, "context=32 does not divide the sequence of 16"),
        (8, {"experts": 2}, "needs a mixture of experts"),
        (8, {"stages": 8}, "8 stages need as many layers, and the scan has 2"),
        (8, {"tensors": 2}, 'no degree "tensors".*"tensor"'),
        (8, {"fsdp": 0}, "positive integer"),
        (8, {"zero": 2}, "1 or 0"),
        (8, {"fsdp": 8, "zero": 1}, "zero=1 needs a data degree"),
        (8, {"data": 2, "fsdp": 1, "tensor": 1, "context": 1}, "add spare=2"),
        (8, "fsdp", "Give degrees"),
        ({"x": 8}, {"data": 2, "tensor": 4}, "part of an axis"),
    ],
)
def test_degrees_that_cannot_work_are_refused_with_the_cause(mesh, strategy, message):
    with pytest.raises(tz.TenzrError, match=message):
        plan_for(step(), mesh, strategy=strategy)


def test_degrees_must_suit_the_microbatches_and_the_weights():
    with pytest.raises(tz.TenzrError, match="2 microbatches cannot go with FSDP.* 8 ways"):
        plan_for(step(), strategy={"fsdp": 8}, microbatches=2)
    with pytest.raises(tz.TenzrError, match="fsdp=3 divides no dimension"):
        plan_for(step(batch=3), 3, strategy={"fsdp": 3})


def test_an_odd_vocabulary_is_split_unevenly():
    source = step(vocabulary=1031, tied=True)
    plan = plan_for(source, strategy={"fsdp": 2, "tensor": 4})
    assert_is_sound(source, plan)
    assert tz.check(source, tz.shard(source, plan)).ok


def test_the_comment_gives_the_flag_that_finds_the_plan_again(tmp_path, command):
    step().save(model := tmp_path / "step.mlirbc")
    flags = ("auto", model, "--mesh", "8", "--flops", "1e9", "--bandwidth", "1e9")
    found = tz.Plan.loads(command(*flags).stdout)
    pins = re.match(r"Strategy: .* \((.*)\)\.$", found.comment, re.MULTILINE)[1]
    assert tz.Plan.loads(command(*flags, "--strategy", pins).stdout) == found


def test_the_solver_runs_on_a_transformer_only_on_request():
    def is_solved(**options):
        said = []
        plan_for(step(layers=1, scanned=False), {"x": 2}, progress=said.append, **options)
        return any(line.startswith("Solving") for line in said)

    assert not is_solved() and is_solved(strategy="search")


def test_a_plan_for_two_layers_shards_five_alike():
    plan = plan_for(step(scanned=False), strategy={"fsdp": 4, "tensor": 2})
    placed = specs(assert_is_sound(step(scanned=False, layers=5), plan).arguments)
    assert placed["params/layers/4/up"] == placed["params/layers/0/up"] == tz.P("fsdp", "tensor")


def test_among_ties_the_simpler_strategy_wins():
    free_links = tz.Hardware(flops=1e6, bandwidth=1e15, latency=0)
    assert axes_of(plan_for(step(), hardware=free_links)) == {"data": 8}


def test_a_refusal_adds_up_and_names_the_fewest_devices():
    limit, options = "200KiB", {"microbatches": 1}
    with pytest.raises(tz.TenzrError, match="No plan was found") as caught:
        plan_for(step(), 2, memory_limit=limit, **options)
    message = str(caught.value)
    parts = re.findall(r"^ +(?:and a margin of )?([\d.]+) KiB (?:of|for)", message, re.MULTILINE)
    needed = int(re.search(r"needs is .*? \(([\d,]+) bytes", message)[1].replace(",", ""))
    assert sum(map(float, parts)) == pytest.approx(needed / 1024, rel=0.002)
    assert re.search(r"temporaries \(.*activations \d.*", message)
    fewest = int(re.search(r"The fewest that would do are (\d+)", message)[1])
    with pytest.raises(tz.TenzrError, match=f"The fewest that would do are {fewest}:"):
        plan_for(step(), 3, memory_limit=limit, **options)  # on which nothing can be split
    plan_for(step(), fewest, memory_limit=limit, **options)
    with pytest.raises(tz.TenzrError, match="No plan was found"):
        plan_for(step(), fewest // 2, memory_limit=limit, **options)


@pytest.mark.parametrize(
    ("spare", "pins"),
    [(4, {"fsdp": 4}), (2, {"fsdp": 4}), (2, {"fsdp": 2, "context": 2})],
)
def test_a_spare_axis_adds_no_traffic(spare, pins):
    plans = (plan_for(step(), 4 * n, H100, strategy={"spare": n, **pins}) for n in (1, spare))
    without, beside = (report_of(step(), plan, H100) for plan in plans)
    # In jaxlib 0.10, equal constraints are not merged, so the backward pass gathers the head again.
    head = 4 * TINY.width * TINY.vocabulary * 3 // 4 if jax.__version_info__ < (0, 11) else 0
    assert beside.wire_bytes <= 1.02 * without.wire_bytes + head
    assert not any("spare" in collective.axes for collective in beside.collectives)


@pytest.mark.slow
def test_a_llama_gets_fsdp_in_a_few_lines_that_outlive_its_batch():
    model, said = Llama(batch=16), []
    found = plan_for(exported(model), {"x": 8}, H100, progress=said.append)
    table = next(line for line in said if line.startswith("Plan ")).splitlines()
    assert [row.split("  ")[0] for row in table[1:4]] == ["data parallel", "ZeRO", "FSDP"]
    assert table[1].endswith("over the memory limit")
    assert table[4].startswith("FSDP, selective remat  ") and table[4].endswith("chosen")
    assert len(found.dumps().splitlines()) < 40
    placed = specs(tz.shard(replace(model, batch=64, length=512).export(), found).arguments)
    assert placed["tokens"] == placed["targets"] == tz.P("x", None)
    assert all(spec[0] == [] for path, spec in placed.items() if "/layers/" in path)
    alone = tz.Plan(found.mesh, found.args, found.results, compiler_options=found.compiler_options)
    seconds = [report_of(exported(model), plan, H100).step_seconds for plan in (found, alone)]
    assert f"{seconds[1] / seconds[0]:.2f} times as long" in found.comment


@pytest.mark.slow
def test_one_long_sequence_gains_from_twice_the_devices_on_any_mesh():
    source = exported(replace(LLAMA, batch=1, length=65536))
    plans = (plan_for(source, mesh, H100) for mesh in (16, {"x": 32}, 32, 64))
    half, flat, full, double = (report_of(source, plan, H100).step_seconds for plan in plans)
    assert double <= full < 0.65 * half and flat < 1.1 * full


@pytest.mark.slow
def test_a_crowd_of_plans_that_just_miss_the_limit_does_not_hide_the_fast_one_that_fits():
    source = exported(Llama(80, 8192, 64, hidden=28672, batch=512, length=1024, uses_cudnn=True))
    recipe = {"fsdp": 32, "tensor": 8, "sequence_parallel": 1}
    plans = (plan_for(source, 256, H100, memory_limit="10GB", strategy=s) for s in (None, recipe))
    found, pinned = (report_of(source, plan, H100).step_seconds for plan in plans)
    assert found < 1.05 * pinned


def test_a_cache_with_one_head_is_split_by_the_solver():
    source = replace(TINY, batch=1, sequence=1, kv_heads=1).export_decoding(context=4096)
    report = report_of(source, plan_for(source, {"x": 4}, memory_limit="400KiB"))
    caches = [argument for argument in report.arguments if argument.path.startswith("past")]
    assert [cache.nbytes // cache.bytes_per_device for cache in caches] == [4, 4]


@pytest.mark.slow
def test_devices_behind_a_slow_network_stay_spare():
    source = exported(replace(LLAMA, layers=32, batch=8))
    # With microbatches, a pipeline would put the other nodes to use.
    node, cluster = (plan_for(source, devices, ETHERNET, microbatches=1) for devices in (8, 64))
    assert axes_of(cluster)["spare"] == 8
    report = report_of(source, cluster, ETHERNET)
    assert not any("spare" in collective.axes for collective in report.collectives)
    assert report.step_seconds < 1.01 * report_of(source, node, ETHERNET).step_seconds


@pytest.mark.slow
@pytest.mark.parametrize("hardware", [H100, ETHERNET], ids=["InfiniBand", "Ethernet"])
def test_the_quick_cost_agrees_with_the_estimate(hardware, monkeypatch):
    searches, best = [], Search.best
    monkeypatch.setattr(Search, "best", lambda search: searches.append(search) or best(search))
    plan_for(exported(replace(LLAMA, layers=32, batch=64)), 32, hardware)
    (search,) = searches
    assert len(search.board.candidates) >= 4
    for candidate in search.board.candidates.values():
        quick, (seconds, footprint, *_) = candidate.option.cost, candidate.estimated
        assert quick.seconds == pytest.approx(seconds, rel=0.2)
        assert quick.peak == pytest.approx(footprint.memory.peak, rel=0.2)


@pytest.mark.cuda
def test_the_plan_states_the_replay_of_its_own_compile_under_the_better_options():
    source, said = exported(replace(LLAMA, vocabulary=8192)), []
    plan = tz.autoshard(source, 16, hardware="h100", strategy={"fsdp": 16}, progress=said.append)
    assert plan.compiler_options["optimization_level"] == 19
    assert "(fsdp=16), remat saving matmuls, O1." in plan.comment
    assert sum(line.startswith("Compile") for line in said) == 2
    compiled = tz.explain(tz.shard(source, plan), compiled=True, hardware="h100").step_seconds
    assert f"A step takes {compiled * 1e3:.3g} ms by a replay" in plan.comment
    assert "optimization_level" not in plan_for(source, 16, H100).compiler_options


@pytest.mark.cuda
@pytest.mark.slow
def test_the_schedule_between_nodes_is_that_of_stock_jax(tmp_path):
    source, sizes = exported(Llama(layers=2, vocabulary=8192, batch=16)), {"fsdp": 16}
    plan = plan_for(source, 16, H100, strategy=sizes)
    sharded, ours = tz.shard(source, plan), tmp_path / "step.hlo"
    tz.explain(sharded, hardware=H100, hlo=ours)
    theirs = stock.compile_for_h100s(sharded, sizes, plan.compiler_options)
    compiled = SimpleNamespace(as_text=ours.read_text)
    assert replay.seconds(compiled, 16) == pytest.approx(replay.seconds(theirs, 16), rel=1e-4)


@pytest.mark.cuda
@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "pins"),
    [
        (32, {"fsdp": 2, "context": 16}),
        (32, {"data": 2, "fsdp": 2, "context": 2, "tensor": 4, "sequence_parallel": 1}),
        ({"x": 32}, {"fsdp": 4, "tensor": 8, "sequence_parallel": 0}),
        (64, {"spare": 8, "fsdp": 4, "tensor": 2, "sequence_parallel": 0}),
    ],
)
def test_the_estimate_of_a_strategy_is_near_its_compile_on_a_slow_network(mesh, pins):
    source = exported(replace(LLAMA, layers=4, batch=4, length=8192))
    sharded = tz.shard(source, plan_for(source, mesh, ETHERNET, strategy=pins))
    estimated, compiled = (tz.explain(sharded, way, hardware=ETHERNET) for way in (False, True))
    assert estimated.step_seconds == pytest.approx(compiled.step_seconds, rel=0.15)
