"""`tz.jit` does to Flax NNX's objects what `nnx.jit` does."""

from functools import partial

import jax
import jax.numpy as jnp
import optax
import pytest
from support import assert_close, assert_layout, normal

import tenzr_mlir as tz

# NNX imports JAX's private names, so a new JAX can break it until Flax catches up.
nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

MESH = tz.Mesh([2], ["d"])
PLAN = tz.Plan(MESH, {"x": ["d"], "model/layers/0/kernel/value": [None, "d"]})
X, SGD = normal(4, 4), optax.sgd(0.1, momentum=0.9)


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.layers = nnx.List([nnx.Linear(4, 4, rngs=rngs) for _ in range(3)])
        self.layers[2].kernel = self.layers[1].kernel
        self.norm, self.dropout = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        self.frozen, self.calls = nnx.Variable(jnp.full(4, 2.0)), nnx.data(jnp.zeros(()))

    def __call__(self, x):
        self.calls += 1
        for layer in self.layers:
            x = jnp.tanh(layer(x))
        return self.dropout(self.norm(x)) * self.frozen


def train(model, optimizer, x, *, metrics):
    def loss_of(model):
        return jnp.square((y := model(x)) - 1).mean(), y

    (loss, y), gradients = nnx.value_and_grad(loss_of, has_aux=True)(model)
    optimizer.update(model, gradients)
    metrics.update(values=loss)
    return y


def new_state():
    model = Net()
    return model, nnx.Optimizer(model, SGD, wrt=nnx.Param), nnx.metrics.Average()


def numbers(*objects):
    def plain(array):
        is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
        return jax.random.key_data(array) if is_key else array

    return [plain(leaf) for leaf in jax.tree.leaves(objects)]


def trained(step):
    model, optimizer, metrics = new_state()
    results = [step(model, optimizer, X, metrics=metrics) for _ in range(3)]
    return results, model, optimizer, metrics


@pytest.fixture(scope="module")
def expected():
    return numbers(*trained(nnx.jit(train)))


@pytest.mark.parametrize("donated", [(), ("model", "optimizer", "metrics"), ("optimizer",)])
def test_a_step_updates_all_that_it_changes(expected, donated):
    step = tz.jit(train, PLAN, donate_argnames=donated)
    results, model, optimizer, metrics = trained(step)
    assert_close(numbers(results, model, optimizer, metrics), expected)
    assert model.layers[2].kernel is model.layers[1].kernel
    assert_layout(kernel := model.layers[0].kernel[...], None, "d", mesh=MESH)

    program = step.program(model, optimizer, X, metrics=metrics)
    paths = {result.path for result in program.results}
    arguments = {f"result_state/{argument.path}" for argument in program.arguments}
    assert paths - arguments == {"result"}
    assert ("result_state/model/frozen/value" in paths) == ("model" in donated)
    kernel = model.layers[0].kernel.get_raw_value()
    step(model, optimizer, X, metrics=metrics)
    assert kernel.is_deleted() == ("model" in donated)


def test_a_step_compiled_from_shapes_or_inside_another_trains_too(expected):
    step = tz.jit(train, PLAN, donate_argnums=(0, 1))
    model, optimizer, metrics = nnx.eval_shape(new_state)
    assert step.eval_shape(model, optimizer, X, metrics=metrics).shape == X.shape
    assert_close(
        numbers(*trained(step.lower(model, optimizer, X, metrics=metrics).compile())), expected
    )
    outer = nnx.jit(lambda *args, **kwargs: step(*args, **kwargs))
    assert_close(numbers(*trained(outer)), expected)


def test_new_and_returned_objects():
    def inspect(model, x):
        model.seen = nnx.Intermediate(model.layers[0](x))
        model.dropout.deterministic = True
        return model.layers[0], nnx.Sequential(model.layers[1], nnx.Linear(4, 4, rngs=nnx.Rngs(1)))

    def observe(jit):
        model = Net()
        layer, stack = jit(inspect)(model, X)
        assert layer is model.layers[0] and stack.layers[0] is model.layers[1]
        assert model.dropout.deterministic
        return numbers(model, stack)

    assert_close(observe(partial(tz.jit, plan=PLAN)), observe(nnx.jit))


def test_a_model_is_made_in_place_with_its_shared_weights():
    model = tz.jit(lambda: Net(), tz.Plan(MESH, results={"result/layers/*/kernel/*": ["d"]}))()
    assert model.layers[2].kernel is model.layers[1].kernel
    assert_layout(model.layers[1].kernel[...], "d", mesh=MESH)
    assert_close(numbers(model), numbers(Net()))


def test_sharing_is_a_part_of_the_signature():
    def bump(a, b):
        a[...] += 1
        return b[...]

    step, (a, b) = tz.jit(bump, tz.Plan(MESH)), (nnx.Variable(jnp.zeros(())) for _ in range(2))
    assert [step(a, b), step(a, a), step(a, b), a[...]] == [0, 2, 0, 3]


def test_a_function_that_changes_nothing_keeps_its_signature():
    model, forward = Net(), tz.jit(lambda model, x: model.layers[0](x), PLAN)
    program = forward.program(model, X)
    placed = jax.device_put((model, X), program.in_shardings())
    assert_close([forward(model, X), program(*placed)], [model.layers[0](X)] * 2)
    assert isinstance(forward.lower(model, X), jax.stages.Lowered)


def test_an_export_of_a_step_has_its_updates():
    def step(model, optimizer, x):
        return train(model, optimizer, x, metrics=nnx.metrics.Average())

    inputs = (*nnx.eval_shape(new_state)[:2], X)
    exported = tz.export(step, *inputs, hardware="h100", donate_argnums=(0, 1))
    program = tz.jit(step, PLAN, donate_argnums=(0, 1)).program(*inputs)
    assert [r.path for r in exported.results] == [r.path for r in program.results]


def test_cached_partial_is_refused():
    with pytest.raises(tz.TenzrError, match="Use functools.partial"):
        nnx.cached_partial(tz.jit(lambda model, x: model(x), PLAN), Net())(X)


def test_a_state_is_a_value():
    graphdef, state = nnx.split(nnx.metrics.Average())

    def step(state, x):
        metrics = nnx.merge(graphdef, state)
        metrics.update(values=x)
        return nnx.state(metrics)

    after = tz.jit(step, tz.Plan(MESH, {"x": ["d"]}))(state, X)
    assert (state["count"][...], after["count"][...]) == (0, 16)


def test_a_state_that_is_trained_in_place_must_be_returned():
    def decay(state, x):
        nnx.update(state, jax.tree.map(lambda weight: weight / 2, state))
        return x.sum()

    state, plan = nnx.state(nnx.Linear(4, 3, rngs=nnx.Rngs(0))), tz.Plan(MESH, {"x": ["d"]})
    with pytest.raises(tz.TenzrError, match="Return the new state"):
        tz.jit(decay, plan)(state, X)
    _, halved = tz.jit(lambda state, x: (decay(state, x), state), plan)(state, X)
    assert_close(halved["kernel"][...], state["kernel"][...] / 2)
