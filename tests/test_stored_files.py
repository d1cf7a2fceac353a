"""Files that earlier releases wrote. They never change: a new format version adds its own."""

import inspect
import json
import tomllib

import jax
import numpy as np
import pytest
from support import TESTDATA, assert_close, assert_layout, normal

import tenzr_mlir as tz
from tenzr_mlir.analysis import json_record as records
from tenzr_mlir.plan import toml
from tenzr_mlir.plan.rewrites import REWRITES, rewrite_class

PLAN_VERSIONS = range(1, toml.VERSION + 1)
PARAMS = {"up": normal(8, 16), "down": normal(16, 8), "spare": normal(8, 8)}
INPUTS = (PARAMS, normal(4, 8), jax.random.key(0))

LAYERS = {"embedding": normal(40, 8), "layers": {"up": normal(3, 8, 16), "down": normal(3, 16, 8)}}
TRAINING_INPUTS = (LAYERS, LAYERS, np.arange(48, dtype="int32").reshape(4, 12) % 40)

pytestmark = pytest.mark.filterwarnings("ignore:.*add the value up along its unreduced axes")


def model(params, x, key):
    """What the artifacts hold, sharded by the plan of their version, on jax 0.10.2."""
    with jax.named_scope("up"):
        hidden = jax.numpy.tanh(x @ params["up"])
    with jax.named_scope("down"):
        y = hidden @ params["down"]
    return y + jax.random.uniform(key, y.shape)


def train(params, momentum, tokens):
    """What `training_v4` and `pipeline_v4.jaxexport` hold, sharded by their plans on jax 0.10.2."""

    def loss(p):
        def layer(x, w):
            with jax.named_scope("mlp"):
                return x + jax.numpy.tanh(x @ w["up"]) @ w["down"], None

        logits = jax.lax.scan(layer, p["embedding"][tokens], p["layers"])[0] @ p["embedding"].T
        return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(tokens, 40)).mean()

    momentum = jax.tree.map(lambda m, g: 0.9 * m + g, momentum, jax.grad(loss)(params))
    return jax.tree.map(lambda w, m: w - m, params, momentum), momentum


@pytest.mark.parametrize(
    "name", [*(f"plan_v{n}" for n in PLAN_VERSIONS), "training_plan_v4", "pipeline_plan_v4"]
)
def test_a_plan_opens_whole(name):
    path = TESTDATA / f"{name}.toml"
    stored = tomllib.loads(path.read_text())
    assert tomllib.loads(tz.Plan.load(path).dumps()) == stored | {"version": toml.VERSION}


def test_the_newest_plan_has_every_option():
    paths = sorted(TESTDATA.glob(f"*plan_v{toml.VERSION}.toml"))
    staged, stored, training = (tomllib.loads(path.read_text()) for path in paths)
    rules = [*stored["args"].values(), *stored["values"], *stored["kernels"]]
    rules += training["args"].values()
    stored |= staged | training
    for name in REWRITES:
        assert stored[name].keys() == inspect.signature(rewrite_class(name)).parameters.keys()
    assert stored.keys() >= inspect.signature(tz.Plan).parameters.keys() - {"rewrites"}
    for kind in (tz.Rule, tz.PathRule, tz.KernelRule):
        assert set().union(*rules) >= inspect.signature(kind).parameters.keys()


@pytest.mark.parametrize("version", range(1, records.VERSION + 1))
def test_a_report_opens_whole(version):
    path = TESTDATA / f"report_v{version}.json"
    stored, report = json.loads(path.read_text()), tz.Report.load(path)
    assert report.to_dict().items() >= (stored | {"version": records.VERSION}).items()
    assert report.collectives and report.collectives[0].kind in str(report)


@pytest.mark.parametrize("suffix", [".jaxexport", ".mlirbc", ".mlir"])
@pytest.mark.parametrize("version", PLAN_VERSIONS)
def test_an_artifact_opens_whole(version, suffix):
    program = tz.load(TESTDATA / f"sharded_v{version}{suffix}")
    plan = tz.Plan.load(TESTDATA / f"plan_v{version}.toml")
    assert program.mesh == plan.mesh
    again, stored = (tz.load(each.to_exported()) for each in (tz.shard(program, plan), program))
    # The module records its plan, which is now written in the newest version.
    expected = stored.to_text(names=False).replace(
        f'plan = "version = {version}', f'plan = "version = {toml.VERSION}'
    )
    assert again.to_text(names=False) == expected
    explained = {each.path: each.rule for each in tz.explain(program).arguments}
    assert "params/up" in explained["params/up"] and "params/spare" in explained

    flat = (PARAMS["down"], PARAMS["up"], INPUTS[1], jax.random.key_data(INPUTS[2]))
    result = program(*(INPUTS if suffix == ".jaxexport" else flat))
    assert_close(result, model(*INPUTS))
    assert_layout(result, "data", mesh=plan.mesh)


@pytest.mark.parametrize("version", PLAN_VERSIONS)
def test_an_export_keeps_its_plan_and_its_vjp(version):
    program = tz.load(TESTDATA / f"sharded_v{version}.jaxexport")
    assert tz.extract_plan(program) == tz.Plan.load(TESTDATA / f"plan_v{version}.toml")
    gradients = [
        jax.grad(lambda p, f=f: np.sum(f(p, *INPUTS[1:])))(PARAMS) for f in (program, model)
    ]
    assert_close(*gradients)


@pytest.mark.parametrize(("name", "account"), [("training", "host"), ("pipeline", "pipeline")])
def test_a_rewritten_train_step_opens_whole(name, account):
    program = tz.load(TESTDATA / f"{name}_v4.jaxexport")
    assert tz.extract_plan(program) == tz.Plan.load(TESTDATA / f"{name}_plan_v4.toml")
    assert getattr(tz.explain(program), account)
    assert_close(program(*TRAINING_INPUTS), train(*TRAINING_INPUTS), 1e-4)
