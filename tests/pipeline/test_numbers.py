"""A step in stages gives the results of the step as it was written."""

from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from generated.training import stages as generated
from staged_models import WIDTH, Decoder, staged, train
from support import assert_close, assert_layout, normal, slow
from two_processes import run_on_two_processes

import tenzr_mlir as tz

TENSOR = {
    "params/layers/up": ["stage", "data", "model"],
    "params/layers/down": ["stage", "model", "data"],
    "params/layers/{a,b}": ["stage"],
}
CONTEXT = {"batch": "data", "sequence": "context", "batch_args": "{tokens,labels}"}


def assert_same_results(step, plan, *inputs):
    program = tz.shard(tz.export(step, *inputs), plan)
    results = program(*inputs)
    assert_close(results, jax.jit(step)(*inputs))
    return results


@pytest.mark.parametrize(
    ("model", "plan"),
    [
        (Decoder(8), staged({"stage": 2, "data": 2, "model": 2}, 8, 2, TENSOR)),
        (Decoder(7, 10, is_adapted=True), staged({"stage": 4}, 5, args={}, remat={"save": "none"})),
        slow(Decoder(6), staged({"data": 2, "stage": 2}, 2, 2, head={"chunks": 2})),
        slow(Decoder(), staged({"stage": 2, "data": 2, "context": 2}, 4, activations=CONTEXT)),
        slow(Decoder(), staged({"stage": 1, "data": 2}, 2)),
    ],
    ids=["FSDP and tensor", "uneven", "a chunked head", "context", "one stage"],
)
def test_a_decoder(model, plan):
    assert_same_results(model.step, plan, *model.inputs())


def test_prefill_leaves_each_layers_cache_on_its_stage():
    def prefill(params, cache, x):
        def layer(x, inputs):
            return jnp.tanh(x @ inputs[0]), inputs[1].at[:, :2].set(x[:, :2])

        return jax.lax.scan(layer, x, (params["layers"], cache))

    inputs = {"layers": normal(4, WIDTH, WIDTH)}, normal(4, 12, WIDTH), normal(12, WIDTH)
    rules = {"params/layers": ["stage"], "cache": ["stage", "data"]}
    plan = staged(
        {"stage": 2, "data": 2}, 3, 2, rules, "x", results={"result/1": ["stage", "data"]}
    )
    assert_layout(assert_same_results(prefill, plan, *inputs)[1], "stage", "data", mesh=plan.mesh)
    report = tz.explain(tz.shard(tz.export(prefill, *inputs), plan))
    assert not report.pipeline.trains
    assert all(len(row.shape) < 3 or row.shape[0] == 1 for row in report.collectives)


def test_a_condition_with_weights_of_its_own_reaches_every_layer_and_gets_its_gradient():
    def loss(params, x, time):
        condition = jnp.tanh(time @ params["time"])
        layer = lambda x, w: (x + jnp.sin(x @ w) * condition, None)  # noqa: E731
        x, _ = jax.lax.scan(layer, x @ params["input"], params["layers"])
        return jnp.square(x - condition).mean()

    params = {"time": normal(2, 4), "input": normal(3, 4), "layers": normal(6, 4, 4)}

    def step(params, x, time):
        return jax.grad(loss, (0, 1))(params, x, time)

    plan = staged({"stage": 3}, 12, 2, {"params/layers": ["stage"]}, "{x,time}")
    assert_same_results(step, plan, params, normal(12, 3), normal(12, 2))


def test_a_conditional_on_the_layer_does_not_hang_beside_an_automatic_axis():
    def forward(params, x):
        def layer(x, inputs):
            branches = lambda: jnp.roll(x @ inputs[1], 1, 1), lambda: x + 1
            return jax.lax.cond(inputs[0] % 3 == 0, *branches), None

        return jax.lax.scan(layer, x, (jnp.arange(4), params["layers"]))[0]

    rules = {"params/layers": ["stage", None, "model"]}
    with pytest.warns(tz.TenzrWarning, match="runs all its branches"):
        plan = staged({"stage": 2, "model": 4}, 4, args=rules, batch="x")
        assert_same_results(forward, plan, {"layers": normal(4, 8, 8)}, normal(4, 8))


def test_a_layer_may_have_a_shard_map_of_its_own_along_another_axis():
    mesh = tz.Mesh([2, 2], ["stage", "data"]).to_jax()
    rows = jax.P("data")

    @partial(
        jax.shard_map, mesh=mesh, in_specs=(rows, jax.P()), out_specs=rows, axis_names={"data"}
    )
    def layer(x, w):
        return jnp.tanh(x @ w)

    @jax.grad
    def step(w, x):
        return jnp.square(jax.lax.scan(lambda x, w: (layer(x, w), None), x, w)[0]).mean()

    plan = staged({"stage": 2, "data": 2}, 4, args={"w": ["stage"]}, batch="x")
    assert_same_results(step, plan, normal(4, WIDTH, WIDTH), normal(16, WIDTH))


@pytest.mark.slow
def test_the_gradient_of_a_pipelined_function_is_pipelined():
    def forward(params, x):
        return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params["layers"])[0]

    def gradient(function):
        return jax.grad(lambda *inputs: jnp.square(function(*inputs)).sum(), (0, 1))(*inputs)

    inputs = {"layers": normal(4, 4, 4)}, normal(8, 4)
    plan = staged({"stage": 2, "data": 2}, 4, args={"params/layers": ["stage"]}, batch="x")
    assert_close(gradient(tz.jit(forward, plan)), gradient(forward))


@pytest.mark.slow
@pytest.mark.parametrize("seed", [3, 11])
def test_a_generated_step(seed):
    generated.stages(generated.staged_model(seed), seed)


@pytest.mark.slow
def test_two_processes_train_with_the_stages_between_them():
    printed = run_on_two_processes(Path(__file__).with_name("one_of_two_stages.py"))
    expected = train(jax.jit(Decoder().step), *Decoder().inputs())
    assert expected[-1] < expected[0]
    for text in printed:
        np.testing.assert_allclose(np.array(text.split()[-4:], float), expected, rtol=1e-5)
