"""Each scenario is run with `jax.jit` and with `tz.jit`, and must observe the same."""

import dataclasses
import gc
import inspect
import weakref
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from jax.experimental.layout import Format, Layout
from jax.sharding import AxisType
from support import assert_close, assert_layout, normal

import tenzr_mlir as tz

PLAN = tz.Plan({"d": 2}, {"x": ["d"]})
X = normal(4, 4)
SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function)
    return function


def mesh_of(size=2, type=AxisType.Auto, first=0):
    return jax.make_mesh((size,), ("d",), (type,), devices=jax.devices()[first : first + size])


def on(mesh, *spec, memory=None):
    return jax.NamedSharding(mesh, jax.P(*spec), memory_kind=memory)


def described(value):
    """Returns what must be equal of a leaf, and what need only be close."""
    if not isinstance(value, jax.Array):
        return value, 0
    return (value.shape, value.dtype, value.weak_type, value.sharding.memory_kind), value


def outcome(function):
    try:
        return function()
    except Exception as error:
        return type(error).__name__


@scenario
def when_it_traces(jit):
    @dataclasses.dataclass(unsafe_hash=True)
    class Settings:
        scale: int = 1

    traces, settings, user = [], Settings(), jax.make_user_context(1)

    @partial(jit, static_argnames="settings")
    def scaled(x, settings):
        traces.append(None)
        return x * settings.scale * user.value * len(traces)

    def called():
        return scaled(X, settings), len(traces)

    seen = [called(), called()]
    with user(7):
        seen.append(called())
    with jax.numpy_rank_promotion("warn"):
        seen.append(called())
    seen.append(called())
    settings.scale = 3
    seen.append(called())
    scaled.clear_cache()
    return [*seen, called()]


@scenario
def the_mesh_that_it_sees(jit):
    sized = jit(lambda x: x * jax.sharding.get_abstract_mesh().shape.get("d", 5))
    seen = [sized(X)]
    for type in (AxisType.Auto, AxisType.Explicit):
        with jax.set_mesh(mesh_of(type=type)):
            seen.append(sized(X))
    return seen


@scenario
def a_shard_map_that_reads_explicit_types(jit):
    def normalized(x):
        spec = jax.typeof(x).sharding.spec
        return jax.shard_map(lambda x: x - x.mean(), in_specs=spec, out_specs=spec)(x)

    with jax.set_mesh(mesh := mesh_of(type=AxisType.Explicit)):
        return jit(normalized)(jax.device_put(X, on(mesh, "d")))


@scenario
def a_reshard_on_explicit_axes(jit):
    with jax.set_mesh(mesh := mesh_of(type=AxisType.Explicit)):
        result = jit(lambda x: jax.reshard(x, jax.P(None, "d")))(jax.device_put(X, on(mesh, "d")))
    return result, str(jax.typeof(result))


@scenario
def weak_types_and_constants(jit):
    table = jax.device_put(X, on(mesh_of(), "d"))
    function = jit(lambda x, y: (x.astype(jnp.bfloat16) * y, y + 1, 2, x + table, None))
    return function(X, 2.0), function(X, 3.0), function(X, np.float32(2))


@scenario
def static_arguments(jit):
    def function(x, y, n=3, *, sign=1):
        return sign * (x * n + y)

    last, named = jit(function, static_argnums=-1), jit(function, static_argnames=["n", "sign"])
    return [
        last(X, 1.0, n=2),
        named(X, 1.0, 2, sign=-1),
        outcome(lambda: named(X, 1.0, [2])),
        outcome(lambda: last(X, "one", 2)),
    ]


@scenario
def donation_and_unused_arguments(jit):
    seen = []
    for options in ({"donate_argnums": 0}, {"donate_argnames": "y", "keep_unused": True}):
        function = jit(lambda x, y, z: x + 1, inline=True, **options)
        for _ in range(2):
            x, y = (jax.device_put(X, on(mesh_of(), "d")) for _ in range(2))
            seen += [function(x, y, x), x.is_deleted(), y.is_deleted()]
    return seen


@scenario
def an_argument_that_a_flag_leaves_unused(jit):
    return jit(lambda x, y, use: x + y if use else y, static_argnums=2)(X, 2 * X, False)


@scenario
def host_memory(jit):
    def step(x, y):
        return x, jax.device_put(y, jax.memory.Space.Device) + 1, y

    function, host = jit(step), jax.device_put(X, on(mesh_of(), "d", memory="pinned_host"))
    device = jax.device_put(X, on(mesh_of(), "d"))
    seen = [function(*pair) for pair in ((host, host), (device, host), (host, host))]
    return seen, function.lower(host, host).compile()(host, host)


@scenario
def in_and_out_shardings(jit):
    mesh = mesh_of(first=4)
    wanted = (on(mesh, None, "d"), on(mesh, "d", memory="pinned_host"))
    function = jit(lambda x, y: (x + y, y), in_shardings=on(mesh, "d"), out_shardings=wanted)
    results = [*function(X, X), *function.lower(X, X).compile()(X, X)]
    with jax.set_mesh(mesh):
        results.append(jit(lambda x: -x, in_shardings=jax.P("d"), out_shardings=jax.P())(X))
    return results, [str(result.sharding.devices_indices_map((4, 4))) for result in results]


@scenario
def it_runs_where_its_inputs_are(jit):
    function = jit(lambda x: x + 1)
    results = [function(jax.device_put(X, on(mesh_of(first=n), "d"))) for n in (4, 0, 4)]
    return [sorted(device.id for device in result.devices()) for result in results]


@scenario
def debugging(jit):
    function = jit(lambda x: jnp.log(x))
    function(abs(X))
    with jax.debug_nans(True), pytest.raises(FloatingPointError) as raised:
        function(jnp.asarray(X))
    with jax.debug_infs(True):
        infinite = outcome(lambda: function(0 * X))
    with jax.disable_jit():
        return "in log" in str(raised.value), infinite, jit(lambda x: float(x[0, 0]))(X)


@scenario
def stages(jit):
    function = jit(lambda x, n, *, y: {"sum": x * n + y}, static_argnums=1, donate_argnames="y")
    shape = jax.ShapeDtypeStruct((4, 4), "float32")
    traced = function.trace(shape, 2, y=shape)
    shapes = [function.eval_shape(X, 2, y=X)["sum"], traced.out_info["sum"]]
    donated = [leaf.donated for leaf in jax.tree.leaves(traced.args_info)]
    return [str(each.shape) for each in shapes], donated, traced.lower().compile()(X, y=X)


@scenario
def inside_other_transformations(jit):
    function = jit(lambda x: jnp.sin(x))

    def total(x):
        return jax.checkpoint(function)(x).sum()

    return [
        jax.lax.scan(lambda x, _: (function(x), None), X, length=2)[0],
        jax.grad(lambda x: jax.grad(total)(x).sum())(X),
        jax.jit(jax.vmap(lambda y: function(X) * y))(np.arange(3.0)),
    ]


@scenario
def gradients_skip_what_is_off_their_path(jit):
    def loss(x, weight, start, norm):
        steps = jax.lax.while_loop(lambda c: c < 9, lambda c: c * 2, start + x[0, 0] ** 2)
        scale = jax.lax.while_loop(lambda c: c < 9, lambda c: c * 2, start)
        value = (x @ weight).sum() * scale + jax.lax.stop_gradient(norm)
        return value, (jnp.linalg.norm(weight), steps, x.argmax())

    function = jit(loss)

    def outer(x, weight):
        return function(x, weight, 1.0, jnp.linalg.norm(weight))

    gradient = jax.grad(outer, (0, 1), has_aux=True)
    return gradient(X, 0 * X), jax.jit(gradient)(X, 0 * X)


@scenario
def an_argument_that_only_the_gradient_reads(jit):
    clipped = jax.custom_vjp(lambda x, bound: x)
    clipped.defvjp(lambda x, bound: (x, bound), lambda bound, g: (jnp.minimum(g, bound), None))
    function = jit(lambda x, bound: (clipped(x, bound) ** 2).sum())
    return jax.grad(function)(X, 0.5)


@pytest.mark.parametrize("observe", SCENARIOS, ids=lambda function: function.__name__)
def test_both_observe_the_same(observe):
    theirs, tree = jax.tree.flatten(observe(jax.jit))
    ours = tree.flatten_up_to(observe(partial(tz.jit, plan=PLAN)))
    for actual, expected in zip(map(described, ours), map(described, theirs), strict=True):
        assert actual[0] == expected[0]
        np.testing.assert_allclose(*(np.asarray(v[1], "float32") for v in (actual, expected)), 1e-5)
        assert np.isfinite(np.asarray(actual[1], "float32")).all()


def test_no_option_or_method_of_jax_is_new():
    """A new one needs a scenario above, or a refusal below."""
    assert set(inspect.signature(jax.jit).parameters) == {
        *("fun", "in_shardings", "out_shardings", "static_argnums", "static_argnames", "inline"),
        *("donate_argnums", "donate_argnames", "keep_unused", "device", "backend"),
        "compiler_options",
    }
    methods = {name for name in dir(jax.jit(abs)) if not name.startswith("_")}
    assert methods <= set(dir(tz.jit(abs, PLAN)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"device": jax.devices()[0]}, "does not take device"),
        (lambda: {"in_shardings": on(mesh_of(), None, "d")}, "in_shardings has .* for x, but the"),
        (lambda: {"out_shardings": on(mesh_of(4), "d")}, "out_shardings: .* d=2, not for d=4"),
        (lambda: {"out_shardings": on(mesh_of(first=2)), "mesh": mesh_of()}, "is to run on"),
        (lambda: {"out_shardings": Format(Layout((1, 0)), on(mesh_of()))}, "no layout"),
    ],
)
def test_an_option_that_cannot_be_kept_is_refused(options, message):
    with pytest.raises(tz.TenzrError, match=message):
        tz.jit(lambda x: x + 1, PLAN, **options())(X)


def test_refs_are_refused():
    ref = jax.new_ref(jnp.zeros(()))

    def count(x, ref=ref):
        ref[...] += 1
        return x

    with pytest.raises(tz.TenzrError, match="closes over .* a Ref"):
        tz.jit(count, PLAN)(X)
    with pytest.raises(tz.TenzrError, match="takes a Ref"):
        tz.jit(count, PLAN)(X, ref)
    assert ref[...] == 0


@pytest.mark.parametrize("mapped", [jax.vmap, jax.jacrev, lambda f: jax.vmap(jax.jit(f))])
def test_every_map_is_refused_with_advice(mapped):
    function = tz.jit(lambda x: x.sum(-1), PLAN)
    with pytest.raises(tz.TenzrError, match="Put the vmap inside"):
        mapped(function)(normal(4, 4) if mapped is jax.jacrev else normal(3, 4, 4))


def test_what_cannot_see_into_a_program_is_refused():
    function = tz.jit(lambda x: jnp.log(x), PLAN)
    with pytest.raises(tz.TenzrError, match="Put checkify inside"):
        checkify.checkify(function, checkify.float_checks)(X)
    assert checkify.checkify(function)(X)[0].get() is None  # it has no checks of the user's
    with pytest.raises(tz.TenzrError, match="in a shard_map"):
        jax.shard_map(function, mesh=mesh_of(), in_specs=jax.P("d"), out_specs=jax.P("d"))(X)


def test_debugging_turns_donation_off_only_while_it_lasts():
    function = tz.jit(lambda x: x + 1, PLAN, donate_argnums=0)
    x = jax.device_put(X, on(mesh_of(), "d"))
    with jax.debug_nans(True):
        function(x)
    assert_close(function(x), X + 1)
    assert x.is_deleted()


def test_clear_cache_frees_the_program():
    function = tz.jit(lambda x: x + 1, PLAN)
    program = weakref.ref(function.program(X))
    gc.collect()
    assert program() is function.program(X)
    function.clear_cache()
    gc.collect()
    assert program() is None


def test_weights_are_born_split():
    init = tz.jit(lambda key: jax.random.bits(key, (4, 4)), tz.Plan({"d": 2}, {}, {"*": ["d"]}))
    key = jax.random.key(0)
    for function in (init, jax.jit(init), init.lower(key).compile()):
        assert_close(function(key), jax.random.bits(key, (4, 4)))
        assert_layout(function(key), "d", mesh=PLAN.mesh)
