import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import export, normal

import tenzr_mlir as tz

COLUMNS = tz.Plan({"a": 4}, {"#0": [None, "a"]})


def odd_rows(dtype="float32"):
    """Rows with a NaN of either sign on each device, with infinities and zeros, and plain ones."""
    x = normal(14, 8) * 8
    x[range(4), range(0, 8, 2)], x[range(4, 8), range(1, 8, 2)] = np.nan, -np.nan
    x[8, 3], x[9, 5], x[10], x[11], x[12] = np.inf, -np.inf, -np.inf, -0.0, -abs(x[12])
    return x.astype(dtype)


def assert_same(got, wanted, rtol=0.0):
    for left, right in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        assert left.dtype == right.dtype
        np.testing.assert_allclose(np.float32(left), np.float32(right), rtol, rtol, equal_nan=True)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float8_e5m2"])
def test_a_split_maximum_and_minimum_are_numpys(dtype):
    x = odd_rows(jnp.dtype(dtype))
    largest, least = tz.jit(lambda x: (x.max(1), x.min(1)), COLUMNS)(x)
    wide = np.float32(x)
    assert_same((largest, least), (wide.max(1).astype(x.dtype), wide.min(1).astype(x.dtype)))
    assert np.signbit(np.float32([largest[11], least[11]])).all()


def test_other_ops_that_take_a_maximum_keep_nan():
    def extremes(x, at):
        whole = lax.reduce_window(x, -np.inf, lax.max, (1, 8), (1, 1), "VALID")
        pooled = lax.reduce_window(x, np.inf, lax.min, (1, 3), (1, 1), "SAME")
        bins = jnp.zeros((14, 2))
        scattered = bins.at[:, at].max(x), bins.at[:, at].min(x)
        return whole, pooled, scattered, x.argmax(1), lax.cummax(x, 1), lax.top_k(abs(x), 1)[0]

    inputs = odd_rows(), np.arange(8, dtype="int32") % 2
    plan = tz.Plan({"a": 4}, {"x": [None, "a"], "at": ["a"]})
    assert_same(tz.jit(extremes, plan)(*inputs), jax.jit(extremes)(*inputs))


def test_the_guard_adds_no_collective_and_no_bytes():
    x = normal(14, 8)
    for compiled in (False, True):
        report = tz.explain(tz.shard(export(lambda x: x.max(1), x), COLUMNS), compiled=compiled)
        summed = tz.explain(tz.shard(export(lambda x: x.sum(1), x), COLUMNS))
        assert [(c.kind, c.op) for c in report.collectives] == [("all-reduce", "reduce")]
        assert report.wire_bytes == summed.wire_bytes


def test_the_guard_holds_with_symbolic_shapes():
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 8"), "float32")
    sharded = tz.shard(export(lambda x: x.max(1), shape), COLUMNS)
    assert_same(sharded(odd_rows()), odd_rows().max(1))


def plain_softmax(x):
    weights = jnp.exp(x - x.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)


SOFTMAXES = {
    "softmax": jax.nn.softmax,
    "log_softmax": jax.nn.log_softmax,
    "logsumexp": lambda x: jax.nn.logsumexp(x, 1),
    "masked": lambda x: jax.nn.softmax(x, where=jnp.arange(8) != 2),
    "narrow": lambda x: jax.nn.softmax(x.astype("bfloat16")).astype("float32"),
    "plain": plain_softmax,
}


@pytest.mark.parametrize("softmax", SOFTMAXES.values(), ids=SOFTMAXES)
def test_a_softmax_and_its_gradient_are_right_without_a_guard(softmax):
    def layers(x):
        def layer(total, scale):
            return total + jnp.sin(softmax(x * scale)).sum(), None

        return lax.scan(layer, 0.0, jnp.array([1.0, 0.5]))[0]

    def step(x):
        return softmax(x), jax.grad(layers)(x), jax.grad(jax.checkpoint(layers))(x)

    x = odd_rows()
    sharded = tz.shard(export(step, x), COLUMNS)
    assert "tenzr.guard" not in sharded.to_text()
    assert_same(sharded(x), jax.jit(step)(x), rtol=0.03)


def leaks(x):
    largest = x.max(1, keepdims=True)
    weights = jnp.exp(x - largest)
    softmax = weights / weights.sum(1, keepdims=True)
    return {"maximum": (softmax, largest), "weights": (softmax, 2 * weights)}


@pytest.mark.parametrize(
    "function",
    [
        lambda x: leaks(x)["maximum"],
        lambda x: leaks(x)["weights"],
        lambda x: (weights := jnp.exp(x - x.max(1, keepdims=True))) / weights.sum(0),
        lambda x: jax.nn.logsumexp(jnp.cos(jnp.arange(8.0)) - x.max(1, keepdims=True), 1),
    ],
    ids=["maximum", "weights", "other_dimension", "other_tensor"],
)
def test_a_maximum_that_shows_through_a_softmax_is_guarded(function):
    x = odd_rows()[[1, 2, 13]]
    assert_same(tz.jit(function, COLUMNS)(x), jax.jit(function)(x), rtol=1e-5)


def test_a_mask_after_the_exponential_does_not_hide_nan():
    def masked(x):
        weights = jnp.where(jnp.arange(8) % 2 == 0, jnp.exp(x - x.max(1, keepdims=True)), 0)
        return weights / weights.sum(1, keepdims=True)

    x = odd_rows()[:8]
    assert_same(tz.jit(masked, COLUMNS)(x), jax.jit(masked)(x))
