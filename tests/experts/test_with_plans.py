"""Mixtures of experts under expert and tensor parallelism, and with the other rewrites."""

from itertools import compress

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from expert_models import (
    Mixture,
    assert_same_results,
    custom_gradient,
    export_for,
    inputs_and_results,
    scatter_add,
    sorted_lengths,
)
from support import normal, slow

import tenzr_mlir as tz
from tenzr_mlir.ir.bindings import ir
from tenzr_mlir.ir.op_kinds import RAGGED_DOT
from tenzr_mlir.ir.ops import attribute_value, nested_ops

pytestmark = pytest.mark.filterwarnings("error")
WEIGHTS = {"params/{gate,up}": [None, "e", "f", "t"], "params/down": [None, "e", "t", "f"]}


def parallel(f=1, e=1, t=1, **tables):
    activations = {"batch": ["f", "e"], "experts": "e", "features": "t"}
    args = WEIGHTS | {"x": [("f", "e")]}
    return tz.Plan({"f": f, "e": e, "t": t}, args, activations=activations, **tables)


def with_decompositions(program):
    """The CPU has no kernel for a ragged dot, but runs the composite under any other name."""
    module = program.to_module()
    dots = [op for op in nested_ops(module.operation) if attribute_value(op, "name") == RAGGED_DOT]
    for dot in dots:
        dot.attributes["name"] = ir.StringAttr.get("test.ragged_dot", module.context)
    flat, used = tz.load(module), [argument.used for argument in program.arguments]
    return len(dots), lambda *arguments: flat(*compress(jax.tree.leaves(arguments), used))


@pytest.mark.parametrize(
    ("model", "plan"),
    [
        (Mixture(custom_gradient, remat=True), parallel(2, 2, 2)),
        slow(Mixture(scatter_add), parallel(2, 4)),
        slow(Mixture(top=1, remat=True), parallel(4, t=2)),
        slow(Mixture(), tz.Plan({"f": 2, "e": 2, "t": 2}, WEIGHTS | {"x": ["f"]})),
    ],
)
def test_expert_and_tensor_parallelism(model, plan):
    assert_same_results(tz.shard(model.export("cuda"), plan), model)


def test_devices_with_many_rows_trade_their_experts_for_slices():
    model, plan = Mixture(layers=1, length=600), parallel(2, 4)
    program = tz.shard(model.export("cuda"), plan)
    report = tz.explain(program, hardware="h100")
    without = tz.explain(tz.shard(model.export("cuda"), parallel(8)), hardware="h100")
    assert report.flops == pytest.approx(without.flops, rel=0.1)
    assert "all-to-all" in {collective.kind for collective in report.collectives}
    assert_same_results(program, model)


def test_a_tpu_keeps_its_ragged_dots_and_moves_each_token_once():
    model = Mixture(remat=True)
    program = tz.shard(model.export("tpu"), parallel(2, 4))
    report = tz.explain(program, hardware="tpu-v5e")
    matmul = 2 * 96 * 16 * 32 // 8
    assert [kernel.flops for kernel in report.kernels] == [model.layers * matmul] * 12
    assert "balanced routing" in repr(report)
    moved = [each.shape for each in report.collectives if each.scope == "experts"]
    assert (24, 16) in moved and (48, 16) not in moved
    count, run = with_decompositions(program)
    assert count == 12
    for inputs, expected in inputs_and_results(model):
        for got, wanted in zip(run(*inputs), jax.tree.leaves(expected), strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "save"),
    [
        (Mixture(), [{"scope": "**/experts", "op": "composite"}]),
        (Mixture(scanned=False), "none"),
        (Mixture(remat=True), "all"),
    ],
)
def test_each_microbatch_routes_its_own_tokens(model, save):
    tables = {"microbatches": {"count": 2, "args": "x"}, "remat": {"save": save}}
    plan = tz.Plan({"x": 4}, {"x": ["x"]}, **tables)
    program = tz.shard(model.export("cuda"), plan)
    assert sorted_lengths(program) == {96 // 8}
    assert_same_results(program, model)


def test_a_loss_that_balances_the_whole_batch_allows_no_microbatches():
    plan = tz.Plan({"x": 4}, {"x": ["x"]}, microbatches={"count": 2, "args": "x"})
    with pytest.raises(tz.TenzrError, match="reduces over the batch"):
        tz.shard(Mixture(balancing="batch").export("cuda"), plan)


@pytest.mark.parametrize("experts", [2, slow(1)])
def test_stages(experts):
    model = Mixture(remat=True)
    plan = tz.Plan(
        {"stage": 2, "data": 2 // experts, "e": experts},
        {"params/{gate,up,down}": ["stage", "e"], "params/**": ["stage"], "x": [("data", "e")]},
        activations={"batch": ["data", "e"], "experts": "e"},
        microbatches={"count": 2, "args": "x"},
        pipeline={"axis": "stage"},
    )
    assert_same_results(tz.shard(model.export("cuda"), plan), model)


def test_a_gradient_in_bf16_is_rounded_no_more_for_a_popular_expert():
    """With all rows at one expert, its gradient is the sum of 16 blocks."""

    def gradient(x, w, experts):
        def total(w):
            order, sizes = jnp.argsort(experts), jnp.bincount(experts, length=4)
            return jax.lax.ragged_dot(x[order], w, sizes).astype("float32").sum()

        return jax.grad(total)(w)

    x, w = jnp.abs(normal(256, 64)).astype("bfloat16"), jnp.ones((4, 64, 8), "bfloat16")
    experts = np.full(256, 2, "int32")
    program = tz.shard(export_for(["cuda"], gradient, x, w, experts), tz.Plan({"x": 1}))
    exact = gradient(x.astype("float32"), w.astype("float32"), experts)
    np.testing.assert_allclose(program(x, w, experts).astype("float32"), exact, rtol=2**-7)


@pytest.mark.parametrize(
    "strategy", [{"experts": 4}, slow({"experts": 2, "stages": 2}), slow(None)]
)
def test_the_planner(strategy):
    model = Mixture(remat=True)
    source = model.export("cpu")
    plan = tz.autoshard(source, 8, hardware="h100", compiler="none", strategy=strategy)
    if strategy:
        assert plan.activations.experts == ("experts",)
        assert "balanced routing" in plan.comment
    assert_same_results(tz.shard(source, plan), model)
