import itertools

import jax
import jax.numpy as jnp
import pytest
from support import MESH, export, normal

import tenzr_mlir as tz
from tenzr_mlir.model.scopes import read_stack


@pytest.mark.parametrize(
    ("name", "scope", "stage"),
    [
        ("jit(step)/transpose(jvp(layer1))/up/dot_general", "layer1/up", "backward"),
        ("jit(f)/vmap(jvp(a/b))/c/add", "a/b/c", "forward"),
        ("jit(g)/o/cond/branch_1_fun/tanh", "o", "forward"),
        ("jit(f)/a/while/body/closed_call/b/while/cond/lt", "a/b", "forward"),
        ("jit(f)/body/cond/transpose", "body/cond", "forward"),
        ("jit(f)/L0/bd,df->bf/dot_general", "L0/bd,df->bf", "forward"),
        ("jit(f)/f(x)/jvp(g(y))/a(/add", "f(x)/g(y)/a(", "forward"),
        ("jit(f)/transpose(jvp(jit(relu)))", "", "backward"),
        ("jit(f)/transpose(jvp(N))/jvp(N)/checkpoint/b0/mul", "N/b0", "backward"),
        ("transpose(jvp(N))/jvp(N)/checkpoint/rematted_computation/b0/mul", "N/b0", "recomputed"),
        ("jit(f)/jvp(a)/a/checkpoint/mul", "a/a", "forward"),
        ("", "", "forward"),
    ],
)
def test_names(name, scope, stage):
    stack = read_stack(name)
    assert ("/".join(stack.scope), stack.stage.value) == (scope, stage)


WRAPPERS = {
    "remat": jax.checkpoint,
    "jit": jax.jit,
    "scan": lambda f: lambda x, w: jax.lax.scan(lambda x, w: (f(x, w), 0), x, w[None])[0],
    "cond": lambda f: lambda x, w: jax.lax.cond(x[0, 0] > 0, f, lambda x, w: x, x, w),
    "vmap": lambda f: lambda x, w: jax.vmap(f, (0, None))(x[None], w)[0],
}
OUTERMOST = {
    "platform": lambda f: lambda x, w: jax.lax.platform_dependent(x, w, cpu=f, default=jnp.add),
    "shard_map": lambda f: jax.shard_map(
        f, mesh=MESH.to_jax(), in_specs=(jax.P("data"), jax.P()), out_specs=jax.P("data")
    ),
}


@pytest.mark.parametrize(
    ("inner", "outer"), list(itertools.product(WRAPPERS, WRAPPERS | OUTERMOST))
)
def test_scope_and_phase_survive_every_nesting(inner, outer):
    def layer(x, w):
        with jax.named_scope("up"):
            x = x @ w
        with jax.named_scope("act"):
            return jax.nn.relu(x)

    model = jax.named_scope("in")(WRAPPERS[inner](layer))
    model = jax.named_scope("out")((WRAPPERS | OUTERMOST)[outer](model))
    step = jax.named_scope("step")(jax.value_and_grad(lambda x, w: model(x, w).sum(), (0, 1)))
    values = tz.load(export(step, normal(8, 8), normal(8, 8))).values
    dots = [value for value in values if value.op == "stablehlo.dot_general"]
    assert {value.scope for value in dots} == {"step/out/in/up"}
    assert sum(value.phase == "backward" for value in dots) == 2
    relus = {(v.scope, v.phase) for v in values if v.op == "stablehlo.maximum"}
    assert relus == {("step/out/in/act", "forward")}


def test_a_scope_that_really_repeats_is_kept():
    def model(table, ids):
        with jax.named_scope("embed"), jax.named_scope("embed"):
            return jnp.take(table, ids, axis=0)

    values = tz.load(export(model, normal(8, 8), jnp.arange(4))).values
    assert {value.scope for value in values if "gather" in value.op} == {"embed/embed"}
