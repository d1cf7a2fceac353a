"""A program that has only an exported VJP still gives the gradient that JAX gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, normal

import tenzr_mlir as tz

PLAN = tz.Plan({"d": 2}, {"x": ["d"]})
X, ZERO = normal(4, 4), np.zeros((4, 4), "float32")
norm = jax.jit(jnp.linalg.norm)  # one private function, for the loss and for the metric


def shared_callee(w, x, _):
    return norm(x @ w + 1), norm(w)


def scanned(w, x, _):
    @jax.checkpoint
    def layer(h, _):
        return jnp.tanh(h @ w + h), jnp.sqrt(jnp.square(h @ w).sum())

    h, sizes = jax.lax.scan(layer, x, length=2)
    return h.sum(), sizes


def branched(w, x, scale):
    def measured():
        return (x @ w).sum() * jax.lax.stop_gradient(scale + 1), abs(jnp.sqrt(w + 0j)).sum()

    return jax.lax.cond(x[0, 0] < 9, measured, lambda: (x.sum(), w.sum()))


@pytest.mark.parametrize("model", [shared_callee, scanned, branched])
def test_a_metric_with_no_derivative_leaves_the_gradient_alone(model):
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2*b, 4"), "float32")
    exported = jax.export.export(jax.jit(model))(ZERO, batch, np.float32(0))
    program = tz.load(tz.shard(exported, PLAN).to_exported().serialize(vjp_order=1))

    def gradient(function):
        return jax.grad(lambda w: function(w, X, norm(w)), has_aux=True)(ZERO)

    expected = gradient(model)
    assert np.isfinite(expected[0]).all() and expected[0].any()
    assert_close(gradient(program), expected)


def test_a_nan_that_the_loss_has_is_kept():
    program = tz.shard(jax.export.export(jax.jit(shared_callee))(ZERO, X, 0), PLAN)
    assert np.isnan(jax.grad(lambda w: program(w, X, 0)[1])(ZERO)).all()


def test_a_program_with_no_vjp_says_so():
    program = tz.shard(jax.export.export(jax.jit(lambda x: x.sum()))(X).serialize(), PLAN)
    with pytest.raises(tz.TenzrError, match="has no VJP"):
        jax.grad(program)(X)
