"""Rules that are written for a shallow model shard a deeper one alike."""

import re
from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from graphs import f32
from hypothesis import given, settings
from hypothesis import strategies as st
from plan.test_naming import Opened, placed, signature_of
from structure.library_models import KEY, Block
from structure.zoo import Transformer, i32
from support import plan

import tenzr_mlir as tz
from tenzr_mlir.model.paths import path_of
from tenzr_mlir.model.tensors import Signature, Slot
from tenzr_mlir.model.types import TensorType
from tenzr_mlir.plan.match.signature_rules import Placer, fit
from tenzr_mlir.plan.match.value_rules import wins
from tenzr_mlir.plan.synthesize import Wanted
from tenzr_mlir.plan.synthesize.value_rules import value_rules
from tenzr_mlir.plan.synthesize.weight_rules import weight_rules

WIDTH = 16
LLAMA = Transformer(width=WIDTH, hidden=32, vocabulary=12)
UP, DOWN, NORM = f32(WIDTH, 24), f32(24, WIDTH), f32(WIDTH)
MLP = {"up": UP, "down": DOWN, "norm": NORM}
MIXTURE = {"up": f32(4, WIDTH, 24), "down": f32(4, 24, WIDTH), "norm": NORM}


def spec_for(shape):
    """FSDP on the width, and tensor parallelism on another dimension."""
    if len(shape) < 2:
        return tz.P()
    if WIDTH not in shape:
        return tz.P("data")
    dims = [None] * len(shape)
    dims[shape.index(WIDTH)] = "data"
    dims[dims.index(None)] = "model"
    return tz.P(*dims)


def sides(arguments, results):
    """A signature with the paths that JAX would give, and the spec that each slot wants."""

    def slots(trees):
        leaves = [
            (path_of(name + jax.tree_util.keystr(keys), from_jax=True), leaf.shape)
            for name, tree in trees.items()
            for keys, leaf in jax.tree.leaves_with_path(tree)
        ]
        return [
            Slot(path, number, TensorType(shape, "f32", 4), number, None)
            for number, (path, shape) in enumerate(leaves)
        ]

    signature = Signature(slots(arguments), slots({"result": results}))
    wanted = ({s.number: Wanted((spec_for(s.type.shape),)) for s in side} for side in signature)
    return signature, *wanted


def training(params):
    state = jax.eval_shape(optax.adamw(optax.linear_schedule(1, 0, 9)).init, params)
    return sides({"params": params, "opt_state": state, "ids": i32(8, 4)}, (params, state, f32()))


def assert_fits(rules, signature):
    for side in Placer(signature, rules).settle():
        assert {leaf.path: leaf.spec for leaf in side} == {
            leaf.path: fit(spec_for(leaf.shape), leaf.shape) for leaf in side
        }


def haiku_name(name, number):
    return f"{name}_{number}" if number else name


def linen(layers):
    block = jax.eval_shape(Block().init, KEY, f32(2, 4, WIDTH))["params"]
    return {"params": {f"Block_{n}": block for n in range(layers)} | {"Dense_0": {"kernel": UP}}}


def equinox(layers):
    def make():
        layer = (
            eqx.nn.MultiheadAttention(2, WIDTH, key=KEY),
            eqx.nn.MLP(WIDTH, WIDTH, 24, 1, key=KEY),
        )
        return eqx.nn.Embedding(12, WIDTH, key=KEY), [layer] * layers

    return jax.eval_shape(lambda: eqx.filter(make(), eqx.is_array))


def nnx_model(layers):
    nnx = pytest.importorskip("flax.nnx", exc_type=(ImportError, AttributeError))

    def make():
        rngs = nnx.Rngs(0)
        sizes = (WIDTH, 24), (24, WIDTH)
        blocks = (
            nnx.Sequential(*(nnx.Linear(*s, rngs=rngs) for s in sizes)) for _ in range(layers)
        )
        return nnx.Sequential(*blocks)

    return nnx.state(nnx.eval_shape(make))


def gemma(layers):
    attention = {"q_einsum": {"w": f32(4, WIDTH, 8)}, "kv_einsum": {"w": f32(4, 4, WIDTH, 8)}}
    attention |= {"attn_vec_einsum": {"w": f32(4, 8, WIDTH)}}
    attention |= {f"{name}_norm": {"scale": f32(8)} for name in ("query", "key")}
    mlp = {"gate_proj": {"kernel": UP}, "up_proj": {"kernel": UP}, "down_proj": {"kernel": DOWN}}
    layer = {f"{a}_{b}_norm": {"scale": NORM} for a in ("pre", "post") for b in ("attn", "ffw")}
    return {
        "embedder": {"input_embedding": f32(12, WIDTH)},
        "final_norm": {"scale": NORM},
        "layers": [layer | {"attn": attention, "mlp": mlp}] * layers,
    }


MODELS = {
    "list": lambda layers: [MLP] * layers,
    "pairs": lambda layers: [(UP, NORM)] * layers,
    "llama": lambda layers: replace(LLAMA, layers=layers).params(),
    "experts": lambda layers: replace(LLAMA, layers=layers, experts=4).params(),
    "gemma": gemma,
    "suffix": lambda layers: {f"layer_{n}": MLP for n in range(layers)} | {"layer_norm": MLP},
    "padded": lambda layers: {f"blocks_{n:02}": {"w1": UP, "w2": DOWN} for n in range(layers)},
    "dots": lambda layers: {f"h.{n}.mlp.{k}": v for n in range(layers) for k, v in MLP.items()},
    "stages": lambda layers: {"stages": [{"blocks": [MLP] * layers}] * layers},
    "haiku": lambda layers: {
        f"net/{haiku_name('block', n)}/{haiku_name('linear', inner)}": {"w": w, "b": NORM}
        for n in range(layers)
        for inner, w in enumerate((UP, DOWN))
    },
    "linen": linen,
    "equinox": equinox,
    "nnx": nnx_model,
}
# One layer of these does not show what the next one has, or what it is called.
NEED_TWO_LAYERS = {
    "flat haiku": lambda layers: {
        haiku_name("linear", n): {"w": (UP, DOWN)[n % 2], "b": NORM} for n in range(layers)
    },
    "other names": lambda layers: {f"unit{n}": MLP for n in range(layers)},
    "alternating shapes": lambda layers: {"layers": [(MLP, MIXTURE)[n % 2] for n in range(layers)]},
    "alternating names": lambda layers: [
        {"q": UP, "out": DOWN} | ({"moe": MIXTURE} if n % 2 else {"mlp": MLP})
        for n in range(layers)
    ],
}


@pytest.mark.parametrize(
    ("name", "layers"),
    [*((name, 1) for name in MODELS), *((n, 2) for n in MODELS | NEED_TWO_LAYERS)],
)
def test_rules_for_few_layers_fit_many(name, layers):
    model = (MODELS | NEED_TWO_LAYERS)[name]
    rules = placed(*training(model(layers)))
    assert len(rules.args) + len(rules.results) <= 15
    assert not any(key.startswith("opt_state/*") for key in rules.args)
    for depth in (5, 12):
        assert_fits(rules, training(model(depth))[0])


@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize("cache", [(UP, UP), {"k": UP, "v": UP, "end": f32()}, UP])
@pytest.mark.parametrize("name", ["caches", "kv_state"])
def test_rules_for_few_caches_fit_many(name, cache, layers):
    def decoding(depth):
        caches = [cache] * depth
        return sides({"params": [MLP] * depth, name: caches}, (f32(8, 4), caches))

    assert_fits(placed(*decoding(layers)), decoding(12)[0])


@pytest.mark.parametrize(
    ("kinds", "keys"),
    [
        ("ab", ["layers/1/w", "layers/*/w"]),
        ("ra", ["layers/0/w", "layers/*/w"]),
        ("aba", ["layers/{1..999..2}/w", "layers/*/w"]),
        ("aabaab", ["layers/{2..999..3}/w", "layers/*/w"]),
        ("aabbb", ["layers/{0..1}/w", "layers/*/w"]),
        ("abba", ["layers/{1..2}/w", "layers/*/w"]),
    ],
)
def test_layers_that_differ_come_before_the_star(kinds, keys):
    specs = {"a": tz.P("data"), "b": tz.P("model"), "r": tz.P()}
    signature, wanted = signature_of({f"layers/{n}/w": specs[k] for n, k in enumerate(kinds)})
    assert list(placed(signature, wanted, {}).args) == keys


def test_a_star_never_matches_a_slot_without_a_rule():
    signature, wanted = signature_of({f"layers/{n}/w": tz.P("data") for n in range(4)})
    del wanted[3]
    assert list(placed(signature, wanted, {}).args) == ["layers/{0..2}/w"]


NAMES = ["layers/0", "layers/1", "layers/2", "layers/x", "block", "block_1", "0", "1", "w", "w_1"]


@settings(deadline=None, max_examples=200)
@given(
    st.dictionaries(
        st.lists(st.sampled_from(NAMES), min_size=1, max_size=3).map("/".join),
        st.sampled_from([tz.P(), tz.P("data"), tz.P("data"), tz.P("model")]),
        max_size=24,
    ),
    st.sets(st.integers(0, 23), max_size=2),
)
def test_stars_and_ranges_win_paths_exactly(specs, unwanted):
    signature, wanted = signature_of(specs)
    placed(signature, {n: wanted[n] for n in wanted if n not in unwanted}, {})


@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize("by_weight", [False, True])
def test_value_rules_for_few_layers_fit_many(by_weight, layers):
    def model(params, x):
        for number, layer in enumerate(params["layers"]):
            with jax.named_scope(f"layer_{number}"):
                x = jnp.tanh(x @ layer["up"] @ layer["down"])
        return x

    def first_matmuls(depth):
        params = {"layers": [{"up": f32(8, 8), "down": f32(8, 8)}] * depth}
        source = Opened(tz.export(model, params, f32(8, 8)))
        results = [value for value in source.values if not value.is_operand]
        matmuls = [value for value in results if "dot_general" in value.site.node.kind]
        return source.model, matmuls[::2]

    shallow, matmuls = first_matmuls(layers)
    wanted = {value.place: Wanted((tz.P("data"),)) for value in matmuls}
    rules = weight_rules(shallow, wanted)[0] if by_weight else value_rules(shallow, wanted)
    deep, matmuls = first_matmuls(5)
    assert [win.value for win in wins(deep, plan(values=rules))] == matmuls


def test_the_planners_plan_for_two_layers_shards_five():
    shallow, deep = (
        replace(LLAMA, batch=8, layers=layers).export_training(optax.adam(0.1)) for layers in (2, 5)
    )
    found = tz.autoshard(shallow, 4, hardware="h100", compiler="none", strategy={"fsdp": 4})
    specs = {}
    for argument in tz.resolve(deep, found).arguments:
        specs.setdefault(re.sub(r"layers/\d+", "layers", argument.path), set()).add(argument.spec)
    assert all(len(of_layers) == 1 for of_layers in specs.values())
    assert specs["params/layers/up"] == specs["opt/0/mu/layers/up"] != {tz.P(None, None)}
    assert len(found.dumps().splitlines()) <= 60


def test_the_moments_in_a_nested_chain_stay_like_the_weights():
    params = MODELS["llama"](2)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))
    state = jax.eval_shape(optimizer.init, params)
    rules = placed(*sides({"params": params, "opt": state}, (params, state)))
    assert rules.args["opt/1/0/{mu,nu}/**"].like == "params/**"


def test_haikus_layer_stack_has_no_layer_number():
    rules = placed(*training({"__layer_stack_no_per_layer/mlp": MLP, "head": {"w": UP}}))
    assert any("__layer_stack_no_per_layer/" in key for key in rules.args)
