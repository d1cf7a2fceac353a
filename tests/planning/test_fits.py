"""A plan that `auto` says fits does so on the cluster, under the plan's own compiler options."""

import jax
import jax.numpy as jnp
import pytest
from gpu import stock
from graphs import f32
from support import export, mlp, mlp_export, normal, slow

import tenzr_mlir as tz
from tenzr_mlir.xla.gpu_targets import topology

MIB = 2**20
LATENCY_HIDING, TRITON = stock.OPTIONS


def bf16(*shape):
    return jax.ShapeDtypeStruct(shape, "bfloat16")


def kinds(report):
    return [finding.kind for finding in report.findings]


def decoding(layout, heads=8, steps=1):
    """Attention over a cache of two tensors, each of 4 MiB a head."""

    def attend(cache, query, at):
        new = query[:, :, 0]
        new = new[:, None] if layout == "bshd" else new[:, :, None]
        axis = layout.index("s")
        keys, values = (jax.lax.dynamic_update_slice_in_dim(old, new, at, axis) for old in cache)
        weights = jax.nn.softmax(jnp.einsum(f"bhgd,{layout}->bhgs", query, keys))
        return (keys, values), jnp.einsum(f"bhgs,{layout}->bhgd", weights, values)

    def step(cache, query, at):
        if steps == 1:
            return attend(cache, query, at)
        return jax.lax.fori_loop(0, steps, lambda n, s: attend(*s, at + n), (cache, query))

    sizes = {"b": 8, "s": 2048, "h": heads, "d": 128}
    cache, at = (bf16(*map(sizes.get, layout)),) * 2, jax.ShapeDtypeStruct((), "int32")
    return tz.export(step, cache, bf16(8, heads, 4, 128), at, hardware="h100", donate_argnums=0)


@pytest.mark.parametrize(
    ("model", "copied_mib"),
    [
        ({"layout": "bshd"}, 32),  # one tensor at a time
        ({"layout": "bshd", "steps": 4}, 64),  # the loop carries copies of both
        ({"layout": "bhsd"}, 0),
        ({"layout": "bshd", "heads": 1}, 4 if jax.__version_info__ < (0, 12, 1) else 0),
    ],
)
def test_the_estimate_counts_the_copy_of_a_cache(model, copied_mib):
    temporaries = tz.explain(decoding(**model), hardware="h100").memory.temporaries
    assert copied_mib * MIB <= temporaries <= (copied_mib + 3) * MIB


def test_the_copy_of_a_cache_takes_time():
    copied, read = (tz.explain(decoding(order), hardware="h100") for order in ("bshd", "bhsd"))
    assert copied.step_seconds > 2 * read.step_seconds


@pytest.mark.cuda
@pytest.mark.parametrize("model", [{"layout": "bshd"}, {"layout": "bshd", "steps": 4}])
def test_the_margin_covers_the_compilers_copies(model):
    program = tz.shard(decoding(**model), tz.Plan({"x": 1}, compiler_options=stock.OPTIONS))
    peak = stock.peak(stock.compile_for_h100s(program, {"x": 1}, stock.OPTIONS))
    assert peak > 96 * MIB
    with pytest.raises(tz.TenzrError, match="and a margin of"):
        tz.autoshard(program, {"x": 1}, peak - 1, "h100", compiler="none")


def test_the_estimate_keeps_a_margin_on_the_temporaries():
    source = export(lambda x, w: jnp.tanh(x @ w) @ w.T, f32(512, 8), f32(8, 512))
    peak = tz.explain(source, hardware="tpu-v5e").memory.peak
    options = {"hardware": "tpu-v5e", "microbatches": 1}
    with pytest.raises(tz.TenzrError, match=r"a margin of .* for the estimate's error"):
        tz.autoshard(source, 1, int(peak * 1.5), **options)
    assert "That leaves a margin" in tz.autoshard(source, 1, int(peak * 1.6), **options).comment

    def findings(share):
        return kinds(tz.explain(source, hardware="tpu-v5e", memory_limit=int(peak * share)))

    assert [findings(share) for share in (0.9, 1.5, 1.6)] == [
        ["over-memory-limit"],
        ["near-memory-limit"],
        [],
    ]


@pytest.mark.parametrize("compiler", ["none", slow("cpu")])
def test_room_is_left_for_weights_that_are_baked_in(compiler):
    table = normal(1024, 512)
    source = export(lambda x: x @ table, f32(8, 1024))
    with pytest.raises(
        tz.TenzrError, match=r"a margin of 2\.0 MiB for .*weights that are baked in"
    ) as refusal:
        tz.autoshard(source, 1, "2MiB", compiler=compiler)
    assert "More devices alone do not help: each holds all" in str(refusal.value)


def decode(caches, new):
    keys, values = (jax.lax.dynamic_update_slice_in_dim(c, new, 7, axis=1) for c in caches)
    scores = jnp.einsum("bqhd,bkhd->bhqk", jnp.tile(new, (1, 4, 1, 1)), keys)
    return (keys, values), jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), values)


UNCOUNTED = {
    "a copy of a cache": (decode, ((bf16(8, 1024, 4, 128),) * 2, bf16(8, 1, 4, 128))),
    "2.0 MiB of temporaries": (
        lambda window, new: jnp.concatenate([window[:, 1:], new], axis=1),
        (bf16(8, 1024, 128), bf16(8, 1, 128)),
    ),
    "the scratch space of a sort": (lambda x: jax.lax.top_k(x, 64), (bf16(16, 65536),)),
}


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:Some donated buffers")
@pytest.mark.parametrize("cause", UNCOUNTED)
def test_room_is_left_for_what_the_estimate_does_not_count(cause):
    function, shapes = UNCOUNTED[cause]
    source = tz.export(function, *shapes, hardware="h100", donate_argnums=0)
    peak = tz.explain(source, compiled=True, hardware="h100").memory.peak
    with pytest.raises(tz.TenzrError, match=cause):
        tz.autoshard(source, 1, peak - 1, "h100", compiler="none", microbatches=1)


@pytest.mark.parametrize(
    ("hardware", "devices", "expected"),
    [
        (tz.Hardware.preset("h100"), 64, "8x1x8"),
        (tz.Hardware.preset("h100"), 12, "2x1x8"),
        (tz.Hardware.preset("h100"), 2, "1x1x2"),
        (tz.Hardware.preset("h100", node_size=4), 16, "4x1x4"),
        (tz.Hardware.preset("gb200"), 64, "1x16x4"),
        (tz.Hardware.preset("gb200"), 128, "2x18x4"),
    ],
)
def test_each_nvlink_domain_is_a_partition(hardware, devices, expected):
    assert topology(hardware, devices) == expected


@pytest.mark.cuda
def test_the_peak_is_that_of_the_clusters_compile_under_the_plans_options():
    weights = [{"up": bf16(4096, 4096), "down": bf16(4096, 4096)}] * 3
    gradient = jax.grad(lambda params, x: mlp(params, x).astype("float32").sum())
    source = tz.export(gradient, weights, bf16(65536, 4096), hardware="h100")
    fsdp = tz.Plan({"x": 16}, {"**": ["x"]}, {"**": ["x"]})
    plan = tz.autoshard(source, fsdp.mesh, "none", "h100", fsdp, arguments_only=True)
    assert plan.compiler_options == stock.OPTIONS
    program = tz.shard(source, plan)
    on_the_cluster = stock.compile_for_h100s(program, {"x": 16}, plan.compiler_options)
    report = tz.explain(program, compiled=True, hardware="h100")
    assert report.memory.peak == pytest.approx(stock.peak(on_the_cluster), rel=0.001)


@pytest.mark.cuda
def test_a_plans_options_override_the_flags(monkeypatch, tmp_path):
    monkeypatch.setenv("XLA_FLAGS", f"--{TRITON}=true")
    source = tz.export(lambda a, b: a.astype("bfloat16") @ b, f32(256, 512), bf16(512, 128))
    for uses_triton in (False, True):
        program = tz.shard(source, tz.Plan({"x": 1}, compiler_options={TRITON: uses_triton}))
        tz.explain(program, hardware="h100", hlo=tmp_path / f"{uses_triton}.hlo")
        assert ("__cublas" in (tmp_path / f"{uses_triton}.hlo").read_text()) != uses_triton


@pytest.mark.cuda
def test_the_flags_that_were_compiled_with_go_into_the_plan(monkeypatch):
    flags = "memory_limit_slop_factor=112", "enable_triton_gemm=0", "cuda_data_dir=/opt/cuda"
    monkeypatch.setenv("XLA_FLAGS", " ".join(f"--xla_gpu_{flag}" for flag in flags))
    assert tz.autoshard(mlp_export(), 2, "none", "h100").compiler_options == {
        LATENCY_HIDING: True,
        TRITON: False,
        "xla_gpu_memory_limit_slop_factor": 112,
    }


@pytest.mark.cuda
def test_room_is_left_for_cudnns_workspace():
    def loss(query, key):
        return jax.nn.dot_product_attention(query, key, key, implementation="cudnn").sum()

    source = tz.export(jax.grad(loss), bf16(1, 512, 8, 128), bf16(1, 512, 2, 128), hardware="h100")
    # That is eight bytes for each element of the query.
    comment = tz.autoshard(source, 1, hardware="h100").comment
    assert "a margin of 4.0 MiB for cuDNN's workspace" in comment


def test_the_options_follow_the_step_the_pins_and_the_hardware():
    def options(pinned=None):
        return tz.autoshard(mlp_export(), 2, None, "h100", pinned, compiler="none").compiler_options

    assert options() == {LATENCY_HIDING: True, TRITON: True}  # it does not train
    assert options(tz.Plan({"x": 2}, compiler_options={TRITON: False})) == stock.OPTIONS
    assert not tz.autoshard(mlp_export(), 2, hardware="tpu-v5e").compiler_options


def test_the_estimate_promises_nothing_under_an_option_that_it_does_not_know():
    pinned = tz.Plan({"x": 2}, compiler_options={"xla_gpu_enable_cublaslt": True})
    with pytest.raises(tz.TenzrError, match="does not know how xla_gpu_enable_cublaslt changes"):
        tz.autoshard(mlp_export(), 2, None, "h100", pinned, compiler="none")
    assert "unmodelled-option" in kinds(tz.explain(tz.shard(mlp_export(), pinned), hardware="h100"))


@pytest.mark.parametrize(
    ("hardware", "options", "is_hidden"),
    [
        ("h100", {}, True),
        ("h100", {LATENCY_HIDING: False}, False),
        ("a100", {}, False),
        ("a100", {LATENCY_HIDING: True}, True),
    ],
)
def test_collectives_overlap_only_if_the_options_let_them(hardware, options, is_hidden):
    source = export(lambda x, a, b: x @ a @ b, *[bf16(8192, 8192)] * 3)
    plan = tz.Plan({"x": 2}, {"*": ["x"]}, {"result": ["x"]}, compiler_options=options)
    report = tz.explain(tz.shard(source, plan), hardware=hardware)
    exposed = report.wire_seconds / sum(op.seconds for op in report.collectives)
    assert exposed == pytest.approx(0.5 if is_hidden else 1)


XY, YX = ["x", "y"], ["y", "x"]
# The axes that a gradient is summed over, how it is stored, and whether a GPU scatters it.
GRADIENTS = [
    (XY, [XY], True),
    (XY, [YX], True),
    (["x"], [None, "x"], True),
    (XY, ["y", "x"], False),
    (XY, ["x", "y"], False),
    (["x"], [XY], False),
    (["y"], ["y"], False),
    (["y"], [None, XY], False),
]


def gradient(summed, stored):
    source = tz.export(lambda a, b: a.T @ b, bf16(4096, 256), bf16(4096, 512), hardware="h100")
    return tz.shard(source, tz.Plan({"x": 4, "y": 2}, {"*": [summed]}, {"result": stored}))


@pytest.mark.parametrize(("summed", "stored", "is_scattered"), GRADIENTS)
def test_only_a_plain_scatter_is_credited_on_a_gpu(summed, stored, is_scattered):
    report = tz.explain(gradient(summed, stored), hardware="h100")
    assert ("reduce-scatter" in [op.kind for op in report.collectives]) == is_scattered


@pytest.mark.cuda
@pytest.mark.parametrize(("summed", "stored", "_"), GRADIENTS)
def test_a_gradients_wire_bytes_are_the_gpu_compilers(summed, stored, _):
    program = gradient(summed, stored)
    compiled = stock.count(stock.compile_for_h100s(program, {"x": 4, "y": 2}), 8)
    assert tz.explain(program, hardware="h100").wire_bytes == compiled.wire_bytes
