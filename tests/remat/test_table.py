"""The [remat] table: its selectors and errors, and how it goes with the rest of a plan."""

import jax
import jax.numpy as jnp
import pytest
from remat_models import (
    BATCH,
    HIDDEN,
    LAYERS,
    MATMUL,
    SHARDED,
    WIDTH,
    Model,
    graph_of,
    inputs,
    runs,
    saved,
    unrolled,
)
from support import assert_close, plan

import tenzr_mlir as tz
from tenzr_mlir.passes.rewrites import recorded_rewrites

PLAIN, CHECKPOINTED = Model(), Model(checkpoint=jax.checkpoint)
WITH_HIDDEN = {(BATCH, WIDTH): LAYERS, (BATCH, HIDDEN): LAYERS}


@pytest.mark.parametrize("model", [PLAIN, CHECKPOINTED], ids=["plain", "checkpointed"])
@pytest.mark.parametrize(
    "selector",
    [
        {"consumes": "params/layers/up", "op": "dot_general"},
        {"scope": "up", "at": "output"},
        {"scope": "up", "op": "dot_general", "nth": -1, "count": 1},
        {"scope": "down", "op": "sine", "operand": 0},
    ],
    ids=["consumes", "at", "nth", "operand"],
)
def test_a_selector_has_the_keys_of_a_value_rule(model, selector):
    assert saved(model.rewritten([selector])) == WITH_HIDDEN


def test_unrolled_layers_can_differ_in_what_they_save():
    program = Model(unrolled).checked([{"scope": "up", "op": "dot_general", "nth": "1:"}])
    assert runs(program)["flops"] == runs(Model(unrolled).export())["flops"] + MATMUL


@pytest.mark.parametrize(
    ("save", "message"),
    [
        ("matmul", r'\[remat\]: save is "none".* not "matmul". Did you mean "matmuls"'),
        ({"op": "add"}, "or a list of selectors"),
        (["dot_general"], "save #1: A selector is a table"),
        ([{"scop": "up"}], 'no option "scop". Did you mean "scope"'),
        ([{"op": "add", "spec": ["data"]}], "takes no spec"),
        ([{"phase": "backward"}], "Only values of the forward pass"),
        ([{"op": "add"}, {"scope": "upp"}], r'save #2 \(scope = "upp"\) matches no value.*"up"'),
        ([{"op": "dot_general", "count": 2}], "matches 3 values, not 2"),
    ],
)
def test_a_bad_table_is_refused(save, message):
    with pytest.raises(tz.TenzrError, match=message):
        PLAIN.rewritten(save)


def test_an_optional_selector_may_match_nothing():
    program = PLAIN.rewritten([{"scope": "absent", "optional": True}])
    assert saved(program) == {(BATCH, WIDTH): LAYERS}


def test_the_output_is_listed_explained_and_read_back():
    table = tz.Remat([{"scope": "up", "op": "dot_general", "shape": ["*", HIDDEN]}])
    written = plan(SHARDED, remat=table)
    assert tz.Plan.loads(written.dumps()) == written
    program = tz.loads(tz.shard(CHECKPOINTED.export(), written).to_text())
    assert recorded_rewrites(program.to_module().operation) == {"remat": table}
    assert tz.extract_plan(program).remat == table
    assert program.structure().layers[0].count == LAYERS
    assert tz.explain(program).collectives
    with pytest.raises(tz.TenzrError, match="start from the source"):
        tz.shard(program, plan(SHARDED, remat={"save": "all"}))


def test_recomputed_ops_keep_their_scope_and_their_rule():
    rule = tz.Rule(scope="up", op="dot_general", spec=["data", "model"], count=1)
    ops = graph_of(PLAIN.rewritten("none", values=[rule])).graph.ops
    matmuls = [op for op in ops if op.flops and (op.scope, op.phase) == ("up", "forward")]
    assert [op.site.stack.stage for op in matmuls] == ["forward", "recomputed"]
    for op in matmuls:
        assert [use.op.results[0].spec for use in op.results[0].uses] == [tz.P("data", "model")]


@pytest.mark.parametrize("model", [PLAIN, CHECKPOINTED], ids=["plain", "checkpointed"])
def test_a_value_is_saved_after_its_resharding_but_not_after_a_gather(model):
    def stack_spec(then):
        rule = tz.Rule(scope="up", op="dot_general", spec=["data", "model"], then=then)
        step = graph_of(model.rewritten("matmuls", values=[rule]))
        values = (value for op in step.graph.ops for value in op.results)
        return {v.spec for v in values if v.shape == (LAYERS, BATCH, HIDDEN) and v.spec}

    assert stack_spec([None, ("data", "model")]) == {tz.P(None, None, ("data", "model"))}
    assert stack_spec(["data"]) == {tz.P(None, "data", "model")}


@pytest.mark.parametrize("model", [CHECKPOINTED, Model(unrolled)], ids=["scanned", "unrolled"])
@pytest.mark.parametrize("save", ["none", "matmuls"])
def test_it_composes_with_microbatches_and_activations(model, save):
    tables = {"microbatches": {"count": 3, "args": "x"}}
    program = model.checked(save, activations={"batch": "data", "features": "model"}, **tables)
    replicas = 2  # the loop has the shapes of one replica along "data"
    assert runs(program)["flops"] * replicas == runs(model.rewritten(save))["flops"]
    assert saved(program)[BATCH // 3 // replicas, WIDTH] == LAYERS


def test_it_rewrites_the_gradient_of_a_jitted_function():
    def gradient(save):
        loss = tz.jit(PLAIN.loss, plan(SHARDED, remat={"save": save}))
        return jax.jit(jax.value_and_grad(loss))

    def matmuls(save):
        return gradient(save).lower(*inputs()).as_text().count("dot_general")

    assert_close(gradient("none")(*inputs()), PLAIN.results())
    assert matmuls("none") == matmuls([{"scope": "up", "op": "dot_general"}]) + 1


def test_xla_does_not_merge_the_recomputation_of_unrolled_layers():
    def compiled_matmuls(save):
        program = Model(unrolled).rewritten(save)
        lowered = jax.jit(program).lower(*jax.tree.map(jnp.asarray, inputs()))
        return lowered.compile().as_text().count(" dot(")

    def of_jax(checkpoint):
        gradient = jax.jit(jax.grad(Model(unrolled, checkpoint=checkpoint).loss))
        return gradient.lower(*inputs()).compile().as_text().count(" dot(")

    if jax.__version_info__ < (0, 12) and of_jax(jax.checkpoint) == of_jax(None):
        pytest.skip("This XLA merges the recomputation of jax.checkpoint too on a CPU")
    assert compiled_matmuls("none") == compiled_matmuls("matmuls") + LAYERS
