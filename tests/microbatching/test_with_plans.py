"""Microbatches beside the rest of the product: rules, reports, other meshes and other counts."""

import jax
import jax.numpy as jnp
import pytest
from steps import language_inputs, language_model
from support import assert_close, export, normal, plan, slow

import tenzr_mlir as tz
from tenzr_mlir.plan.plan import revised
from tenzr_mlir.testing import assert_sharding

RULES = [
    tz.Rule(scope="layer_1/mlp", op="maximum", shape=[96, 16], spec=["data", "model"], count=4),
    tz.Rule(op="dot_general", consumes="params/layers/down", nth=0, spec=["data"]),
    tz.Rule(op="dot_general", consumes="params/embedding", phase="backward", spec=["data"]),
    tz.Rule(op="gather", consumes="params/embedding", operand=1, spec=["data"], count=1),
    tz.Rule(scope="*/attention", at="output", shape=[16, 6, 8], spec=["data"]),
    tz.Rule(scope="", op="reduce", nth=[1, -1], spec=[]),
]
WHOLE = plan({"{tokens,labels}": ["data"]}, values=RULES, existing="replace")
SPLIT = revised(WHOLE, microbatches={"count": 4, "args": "{tokens,labels}"})


@pytest.fixture(scope="module")
def source():
    return tz.load(export(language_model(scanned=False, remat=True), *language_inputs()))


@pytest.fixture(scope="module")
def split(source):
    return tz.shard(source, SPLIT)


def trips(program):
    return tz.extract_plan(program).microbatches


def without_constants(values):
    return [each for each in values if each.op != "stablehlo.constant"]


def test_rules_and_listings_see_the_unsplit_step(source, split):
    won = tz.resolve(source, WHOLE).values
    assert tz.resolve(source, SPLIT).values == won == tz.resolve(split, SPLIT).values
    assert without_constants(split.values) == without_constants(source.values)
    assert_sharding(split, ["data", "model"], scope="layer_1/mlp", op="maximum", shape=[96, 16])


def test_a_plan_is_read_back_and_changes_no_byte_of_its_output(split):
    assert tz.extract_plan(split) == SPLIT == tz.Plan.loads(SPLIT.dumps())
    assert tz.shard(split, SPLIT).to_bytes() == split.to_bytes()


def test_a_count_of_one_changes_nothing(source):
    one = tz.shard(source, revised(WHOLE, microbatches={"count": 1}))
    lines = [each.to_text().splitlines() for each in (one, tz.shard(source, WHOLE))]
    assert [a[:6] for a, b in zip(*lines, strict=True) if a != b] == ["module"]  # it has the plan
    assert trips(one) == tz.Microbatches(1)


def test_a_later_plan_decides_the_count(source, split):
    moved = revised(
        SPLIT.with_mesh({"data": 4, "model": 2}), microbatches=tz.Microbatches(2, "tokens")
    )
    assert tz.shard(split, moved).to_text(names=False) == tz.shard(source, moved).to_text(
        names=False
    )
    assert trips(tz.shard(split, plan())) == SPLIT.microbatches
    with pytest.warns(tz.TenzrWarning, match="ran in 4 microbatches"):
        whole = tz.shard(split, WHOLE)
    assert trips(whole) is None and "tenzr.microbatch" not in whole.to_text()


def test_a_guard_that_has_no_constraint_is_taken_away_with_the_loop():
    def least(x, start):
        return jax.lax.reduce(x, start, jax.lax.min, (1,))

    inputs = jnp.arange(32).reshape(8, 4), jnp.int32(9)
    in_two = plan({"x": [None, "model"]}, microbatches={"count": 2, "args": "x"})
    split = tz.shard(export(least, *inputs), in_two)
    assert "dropped_init" in split.to_text()
    assert tz.shard(split, in_two).to_bytes() == split.to_bytes()
    assert split(*inputs).tolist() == [0, 4, 8, 9, 9, 9, 9, 9]


def test_a_rule_for_calls_is_warned_of_once_they_are_inlined(split):
    rule = tz.Rule(op="call", spec=[], optional=True)
    with pytest.warns(tz.TenzrWarning, match="calls were inlined"):
        tz.shard(split, plan(values=[rule]))


def mlp_step(params, x, y):
    def loss(params):
        return jnp.mean((jnp.tanh(x @ params["up"]) @ params["down"] - y) ** 2)

    return jax.tree.map(jnp.subtract, params, jax.grad(loss)(params))


MLP = {"up": normal(16, 64), "down": normal(64, 16)}, normal(512, 16), normal(512, 16, seed=1)
FSDP = tz.Plan(
    {"data": 8},
    {"**": ["data"]},
    {"**": ["data"]},
    [tz.Rule(op="dot_general", shape=[512, "*"], phase="any", spec=["data"])],
)
FSDP_IN_8 = revised(FSDP, microbatches={"count": 8, "args": "{x,y}"})


@pytest.mark.parametrize("compiled", [False, slow(True)])
def test_the_flops_stay_and_the_peak_falls(compiled):
    whole, split = (
        tz.explain(tz.shard(export(mlp_step, *MLP), each), compiled=compiled)
        for each in (FSDP, FSDP_IN_8)
    )
    assert split.flops == whole.flops
    assert split.memory.peak < whole.memory.peak
    assert max(each.count for each in split.collectives) >= 8


def test_an_accumulator_takes_its_gradients_constraint():
    rule = tz.Rule(op="transpose", phase="backward", shape=[16, 64], spec=[None, "data"], count=1)
    program = tz.shard(export(mlp_step, *MLP), revised(FSDP_IN_8, values=[rule]))
    assert program.to_text(names=False).count('[{}, {"data"}]> {tenzr.microbatch_op}') == 1


def test_jit_and_check():
    step = tz.jit(mlp_step, FSDP_IN_8.with_mesh({"data": 2}))
    assert_close(step(*MLP), jax.jit(mlp_step)(*MLP))
    assert trips(program := step.program(*MLP)).count == 8
    assert tz.check(export(mlp_step, *MLP), program)


def inferred_batch(source):
    return tz.autoshard(source, 1, microbatches=2, compiler="none").microbatches.args


def test_the_batch_is_inferred(source, split):
    assert inferred_batch(source) == "{tokens,labels}"
    assert inferred_batch(split) == "{tokens,labels}"
    square = {"up": normal(8, 8), "bias": normal(8)}, normal(8, 8)
    forward = export(lambda w, x: jnp.tanh(x @ w["up"] + w["bias"]) @ w["up"], *square)
    assert inferred_batch(forward) == "x"
    assert inferred_batch(export(mlp_step, *MLP)) == "{x,y}"


def test_an_obstacle_is_told():
    def step(w, x, labels):
        return jax.grad(lambda w: ((x @ w["a"]).std(0) * (x @ w["b"]) * labels).sum())(w)

    source = export(step, {"a": normal(4, 6), "b": normal(4, 6)}, normal(8, 4), normal(8, 1))
    with pytest.raises(tz.TenzrError, match="examples interact"):
        tz.autoshard(source, 2, microbatches=2)


@pytest.mark.parametrize("scanned", [False, True])
def test_replicas_reduce_their_gradients_once_however_many_microbatches_there_are(scanned):
    source = export(language_model(scanned, remat=False), *language_inputs())

    def wire_bytes(count):
        split = {"count": count, "args": "{tokens,labels}"}
        rules = tz.Plan({"data": 2}, {"{tokens,labels}": ["data"]}, microbatches=split)
        return tz.explain(tz.shard(source, rules)).wire_bytes

    assert wire_bytes(8) == pytest.approx(wire_bytes(1), rel=0.2)


def test_a_nan_survives_the_maximum_over_replicas():
    x = normal(8, 4)
    x[7, 1] = jnp.nan
    rules = plan({"#0": ["data"]}, microbatches={"count": 2, "args": "#0"})
    largest = tz.shard(export(lambda x: x.max(0), x), rules)(x)
    assert jnp.isnan(largest).tolist() == [False, True, False, False]
