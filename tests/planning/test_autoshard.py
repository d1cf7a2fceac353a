import gc

import jax
import jax.numpy as jnp
import pytest
from planner import score
from searched import searched
from support import (
    MESH,
    assert_close,
    export,
    mlp,
    mlp_export,
    mlp_inputs,
    normal,
    plan,
    specs,
    tenzr,
)

import tenzr_mlir as tz

EAGER = tz.Hardware(flops=1e6, bandwidth=1e8)  # splitting always pays


def wide_mlp(batch, width):
    def shape(*sizes):
        return jax.ShapeDtypeStruct(sizes, jnp.float32)

    weights = [{"up": shape(width, 4 * width), "down": shape(4 * width, width)}] * 2
    return export(jax.grad(lambda p, x: jnp.square(mlp(p, x)).sum()), weights, shape(batch, width))


def assert_all_work_is_split(function, *inputs, mesh=MESH, unsplit_flops=0, **options):
    exported = export(function, *inputs)
    sharded = tz.shard(exported, tz.autoshard(exported, mesh, hardware=EAGER, **options))
    assert_close(sharded(*inputs), jax.jit(function)(*inputs), 1e-4)
    whole, split = (tz.explain(form).flops - unsplit_flops for form in (exported, sharded))
    assert split * sharded.mesh.size == whole * exported.nr_devices
    return sharded


def test_the_shape_of_the_model_decides():
    def split(exported):
        sharded = tz.shard(exported, tz.autoshard(exported, {"x": 4}))
        return {path for path, spec in specs(sharded.arguments).items() if ["x"] in spec}

    assert split(wide_mlp(batch=65536, width=256)) == {"x"}
    assert "p/0/up" in split(wide_mlp(batch=256, width=8192))


def test_it_says_when_splitting_does_not_pay():
    exported = export(jnp.dot, normal(64), normal(64))
    assert 'Nothing is split along "data", "model"' in tz.autoshard(exported, MESH).comment
    assert "Nothing" not in tz.autoshard(exported, MESH, hardware=EAGER).comment


def test_garbage_is_collected_while_it_plans():
    states = set()
    tz.autoshard(
        export(jnp.dot, normal(64), normal(64)), 2, progress=lambda _: states.add(gc.isenabled())
    )
    assert states == {True}


def test_the_slow_axis_carries_less():
    exported = wide_mlp(batch=4096, width=4096)
    for slow, fast in (("a", "b"), ("b", "a")):
        hardware = tz.Hardware(bandwidth={slow: 2e10, fast: 4e11})
        report = tz.explain(
            tz.shard(exported, tz.autoshard(exported, {"a": 4, "b": 4}, hardware=hardware))
        )
        sent = {a: sum(c.wire_bytes for c in report.collectives if a in c.axes) for a in "ab"}
        assert sent[slow] < sent[fast]


def test_loops_branches_and_keys():
    def model(x, w, flag, key):
        x = jax.lax.fori_loop(0, 3, lambda _, x: jnp.tanh(x @ w), x)
        x = jax.lax.cond(flag, lambda: x @ w.T, lambda: -x)
        x, _ = jax.lax.while_loop(
            lambda c: c[1] < x[0, 0] + 3, lambda c: (c[0] @ w, c[1] + 1), (x, 0.0)
        )
        return x + jax.random.normal(key, x.shape)

    with pytest.warns(tz.TenzrWarning, match="trip count of 1 loop is not known"):
        assert_all_work_is_split(model, normal(16, 32), normal(32, 32), True, jax.random.key(0))


def test_an_op_without_a_rule_is_replicated_and_reported():
    def model(x):
        return jnp.linalg.cholesky(x @ x.T + 9 * jnp.eye(16)) @ x

    with pytest.warns(tz.TenzrWarning, match="no rule to split lapack_spotrf"):
        sharded = assert_all_work_is_split(model, normal(16, 32), unsplit_flops=16**3 // 3)
    assert "lapack_spotrf" in tz.extract_plan(sharded).comment


def test_pinned_rules_stay_and_the_rest_follows():
    rule = tz.Rule(scope="block_1/up", op="dot_general", spec=["model", "data"])
    pinned = plan({"params/0/up": [None, ("model", "data")]}, values=[rule], comment="Ours.")
    sharded = assert_all_work_is_split(mlp, *mlp_inputs(), pinned=pinned)
    found = tz.extract_plan(sharded)
    assert (found.values[0], found.comment.split("\n")[0]) == (rule, "Ours.")
    assert specs(sharded.arguments)["params/0/up"] == tz.P(None, ("model", "data"))
    assert specs(sharded.arguments)["params/0/down"] == tz.P(("model", "data"), None)


def test_what_is_pinned_alike_is_planned_as_one():
    pinned = plan({"params/1/**": {"like": "params/0/**"}})
    found = specs(assert_all_work_is_split(mlp, *mlp_inputs(), pinned=pinned).arguments)
    assert found["params/1/up"] == found["params/0/up"] != tz.P(None, None)


def test_state_leaves_as_it_came_without_donation():
    def step(params, x):
        grads = jax.grad(lambda p: jnp.square(mlp(p, x)).sum())(params)
        return jax.tree.map(lambda p, g: p - g, params, grads)

    sharded = assert_all_work_is_split(step, mlp_inputs()[0], normal(256, 8))
    assert [slot.spec for slot in sharded.results] == [slot.spec for slot in sharded.arguments[:4]]


def test_a_number_of_devices():
    # No dimension takes all of 6 devices, so the mesh needs two axes.
    sharded = assert_all_work_is_split(jnp.matmul, normal(4, 5), normal(5, 9), mesh=6)
    assert sharded.mesh.shape == [2, 3]
    assert tz.autoshard(wide_mlp(65536, 256), 8).mesh.shape == [8]
    assert tz.autoshard(mlp_export(), 1).mesh.size == 1


def test_a_sharded_source_is_planned_anew():
    before = tz.shard(mlp_export(), tz.Plan({"old": 2}, {"x": ["old"]}))
    with pytest.warns(tz.TenzrWarning, match="own shardings are replaced"):
        found = tz.autoshard(before, MESH, hardware=EAGER)
    assert found.args == tz.autoshard(mlp_export(), MESH, hardware=EAGER).args
    assert_close(tz.shard(before, found)(*mlp_inputs()), mlp(*mlp_inputs()))


def test_a_shard_map_keeps_its_layout():
    def model(x, w):
        local = jax.shard_map(
            jnp.sin,
            mesh=MESH.to_jax(),
            in_specs=jax.P("data", "model"),
            out_specs=jax.P("data", "model"),
        )
        return local(x @ w) @ w

    with pytest.warns(tz.TenzrWarning, match="own shardings"):
        assert assert_all_work_is_split(model, normal(16, 32), normal(32, 32), mesh=8).mesh == MESH


def test_a_sharding_group_is_planned_as_one():
    source = tz.loads("""func.func @main(%x: tensor<8x4xf32> loc("x"), %y: tensor<8x4xf32> loc("y"))
        -> (tensor<8x4xf32>, tensor<4x8xf32>) {
      %0 = stablehlo.sine %y : tensor<8x4xf32>
      sdy.sharding_group %x group_id=0 : tensor<8x4xf32>
      sdy.sharding_group %0 group_id=0 : tensor<8x4xf32>
      %1 = stablehlo.transpose %0, dims = [1, 0] : (tensor<8x4xf32>) -> tensor<4x8xf32>
      return %x, %1 : tensor<8x4xf32>, tensor<4x8xf32>
    }""")
    found = tz.autoshard(source, {"a": 4}, pinned=tz.Plan({"a": 4}, {"x": [None, "a"]}))
    report = tz.explain(tz.shard(source, found))
    assert (report.arguments[1].spec, report.wire_bytes) == (tz.P(None, "a"), 0)


def test_symbolic_sizes():
    params, _ = mlp_inputs()
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 8"), jnp.float32)
    exported = export(mlp, params, x)
    with pytest.warns(tz.TenzrWarning, match='"b" are taken as 64'):
        sharded = tz.shard(exported, tz.autoshard(exported, MESH, hardware=EAGER))
    assert_close(sharded(params, normal(16, 8)), mlp(params, normal(16, 8)))
    with pytest.raises(tz.TenzrError, match="--dim b="):
        tz.autoshard(exported, MESH, memory_limit="1GB")


def test_a_memory_limit_is_met_by_xla_or_refused():
    exported, mesh = wide_mlp(batch=65536, width=512), tz.Mesh([4], ["x"])

    def peak(found):
        devices = mesh.to_jax()
        return score.measure(
            score.compile_program(tz.shard(exported, found), devices), devices
        ).peak

    slow = tz.Hardware(bandwidth=1e6)  # so that the fastest plan splits nothing
    limit, lines = peak(tz.autoshard(exported, mesh, hardware=slow)) // 3, []
    assert peak(tz.autoshard(exported, mesh, limit, slow, progress=lines.append)) <= limit
    assert any("within the limit" in line for line in lines)
    with pytest.raises(
        tz.TenzrError, match=r"limit of 1.0 MiB .* least that one needs is \d+\.\d MiB"
    ):
        tz.autoshard(exported, mesh, hardware=tz.Hardware(memory=2**20))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mesh": 0}, "size"),
        ({"mesh": 4, "pinned": plan()}, "give the size of each"),
        ({"mesh": 4, "hardware": tz.Hardware(bandwidth={"x": 1})}, "size of each axis"),
        ({"mesh": MESH, "pinned": plan({"y": []})}, "matches no argument"),
        ({"mesh": MESH, "pinned": "tp.toml"}, "Plan.load"),
        ({"mesh": MESH, "memory_limit": -1}, "number of bytes"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(tz.TenzrError, match=message):
        tz.autoshard(mlp_export(), **options)


def test_the_command_gives_the_same_plan_each_time(tmp_path):
    tz.load(wide_mlp(4096, 4096)).save(tmp_path / "m.mlir")
    plan({"x": ["data"]}).save(tmp_path / "pins.toml")
    command = ("auto", "m.mlir", "--mesh", "model=2", "--plan", "pins.toml", "--flops", "1e13")
    first, second = (tenzr(*command, cwd=tmp_path, env={"PYTHONHASHSEED": seed}) for seed in "12")
    assert first.stdout == second.stdout
    assert "data=2,model=2" in first.stderr and "chosen" in first.stderr
    assert next(iter(tz.Plan.loads(first.stdout).args)) == "x"
    assert "--mesh 8" in tenzr("auto", "m.mlir", cwd=tmp_path).stderr


@pytest.mark.parametrize("name", ["pt_bert.mlir.bc", "searchless_chess_9m.mlir.bc"])
@pytest.mark.filterwarnings("ignore::tenzr_mlir.TenzrWarning")
@pytest.mark.slow
def test_modules_by_other_authors(name, public_models):
    source = tz.load(public_models / name)
    found = tz.autoshard(source, {"x": 4}, hardware=EAGER)
    assert tz.explain(tz.shard(source, found)).flops < 0.3 * tz.explain(source).flops
    assert len(found.args) + len(found.values) < 60


@pytest.mark.filterwarnings("ignore::tenzr_mlir.TenzrWarning")
def test_a_module_that_is_sharded_by_hand_throughout(public_models):
    found = tz.autoshard(
        public_models / "e2e_fsdp_tp_shardy.mlir", 8, "none", "h100", compiler="none"
    )
    assert found.mesh == tz.Mesh([2, 4], ["x", "y"])


def assert_costs_what_it_says(exported, mesh, hardware, pinned=None):
    found, intended_seconds = searched(exported, pinned or tz.Plan(mesh), hardware)
    report = tz.explain(tz.shard(exported, found), compiled=True, hardware=hardware)
    assert report.step_seconds == pytest.approx(intended_seconds, rel=0.01)
    return report


@pytest.mark.parametrize(
    "pinned",
    [pytest.param(None, marks=pytest.mark.slow), tz.Plan({"x": 4}, {"x": [None, "x"], "w": []})],
)
def test_what_a_loop_never_changes_is_paid_for_once(pinned):
    def model(x, w):
        return jax.lax.scan(lambda t, x: (t + jnp.tanh(x @ (w @ w)).sum(), None), 0.0, x)[0]

    exported = export(model, normal(16, 32, 256), normal(256, 256))
    hardware = tz.Hardware(1e11, 1e9)
    report = assert_costs_what_it_says(exported, {"x": 4}, hardware, pinned=pinned)
    by_rows = tz.shard(exported, tz.Plan({"x": 4}, {"x": [None, "x"], "w": []}))
    assert report.step_seconds <= tz.explain(by_rows, hardware=hardware).step_seconds


def test_narrow_elements_cost_the_planner_what_they_cost_explain():
    exported = export(lambda w: w.T.astype(jnp.float32), jax.ShapeDtypeStruct((64, 64), jnp.int4))
    pinned = tz.Plan({"x": 4}, {"w": ["x"]}, {"#0": []})
    report = assert_costs_what_it_says(exported, {"x": 4}, tz.Hardware(1e9, 1e3), pinned=pinned)
    assert report.arguments[0].nbytes == tz.load(exported).arguments[0].nbytes == 64 * 64 // 2


def test_heads_that_are_merged_again_are_not_gathered():
    def attention(qkv, x):
        q, k, v = (part.reshape(8, 16, 8, 64) for part in jnp.split(x @ qkv, 3, axis=-1))
        weights = jax.nn.softmax(jnp.einsum("bthk,bshk->bhts", q, k))
        return jnp.square(jnp.einsum("bhts,bshk->bthk", weights, v)).sum()

    exported = export(jax.grad(attention), normal(512, 1536), normal(8, 16, 512))
    report = assert_costs_what_it_says(exported, MESH, tz.Hardware(1e11, 1e10))
    # An all-to-all of each device's share of the projection, and one of its gradient.
    assert report.wire_bytes <= 2 * 16 * 1536 * 4


def test_an_iota_is_made_as_its_user_wants_it():
    exported = export(lambda x, w: jnp.argmax(x @ w, axis=-1), normal(8, 16), normal(16, 65536))
    pinned = plan({"w": [None, ("data", "model")]}, results={"result": [("data", "model")]})
    assert_costs_what_it_says(exported, MESH, tz.Hardware(1e9, 1e8), pinned=pinned)


@pytest.mark.parametrize("hardware", [EAGER, "h100"])
@pytest.mark.parametrize("function", [lambda x: x, lambda x: x[3::2]], ids=["identity", "slice"])
def test_a_program_of_a_few_bytes_and_no_flops_is_planned(function, hardware):
    x = jnp.arange(6.0)
    exported = export(function, x)
    found = tz.autoshard(exported, MESH, hardware=hardware, compiler="none")
    assert_close(tz.shard(exported, found)(x), function(x))
