import jax
import jax.numpy as jnp
import pytest
from graphs import f32
from jax.experimental import pallas as pl
from jax.experimental.pallas.ops.tpu import flash_attention, splash_attention
from support import custom_calls

import tenzr_mlir as tz

BATCH, HEADS, LENGTH, SIZE = 8, 4, 1024, 128
QUERY = jax.ShapeDtypeStruct((BATCH, HEADS, LENGTH, SIZE), "bfloat16")
PRODUCT = 2 * BATCH * HEADS * LENGTH * LENGTH * SIZE
ROWS = tz.Plan({"x": 8}, {"#0": ["x"]})


def tanh(**options):
    def body(x, result):
        result[...] = jnp.tanh(x[...])

    def model(x, w):
        return pl.pallas_call(body, f32(*x.shape), name="squash", **options)(x @ w) @ w

    return tz.export(model, f32(1024, 256), f32(256, 256), hardware="tpu-v5e")


def splash(mask=splash_attention.CausalMask, is_fused=False):
    names = ["q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute"]
    sizes = {f"block_{name}": 256 for name in (*names, *["q_dq", "kv_dq"] * (not is_fused))}
    blocks = splash_attention.BlockSizes(**sizes, use_fused_bwd_kernel=is_fused)

    def attend(*inputs):
        masks = splash_attention.MultiHeadMask([mask((LENGTH, LENGTH))] * HEADS)
        options = {"head_shards": 1, "q_seq_shards": 1, "block_sizes": blocks}
        return jax.vmap(splash_attention.make_splash_mha(masks, **options))(*inputs)

    return attend


def gradient(attend):
    def loss(query, key, value):
        return attend(query, key, value).astype("float32").sum()

    return tz.export(jax.grad(loss, (0, 1, 2)), *[QUERY] * 3, hardware="tpu-v5p")


def test_it_runs_whole_in_a_manual_computation_with_a_warning():
    with pytest.warns(tz.TenzrWarning, match="squash runs whole.*jax.shard_map"):
        program = tz.shard(tanh(), ROWS)
    assert 'manual_axes={"x"}' in program.to_text()
    assert custom_calls(program) == [("tpu_custom_call", [(1024, 256)], [(1024, 256)])]


@pytest.mark.filterwarnings("error::tenzr_mlir.TenzrWarning")
def test_a_table_gives_its_flops_but_cannot_split_it():
    table = {"target": "squash", "dims": "r c -> r c", "flops": "5 r c"}
    program = tz.shard(tanh(), tz.Plan({"x": 8}, kernels=[table]))
    assert tz.explain(program).kernels[0].flops == 5 * 1024 * 256
    tables = [table | {"split": ["r"]}]
    in_parts = tz.Plan({"x": 1}, kernels=tables, microbatches=tz.Microbatches(2, "x"))
    for plan in (tz.Plan({"x": 8}, kernels=tables), in_parts):
        with pytest.raises(tz.TenzrError, match="grid is fixed"):
            tz.shard(tanh(), plan)


def test_a_cost_estimate_is_read_and_the_compile_says_that_it_lacks_the_kernel():
    source = tanh(cost_estimate=pl.CostEstimate(flops=777, transcendentals=1, bytes_accessed=99))
    report = tz.explain(source, compiled=True, hardware="tpu-v5e")
    (call,) = report.kernels
    assert (call.name, call.flops, call.bytes, call.is_estimated) == ("squash", 777, 99, True)
    assert report.flops == 777 + 2 * 2 * 1024 * 256 * 256
    assert "This compiler lacks squash" in " ".join(str(report).split())


@pytest.mark.parametrize(
    ("attend", "products"),
    [
        (splash(splash_attention.FullMask), [2, 3, 4]),
        (splash(is_fused=True), [2 * 10 / 16, 5 * 10 / 16]),  # 10 of 16 blocks are not masked out
        (flash_attention.flash_attention, [2, 3, 4]),
    ],
)
def test_the_flops_of_attention(attend, products):
    report = tz.explain(gradient(attend))
    assert sorted(each.flops / PRODUCT for each in report.kernels) == products
    assert "unknown-kernel" not in [each.kind for each in report.findings]


def test_under_a_shard_map_it_is_costed_and_planned_around():
    rows = jax.P("x")
    mesh = jax.sharding.AbstractMesh((8,), ("x",))
    mapped = jax.shard_map(splash(), mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)
    placed = jax.ShapeDtypeStruct(QUERY.shape, QUERY.dtype, sharding=jax.NamedSharding(mesh, rows))
    source = tz.export(lambda x: mapped(x, x, x), placed, hardware="tpu-v5p")
    plan = tz.autoshard(source, 8, hardware="tpu-v5p", compiler="cpu")
    report = tz.explain(tz.shard(source, plan))
    assert (report.flops, report.wire_bytes) == (2 * PRODUCT * 10 / 16 / 8, 0)
