from collections import namedtuple

import jax
import pytest
from support import assert_close, assert_layout, export, normal, plan, specs

import tenzr_mlir as tz
from tenzr_mlir.model.paths import path_of, result_path

X = normal(8, 8)


def paths(tensors):
    return [each.path for each in tensors]


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("params['layers'][0]['w']", "params/layers/0/w"),
        ("state['up']['kernel'].value", "state/up/kernel/value"),
        ("nt.a", "nt/a"),
        ("p['a/b.c'][\"it's]\"]", "p/a/b.c/it's]"),
        (r"p['a\nb\\']", "p/a\nb\\"),
        ("m[<flat index 2>]", "m/2"),
    ],
)
def test_paths(name, path):
    assert path_of(name, from_jax=True) == path


def test_foreign_and_older_names():
    assert path_of("p0.1", from_jax=False) == "p0.1"
    assert path_of("states[15]", from_jax=False) == "states/15"
    assert [result_path(n) for n in ("", "[0]", "result[0].loss")] == [
        "result",
        "result/0",
        "result/0/loss",
    ]


def test_names_of_a_real_export():
    Out = namedtuple("Out", "loss")
    odd = 'q"\\\n[é]'
    program = tz.load(export(lambda p, *, k: [Out(p[odd] + k)], {odd: X}, k=X))
    assert paths(program.arguments) == [f"p/{odd}", "k"]
    assert paths(program.results) == ["result/0/loss"]
    again = tz.loads(tz.shard(program, plan({r"p/q\"\\*".replace('\\"', '"'): ["data"]})).to_text())
    assert specs(again.arguments) == {f"p/{odd}": tz.P("data", None), "k": None}
    assert list(tz.extract_plan(again).args) == ['p/q"\\\\*']


def test_dropped_arguments_are_named_matched_and_placed():
    def model(params, unused, x, *rest, scale, spare):
        return params["a"] @ x * scale + rest[1]

    args, kwargs = ({"a": X, "b": {"c": X}}, X, X, X, X), {"scale": X, "spare": X}
    program = tz.load(export(model, *args, **kwargs))
    assert {each.path: each.used for each in program.arguments} == {
        "params/a": True,
        "params/b/c": False,
        "#2": False,
        "x": True,
        "rest/0": False,
        "rest/1": True,
        "scale": True,
        "spare": False,
    }
    sharded = tz.shard(program, plan({"params/**": ["model"], "#3": [None, "data"]}))
    stored = tz.load(sharded.to_exported().serialize())
    assert specs(stored.arguments) == specs(sharded.arguments)
    assert specs(stored.arguments)["params/b/c"] == tz.P("model", None)
    assert_close(stored(*args, **kwargs), jax.jit(model)(*args, **kwargs))
    assert_layout(stored(*args, **kwargs), "model", "data")


def test_a_dropped_keyword_is_named_as_its_neighbours_are():
    program = tz.load(export(lambda **batch: batch["tokens"] + 1, tokens=X, mask=X))
    assert paths(program.arguments) == ["batch/mask", "batch/tokens"]


def test_a_plan_means_the_same_on_its_own_output_as_text():
    def model(params, b, keys):
        return params["used"] + b, jax.vmap(jax.random.bits)(keys)

    keys = jax.random.split(jax.random.key(0), 8)
    rules = plan({"params/spare": ["model"], "#1": ["data"], "keys": [..., "data"]})
    text = tz.shard(export(model, {"spare": X, "used": X}, X, keys), rules).to_text()
    again = tz.shard(tz.loads(text), rules)
    assert again.to_text() == text
    assert_layout(again(X, X, jax.random.key_data(keys))[0], "data")
    assert tz.resolve(again, plan({"#1": []})).rules[0].matches == ("b",)
