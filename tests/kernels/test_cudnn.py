"""cuDNN attention. The oracle is JAX's own lowering at the local shapes, as under a shard_map."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as fused
from support import custom_calls

import tenzr_mlir as tz
from tenzr_mlir.ir.ops import nested_ops

MESH = {"data": 2, "model": 4}
LENGTH, SIZE = 128, 64


def bf16(*shape):
    return jax.ShapeDtypeStruct(shape, "bfloat16")


def inputs(batch=4, heads=16, kv_heads=4, bias=None, lengths=False, heads_first=False):
    def tensor(count):
        return bf16(batch, *(LENGTH, count)[:: -1 if heads_first else 1], SIZE)

    given = {"query": tensor(heads), "key": tensor(kv_heads), "value": tensor(kv_heads)}
    if bias:
        sizes = ({"b": batch, "n": heads, "1": 1}[each] for each in bias)
        given["bias"] = bf16(*sizes, LENGTH, LENGTH)
    counts = jax.ShapeDtypeStruct([batch], "int32")
    return given, dict.fromkeys(("q_seqlen", "kv_seqlen") if lengths else (), counts)


def step(shapes, **options):
    def loss(floats, lengths):
        return fused.dot_product_attention(**floats, **lengths, **options).astype("float32").sum()

    return tz.export(jax.grad(loss), *shapes, hardware="h100")


def calls(program):
    module = program.to_module()
    found = (op for op in nested_ops(module.operation) if op.name == "stablehlo.custom_call")
    return custom_calls(program), [
        {k: str(op.attributes[k]) for k in op.attributes} for op in found
    ]


def by_batch_and_heads(source, spec=("data", None, "model"), **options):
    return tz.shard(source, tz.Plan(MESH, {"**/query": [*spec]}, **options))


VARIANTS = {
    "grouped heads": ({}, {}),
    "causal": ({}, {"mask_type": fused.MaskType.CAUSAL, "sliding_window_length": 32}),
    "lengths": ({"lengths": True}, {"mask_type": fused.MaskType.PADDING_CAUSAL}),
    **{f"bias {each}": ({"bias": each}, {}) for each in ("bn", "1n", "b1", "11")},
    "heads first": ({"heads_first": True}, {"qkv_layout": "BNTH"}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_calls_are_those_that_jax_makes_for_a_shard(variant):
    shapes, options = VARIANTS[variant]
    spec = ("data", "model") if "qkv_layout" in options else ("data", None, "model")
    program = by_batch_and_heads(step(inputs(**shapes), **options), spec)
    assert calls(program) == calls(step(inputs(2, 4, 1, **shapes), **options))
    # The only traffic is the sum for the gradient of a bias that devices share.
    has_gradient = len(custom_calls(program)[1][2]) == 5
    shared = {
        axis for axis, size in zip(MESH, shapes.get("bias", "bn"), strict=True) if size == "1"
    }
    collectives = tz.explain(program).collectives
    assert {axis for each in collectives for axis in each.axes} == (
        shared if has_gradient else set()
    )


@pytest.mark.parametrize("kv_heads", [1, 2])
def test_with_fewer_key_heads_than_devices_their_gradients_are_summed(kv_heads):
    program = by_batch_and_heads(step(inputs(kv_heads=kv_heads)))
    assert calls(program) == calls(step(inputs(2, 4, 1)))
    for report in (tz.explain(program), tz.explain(program, compiled=True)):
        sums = [each.group_size for each in report.collectives if each.kind == "all-reduce"]
        assert sums == [4 // kv_heads] * 2


def test_a_split_sequence_is_gathered():
    program = by_batch_and_heads(step(inputs()), ("data", "model"))
    assert calls(program) == calls(step(inputs(batch=2)))
    assert "unpartitioned-op" in [each.kind for each in tz.explain(program).findings]


def test_it_moves_to_another_mesh():
    source = step(inputs(batch=8))
    plan = tz.Plan({"x": 8}, {"**/query": ["x"]}, existing="replace")
    assert calls(tz.shard(by_batch_and_heads(source), plan)) == calls(step(inputs(batch=1)))


def test_flops_are_counted_and_halved_when_causal():
    dense = 3.5 * 4 * 2 * 4 * LENGTH * LENGTH * SIZE
    assert tz.explain(by_batch_and_heads(step(inputs()))).flops == dense
    causal = by_batch_and_heads(step(inputs(), mask_type=fused.MaskType.CAUSAL))
    compiled = tz.explain(causal, compiled=True)
    assert tz.explain(causal).flops == compiled.flops == dense / 2
    assert "This compiler lacks __cudnn$fmhaSoftmax" in str(compiled)


@pytest.mark.parametrize("mask", ["NO_MASK", "CAUSAL"])
@pytest.mark.parametrize("window", [None, 256, 4096])
@pytest.mark.parametrize(("queries", "keys"), [(1024, 1024), (512, 2048), (2048, 512)])
def test_flops_are_those_of_the_scores_that_the_mask_keeps(queries, keys, window, mask):
    lag = np.arange(queries)[:, None] - np.arange(keys)
    kept = (lag >= 0) & (lag < (window or queries)) if window or mask == "CAUSAL" else lag == lag
    tensors = {"query": bf16(2, queries, 4, SIZE), "key": bf16(2, keys, 2, SIZE)}
    options = {"mask_type": fused.MaskType[mask], "sliding_window_length": window}
    report = tz.explain(step(({**tensors, "value": tensors["key"]}, {}), **options))
    forward = 4 * 2 * 4 * kept.sum() * SIZE
    assert [call.flops for call in report.kernels] == pytest.approx([forward, 2.5 * forward], 0.01)


def paged(window=None, layout="BTNH"):
    """Four queries for each of two sequences, whose caches have 16 pages of 32 keys."""

    def attend(query, pages, lengths, table):
        options = {"sliding_window_length": window, "qkv_layout": layout}
        operands = query, pages, pages, lengths, lengths, table, table
        return fused.paged_attention(*operands, mask_type=fused.MaskType.PADDING, **options)

    order = 1 if layout == "BTNH" else -1
    tensors = bf16(2, *(4, 8)[::order], SIZE), bf16(2 * 16, *(32, 8)[::order], SIZE)
    indices = (jax.ShapeDtypeStruct(shape, "int32") for shape in ((2,), (2, 1, 16, 1)))
    return tz.export(attend, *tensors, *indices, hardware="h100")


@pytest.mark.parametrize(
    ("options", "keys"), [({}, 512), ({"layout": "BNTH"}, 512), ({"window": 64}, 64)]
)
def test_paged_attention_counts_every_page_that_it_sees(options, keys):
    assert tz.explain(paged(**options)).flops == 4 * 2 * 8 * 4 * keys * SIZE


@pytest.mark.cuda
def test_the_gpus_compile_counts_windows_and_pages():
    windowed = step(inputs(), mask_type=fused.MaskType.CAUSAL, sliding_window_length=32)
    by_heads = tz.Plan({"x": 4}, {"query": [None, None, "x"]})
    for program in (by_batch_and_heads(windowed), tz.shard(paged(), by_heads)):
        assert tz.explain(program, True, hardware="h100").flops == tz.explain(program).flops


def test_dropout_is_refused_unless_the_plan_runs_it_whole():
    source = step(inputs(), dropout_rate=0.1)
    with pytest.raises(tz.TenzrError, match="same random numbers for its dropout"):
        by_batch_and_heads(source)
    whole = by_batch_and_heads(source, kernels=[{"target": "__cudnn$*"}])
    assert custom_calls(whole) == custom_calls(source)
    with pytest.warns(tz.TenzrWarning, match="every device runs all of it"):
        found = tz.autoshard(source, MESH, "none", "h100", tz.Plan(MESH, {"**/query": ["data"]}))
    assert custom_calls(tz.shard(source, found)) == custom_calls(source)


def test_the_planner_splits_attention():
    def model(x, weights):
        query, key, value = (jnp.einsum("bsd,dhk->bshk", x, each) for each in weights)
        return jax.nn.dot_product_attention(query, key, value, implementation="cudnn").sum()

    shapes = bf16(2, 2048, 1024), [bf16(1024, 8, 128)] * 3
    source = tz.export(jax.grad(model, 1), *shapes, hardware="h100")
    plan = tz.autoshard(source, MESH, hardware="h100", compiler="none")
    assert tz.explain(tz.shard(source, plan)).flops * 8 == tz.explain(source).flops


def test_export_leaves_jax_as_it_was():
    def attend(query):
        return jax.nn.dot_product_attention(query, query, query, implementation="cudnn")

    query = bf16(2, LENGTH, 4, 256)
    tz.export(attend, query, hardware="h100")
    with pytest.raises(NotImplementedError, match="head dim must be <= 128"):
        tz.export(attend, query, hardware="a100")
    # It is a SystemError if the CUDA plugin is installed, but cuDNN is not.
    with pytest.raises((RuntimeError, SystemError)):
        jax.export.export(jax.jit(attend), platforms=["cuda"])(query)


def test_in_microbatches_the_calls_are_those_for_a_shard_of_one():
    def attributes(program):
        shapes, found = calls(program)
        return shapes, [{k: v for k, v in e.items() if not k.startswith("tenzr.")} for e in found]

    table = tz.Microbatches(4, "**/{query,key,value}")
    program = by_batch_and_heads(step(inputs(16, bias="1n")), microbatches=table)
    assert attributes(program) == calls(step(inputs(2, 4, 1, bias="1n")))
    whole = by_batch_and_heads(program, microbatches={"count": 1})
    assert calls(whole) == calls(step(inputs(8, 4, 1, bias="1n")))
