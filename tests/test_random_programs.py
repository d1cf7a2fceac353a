import jax
import jax.numpy as jnp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import MESH, assert_close, assert_layout, export, normal

import tenzr_mlir as tz

X, W = normal(8, 8), normal(8, 8, seed=1)
SHARED = jax.jit(lambda x, w: jnp.tanh(x @ w))
OPS = {
    "dot": lambda x, w: x @ w,
    "relu": lambda x, w: jax.nn.relu(x + w),
    "shared": SHARED,
    "softmax": lambda x, w: jax.nn.softmax(x.T),
    "reshape": lambda x, w: x.reshape(2, 4, 8).swapaxes(0, 1).reshape(8, 8),
    "cumsum": lambda x, w: jnp.cumsum(x, 0) / 8,
}
WRAPPERS = {
    "scope": lambda f: f,
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "loop": lambda f: lambda x, w: jax.lax.fori_loop(0, 2, lambda _, x: f(x, w), x),
    "branch": lambda f: lambda x, w: jax.lax.cond(w[0, 0] < 9, f, jnp.add, x, w),
}
PROGRAMS = st.recursive(
    st.sampled_from(sorted(OPS)),
    lambda inner: st.tuples(
        st.sampled_from(sorted(WRAPPERS)), st.lists(inner, min_size=1, max_size=3)
    ),
    max_leaves=6,
)
CLOSED = [[], ["data"], [None, "model"], ["model", "data"], [("model", "data")]]
SPECS = st.sampled_from([*CLOSED, ["?", "data"], ["?", "?"]])
RULES = st.builds(
    tz.Rule,
    spec=SPECS,
    scope=st.sampled_from(["**", "*", "**/0", "**/1/**"]),
    at=st.sampled_from([None, "output"]),
    op=st.sampled_from([None, "dot_general", "{tanh,maximum}", "call"]),
    phase=st.sampled_from(["forward", "any"]),
    shape=st.just([8, 8]),
    optional=st.just(True),
)
PLANS = st.builds(
    tz.Plan,
    st.sampled_from([MESH, tz.Mesh([2, 4], MESH.axis_names, [3, 0, 6, 1, 7, 2, 5, 4])]),
    args=st.dictionaries(st.sampled_from(["#0", "#1"]), SPECS),
    results=st.fixed_dictionaries({"#0": st.sampled_from(CLOSED)}),
    values=st.lists(RULES, max_size=4),
    unmatched=st.sampled_from(["open", "replicate", "propagate"]),
    existing=st.sampled_from(["keep", "replace"]),
)


def build(program):
    if isinstance(program, str):
        return OPS[program]
    wrapper, steps = program

    def sequence(x, w):
        for index, step in enumerate(steps):
            with jax.named_scope(str(index)):
                x = build(step)(x, w)
        return x

    return WRAPPERS[wrapper](sequence)


@settings(max_examples=60)
@given(st.lists(PROGRAMS, min_size=2, max_size=3), st.booleans(), PLANS)
@pytest.mark.slow
def test_random_programs_under_random_plans(steps, differentiate, plan):
    model = build(("scope", steps))
    function = jax.grad(lambda x, w: jnp.sin(model(x, w)).sum()) if differentiate else model
    exported = export(function, X, W)
    sharded = tz.shard(exported, plan)
    assert sharded.to_module().operation.verify()
    assert_close(sharded(X, W), exported.call(X, W), tolerance=1e-4)
    assert_layout(sharded(X, W), *plan.results["#0"].spec, mesh=plan.mesh)
    assert tz.shard(sharded, plan).to_bytes() == sharded.to_bytes()
