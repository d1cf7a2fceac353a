import re

import jax
import jax.numpy as jnp
import pytest
from support import assert_close, export, normal

import tenzr_mlir as tz

OPTIONS = {"hardware": tz.Hardware(flops=1e9, bandwidth=1e9), "compiler": "none"}
INPUTS = {"up": normal(8, 64), "down": normal(64, 8)}, normal(2048, 8), normal(2048, 8)


def make_step(normalize=lambda x: x):
    def step(params, x, y):
        def loss(p):
            return jnp.square(jnp.tanh(normalize(x @ p["up"])) @ p["down"] - y).mean()

        return jax.tree.map(lambda w, g: w - g, params, jax.grad(loss)(params))

    return step


def test_a_step_gets_microbatches_only_if_it_needs_them():
    exported = export(make_step(), *INPUTS)
    assert tz.autoshard(exported, {"x": 4}, "1MiB", **OPTIONS).microbatches is None
    found = tz.autoshard(exported, {"x": 4}, "100KiB", **OPTIONS)
    count, sharded = found.microbatches.count, tz.shard(exported, found)
    assert "microbatches of {x,y}, which were inferred" in found.comment
    assert_close(sharded(*INPUTS), make_step()(*INPUTS), 1e-4)
    fewer = tz.Plan(found.mesh, found.args, microbatches=tz.Microbatches(count // 2, "{x,y}"))
    assert tz.explain(sharded).memory.peak <= 100 * 1024
    assert tz.explain(tz.shard(exported, fewer)).memory.peak > 100 * 1024
    with pytest.raises(tz.TenzrError, match="No plan was found"):
        tz.autoshard(exported, {"x": 4}, "100KiB", microbatches=1, **OPTIONS)


def test_in_microbatches_too_a_simple_plan_beats_a_searched_one_that_ties():
    def step(w, x, side):
        """Only the solver splits the small matmul, so its plan is faster by less than 1%."""
        gradient = jax.grad(lambda w: jnp.tanh(jnp.tanh(x @ w) @ w.T).mean())(w)
        return w - gradient, (side.T @ side).sum()

    exported, said = export(step, normal(8, 64), normal(2048, 8), normal(1, 64)), []
    hardware = tz.Hardware(flops=1e6, bandwidth=1e9, latency=0)
    options = {"compiler": "none", "progress": said.append}
    found = tz.autoshard(exported, {"x": 4}, "100KiB", hardware, **options)
    assert re.search(r"^searched, 8 microbatches .* a tie$", "\n".join(said), re.MULTILINE)
    assert (
        found.microbatches.count == 8 and "data parallel (data=4), 8 microbatches." in found.comment
    )


def test_a_model_that_is_in_microbatches_is_planned_anew():
    source = export(make_step(), *INPUTS)
    split = tz.shard(source, tz.Plan({"x": 4}, microbatches=tz.Microbatches(2, "{x,y}")))
    with pytest.warns(tz.TenzrWarning) as warned:
        assert tz.autoshard(split, {"x": 4}, **OPTIONS).microbatches is None
    assert any("ran in 2 microbatches" in str(warning.message) for warning in warned)
    keeping = tz.Plan({"x": 4}, existing="keep")
    assert tz.autoshard(split, 4, pinned=keeping, **OPTIONS).microbatches.count == 2
    assert tz.autoshard(split, 4, "100KiB", pinned=keeping, **OPTIONS).microbatches.count > 2
    unsplit = tz.autoshard(split, 4, pinned=keeping, microbatches=1, **OPTIONS)
    assert "tenzr.microbatch_op" not in tz.shard(split, unsplit).to_text()


def test_the_batchs_arguments_fold_into_one_pattern():
    def step(params, batch):
        return make_step()(params, batch["x"], batch["y"])

    params, x, y = INPUTS
    exported = export(step, params, {"x": x, "y": y})
    found = tz.autoshard(exported, {"x": 4}, microbatches=2, **OPTIONS)
    assert found.microbatches.args == "batch/{x,y}"


def test_a_count_that_leaves_fewer_rows_than_devices(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    params, x, y = INPUTS
    tz.load(export(make_step(), params, x[:8], y[:8])).save(tmp_path / "m.mlir")
    flags = "--mesh 4 --flops 1e6 --microbatches 4 --batch-args {x,y}"
    found = tz.Plan.loads(command("auto", "m.mlir", *flags.split()).stdout)
    assert found.microbatches == tz.Microbatches(4, "{x,y}") and "inferred" not in found.comment
    whole, split = (
        tz.explain(form) for form in (tmp_path / "m.mlir", tz.shard(tmp_path / "m.mlir", found))
    )
    assert split.flops * 4 == whole.flops


def test_the_least_memory_in_a_refusal_is_with_microbatches():
    exported = export(make_step(), *INPUTS)

    def least(**options):
        with pytest.raises(tz.TenzrError, match="No plan was found") as caught:
            tz.autoshard(exported, {"x": 4}, "8KiB", **OPTIONS, **options)
        figure = re.search(r"one needs is .*? \(([\d,]+) bytes\)", str(caught.value))[1]
        return int(figure.replace(",", "")), str(caught.value)

    (peak, message), (unsplit_peak, unsplit_message) = least(), least(microbatches=1)
    assert peak < unsplit_peak / 4
    assert ", 512 microbatches)" in message and "microbatches" not in unsplit_message
    assert tz.autoshard(exported, {"x": 4}, peak, **OPTIONS).microbatches.count > 1


def test_the_refusal_says_why_microbatches_do_not_help():
    exported = export(make_step(lambda h: h - h.mean(0)), *INPUTS)
    with pytest.raises(tz.TenzrError, match=r"(?s)No plan was found.*reduces over the batch"):
        tz.autoshard(exported, {"x": 4}, "100KiB", **OPTIONS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"microbatches": 0}, "positive integer"),
        ({"microbatches": 3}, "does not divide"),
        ({"batch_args": "z"}, "matches no argument"),
        (
            {"microbatches": 4, "pinned": tz.Plan({"x": 4}, microbatches={"count": 1})},
            "only one of the two",
        ),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(tz.TenzrError, match=message):
        tz.autoshard(export(make_step(), *INPUTS), {"x": 4}, **options)
