import dataclasses
from functools import partial
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax.sharding import AxisType
from support import HIDDEN, MEGATRON, assert_close, assert_layout, mlp, mlp_inputs, normal, plan
from two_processes import run_on_two_processes

import tenzr_mlir as tz

PLAN = plan(MEGATRON, values=[HIDDEN])
STEP_PLAN = plan(MEGATRON, {"result/0/**": {"like": "params/**"}}, [HIDDEN])
X = normal(8, 8)
AXIS_TYPES = pytest.mark.parametrize(
    "types",
    [(AxisType.Auto,) * 2, (AxisType.Explicit,) * 2, (AxisType.Explicit, AxisType.Auto)],
    ids=["auto", "explicit", "mixed"],
)


def jax_mesh(types):
    return jax.make_mesh((2, 4), ("data", "model"), types)


def step(params, x):
    loss, gradient = jax.value_and_grad(lambda p: jnp.square(mlp(p, x) - x).mean())(params)
    return jax.tree.map(lambda p, g: p - g, params, gradient), loss


def train(function, params, x):
    losses = []
    for _ in range(3):
        params, loss = function(params, x)
        losses.append(np.asarray(loss))
    return params, losses


def test_a_training_loop_traces_once_for_each_signature():
    shapes = []

    def counted(params, x):
        shapes.append(x.shape)
        return step(params, x)

    sharded, (params, x) = tz.jit(counted, STEP_PLAN), mlp_inputs()
    for batch in (x, X, x):
        trained = train(sharded, params, batch)
        assert_close(trained, train(jax.jit(step), params, batch))
    assert shapes == [(4, 8), (8, 8)]
    assert_layout(trained[0][1]["up"], None, "model")
    assert sharded.program(params, x) is sharded.program(*jax.eval_shape(lambda: (params, x)))


def test_donated_arguments_are_reused():
    sharded, inputs = tz.jit(step, STEP_PLAN, donate_argnames="params"), mlp_inputs()
    params, x = jax.device_put(inputs, sharded.program(*inputs).in_shardings())
    assert_close(sharded(params, x), step(*inputs))
    assert all(each.is_deleted() for each in jax.tree.leaves(params)) and not x.is_deleted()


@pytest.mark.parametrize(
    "static", [{"static_argnums": 0}, {"static_argnames": "mode"}, {"static_argnums": [0]}]
)
def test_static_and_keyword_arguments(static):
    @partial(tz.jit, plan=plan({"x": ["data"]}, {"**": ["model"]}), **static)
    def scale(mode, x, *, by=1):
        """Scales."""
        return by * (x if mode == "plain" else -x)

    assert_close(scale("plain", X, by=3), 3 * X)
    assert_close(scale("negated", X, by=3), -3 * X)
    assert_close(scale(x=X, mode="negated"), -X)
    assert_layout(scale("plain", X), "model")
    assert (scale.__name__, scale.__doc__) == ("scale", "Scales.")
    assert [each.path for each in scale.program("plain", X, by=3).arguments] == ["x", "by"]
    with pytest.raises(ValueError, match="Non-hashable static arguments"):
        scale(["plain"], X)
    with pytest.raises(TypeError, match="by"):
        scale("plain", X, by="three")


def test_what_changes_the_trace_changes_the_signature():
    sharded = tz.jit(lambda x, y, n: x @ x * y * n, plan({"x": ["data"]}), static_argnums=-1)
    half, ints = X.astype(jnp.bfloat16), np.ones((8, 8), "int32")
    assert sharded(half, 2.0, 1).dtype == jnp.bfloat16
    assert sharded(half, np.float32(2), 1).dtype == jnp.float32
    assert (sharded(ints, 2, 1).dtype, sharded(ints, 2, 1.0).dtype) == (jnp.int32, jnp.float32)
    assert "HIGHEST" not in sharded.program(X, 1, 1).to_text()
    with jax.default_matmul_precision("highest"):
        assert "HIGHEST" in sharded.program(X, 1, 1).to_text()


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Scaled:
    weight: jax.Array
    key: jax.Array
    factor: int = dataclasses.field(metadata={"static": True})

    def apply(self, x):
        return dataclasses.replace(self, weight=self.factor * self.weight @ x)

    sharded = tz.jit(apply, plan({"self/weight": ["model"]}, {"**/weight": ["model"]}))


def test_a_method_of_a_pytree_that_could_not_be_serialized():
    for factor in (2, 3):
        result = Scaled(X, jax.random.key(1), factor).sharded(X)
        assert result.factor == factor and result.key == jax.random.key(1)
        assert_close(result.weight, factor * X @ X)
        assert_layout(result.weight, "model")


@pytest.mark.parametrize("library", ["equinox", "nnx"])
def test_modules_and_optimizers(library):
    if library == "equinox":
        model, call = eqx.nn.Linear(8, 8, key=jax.random.key(0)), lambda m: jax.vmap(m)(X)
    else:
        # NNX imports JAX's private names, so a new JAX can break it until Flax catches up.
        nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
        model, call = nnx.Linear(8, 8, rngs=nnx.Rngs(0)), lambda m: m(X)
    adam = optax.adam(0.1)

    def update(model, state):
        loss, gradient = jax.value_and_grad(lambda m: jnp.square(call(m)).mean())(model)
        updates, state = adam.update(gradient, state)
        return optax.apply_updates(model, updates), state, loss

    sharded = tz.jit(update, plan({"**": {"largest": ["model"]}}))
    ours = theirs = (model, adam.init(model), None)
    for _ in range(3):
        ours, theirs = sharded(*ours[:2]), jax.jit(update)(*theirs[:2])
    assert_close(ours, theirs, 1e-4)


@AXIS_TYPES
@pytest.mark.parametrize("is_ambient", [True, False])
def test_either_kind_of_axis_and_gradients(types, is_ambient):
    mesh, inputs = jax_mesh(types), mlp_inputs()
    sharded = tz.jit(mlp, PLAN, None if is_ambient else mesh)
    expected = jax.value_and_grad(lambda *a: mlp(*a).sum())(*inputs)
    with jax.set_mesh(mesh if is_ambient else None):
        # The first call is under a trace, where JAX does not let a mesh be set.
        shardings = tz.jit(mlp, PLAN).program(*inputs).in_shardings(mesh)
        placed = jax.device_put(inputs, shardings)
        with jax.set_mesh(mesh):
            both = jax.value_and_grad(lambda *a: sharded(*a).sum())
            assert_close(jax.jit(both)(*placed), expected)
            assert_close(both(*placed), expected)
        result = sharded(*placed)
        wanted = sharded.program(*inputs).out_shardings(None if is_ambient else mesh)
    assert_close(result, mlp(*inputs))
    assert result.sharding.mesh == wanted.mesh == mesh
    assert result.sharding.is_equivalent_to(wanted, 2)


def test_a_gradient_with_no_mesh_set():
    gradient = jax.grad(lambda *a: tz.jit(mlp, PLAN)(*a).sum())(*mlp_inputs())
    assert_close(gradient, jax.grad(lambda *a: mlp(*a).sum())(*mlp_inputs()))
    assert_layout(gradient[0]["up"], None, "model")


def test_explicit_inputs_need_no_annotation_in_the_function():
    sharded = tz.jit(lambda table, ids: table[ids], plan({"table": ["model"], "ids": ["data"]}))
    with jax.set_mesh(jax_mesh((AxisType.Explicit,) * 2)):
        inputs = X, np.array([3, 1, 4, 1])
        placed = jax.device_put(inputs, sharded.program(*inputs).in_shardings())
        assert_close(sharded(*placed), X[inputs[1]])


@AXIS_TYPES
def test_a_function_that_needs_the_mesh(types):
    def summed(x):
        total = partial(jax.lax.psum, axis_name="data")
        return jax.shard_map(total, in_specs=jax.P("data"), out_specs=jax.P())(x) + 1

    with jax.set_mesh(jax_mesh(types)):
        x = jax.device_put(X, jax.P("data"))
        assert_close(tz.jit(summed, plan({"x": ["data"]}))(x), X[:4] + X[4:] + 1)


def test_shardings_initialize_weights_in_place_and_restore_a_checkpoint(tmp_path):
    params, x = mlp_inputs()
    sharded = tz.jit(step, STEP_PLAN)
    program = sharded.program(*jax.eval_shape(mlp_inputs))
    layout, _ = program.in_shardings()
    assert program.out_shardings()[0] == layout
    made = jax.jit(lambda: jax.tree.map(jnp.ones_like, params), out_shardings=layout)()
    assert_layout(made[0]["down"], "model")
    wanted = jax.tree.map(
        lambda a, s: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=s), params, layout
    )
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", jax.device_put(params))
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "saved", wanted)
    assert_layout(restored[1]["up"], None, "model")
    assert_close(sharded(restored, x), step(params, x))
    own = jax.jit(step, in_shardings=program.in_shardings(), out_shardings=program.out_shardings())
    assert_close(own(restored, x), step(params, x))


def test_open_unused_and_keyword_arguments_have_shardings():
    sharded = tz.jit(lambda x, y, unused, *, z: x + y + z, plan({"x": ["data"]}))
    args, kwargs = sharded.program(X, X, X, z=X).in_shardings()
    specs = [each.spec for each in (*args, kwargs["z"])]
    assert specs == [jax.P("data", None), jax.P("data", None), jax.P(None, None), specs[0]]


def test_shardings_for_devices_that_are_not_here():
    program = tz.jit(jnp.sin, tz.Plan({"x": 64}, {"#0": ["x"]})).program(normal(64))
    assert program.out_shardings(jax.sharding.AbstractMesh((64,), ("x",))).spec == jax.P("x")
    with pytest.raises(tz.TenzrError, match="64"):
        program.in_shardings()
    with pytest.raises(tz.TenzrError, match="is for x=64, not for y=64"):
        program.in_shardings(jax.sharding.AbstractMesh((64,), ("y",)))
    (whole,) = tz.export(jnp.sin, X).in_shardings()
    assert whole.device_set == {jax.devices()[0]}


def test_lowering_ahead_of_time():
    sharded, inputs = tz.jit(step, STEP_PLAN, donate_argnums=0), mlp_inputs()
    compiled = sharded.lower(*jax.eval_shape(mlp_inputs)).compile()
    memory, stats = tz.explain(sharded.program(*inputs)).memory, compiled.memory_analysis()
    assert stats.argument_size_in_bytes == memory.arguments
    assert stats.alias_size_in_bytes == memory.aliased > 0
    assert_close(compiled(*inputs), step(*inputs))


def test_the_compiler_gets_its_options(tmp_path):
    sharded = tz.jit(mlp, PLAN, compiler_options={"xla_dump_to": str(tmp_path)})
    assert_close(sharded(*mlp_inputs()), mlp(*mlp_inputs()))
    assert any(tmp_path.glob("*after_optimizations*"))


def test_a_mesh_of_cpus_decides_the_platform_on_a_machine_with_a_gpu(monkeypatch):
    monkeypatch.setattr("jax._src.export._export.default_export_platform", lambda: "cuda")
    assert tz.jit(mlp, PLAN).program(*mlp_inputs()).to_exported().platforms == ("cuda",)
    sharded = tz.jit(mlp, PLAN, jax_mesh((AxisType.Auto,) * 2))
    assert_close(sharded(*mlp_inputs()), mlp(*mlp_inputs()))


def test_refusals():
    def prints(x):
        jax.debug.print("{}", x.sum())
        return x

    with pytest.raises(tz.TenzrError, match="calls back into Python"):
        tz.jit(prints, plan({"x": ["data"]}))(X)
    with pytest.raises(tz.TenzrError, match="does not take backend"):
        tz.jit(mlp, PLAN, backend="cpu")
    with pytest.raises(tz.TenzrError, match="Put the vmap inside"):
        jax.vmap(tz.jit(jnp.sin, plan({"#0": ["data"]})))(X)
    with pytest.raises(tz.TenzrError, match="only in reverse mode"):
        jax.jvp(tz.jit(jnp.sin, plan({"#0": ["data"]})), (X,), (X,))
    with pytest.raises(tz.TenzrError, match="Expected a Plan"):
        tz.jit(mlp, "plan.toml")
    with pytest.raises(tz.TenzrError, match="closes over a value that"):
        jax.grad(lambda w: tz.jit(lambda x: x @ w, plan({"x": ["data"]}))(X).sum())(X)


@pytest.mark.slow
def test_two_processes_each_feed_their_share_of_the_batch():
    printed = run_on_two_processes(Path(__file__).with_name("one_of_two_processes.py"))
    expected = train(jax.jit(step), mlp_inputs()[0], X)[1]
    for text in printed:
        np.testing.assert_allclose(np.array(text.split()[-3:], float), expected, rtol=1e-5)
