"""Local routing gives the source's results, and a sort whose order matters stays."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from expert_models import (
    SPELLINGS,
    Mixture,
    assert_same_results,
    export_for,
    padded,
    sorted_lengths,
)
from support import assert_close, normal, slow

import tenzr_mlir as tz

pytestmark = pytest.mark.filterwarnings("error")  # a sort that stays is a warning
DATA_PARALLEL = tz.Plan({"x": 8}, {"x": ["x"]})
ROWS = 96
_FORMS = list(itertools.product([False, True], [False, True], ["cuda", "cpu"]))


def _cases():
    """Each spelling has one form in the default run, and one more that is slow."""
    for number, spelling in enumerate(SPELLINGS):
        yield (spelling, *_FORMS[number])
        yield slow(spelling, *_FORMS[-1 - number])


@pytest.mark.parametrize(("spelling", "scanned", "remat", "platform"), list(_cases()))
def test_each_device_sorts_its_own_tokens(spelling, scanned, remat, platform):
    model = Mixture(spelling, scanned, remat, balancing="batch", layers=1 + scanned)
    program = tz.shard(model.export(platform), DATA_PARALLEL)
    assert sorted_lengths(program) == {ROWS // 8}
    assert_same_results(program, model)


def test_no_token_leaves_its_device():
    program = tz.shard(Mixture(remat=True).export("cuda"), DATA_PARALLEL)
    report = tz.explain(program, hardware="h100")
    assert {collective.kind for collective in report.collectives} == {"all-reduce"}
    assert not report.kernels


@pytest.mark.slow
def test_an_export_for_several_platforms():
    model = Mixture(SPELLINGS[2])
    program = tz.shard(model.export("cpu", "cuda", "tpu"), DATA_PARALLEL)
    assert sorted_lengths(program) == {ROWS // 8}
    assert_same_results(program, model)


@pytest.mark.slow
def test_a_scan_that_unrolls():
    model = Mixture(layers=4, unroll=2, scale=2)
    source = model.export("cuda")
    program = tz.shard(source, tz.Plan({"x": 8}, {"x": ["x"]}, activations={"batch": "x"}))
    assert sorted_lengths(program) == {ROWS // 8}
    assert_same_results(program, model)


@pytest.mark.parametrize(
    ("model", "platform"),
    [(Mixture(padded, scanned=False, layers=1), "cpu"), slow(Mixture(padded, remat=True), "cuda")],
)
def test_rows_that_are_padded_to_tiles(model, platform):
    program = tz.shard(model.export(platform), DATA_PARALLEL)
    assert sorted_lengths(program) == {ROWS // 8}
    assert_same_results(program, model)


X, W = normal(32, 4), normal(4, 4, 6)
EXPERTS = np.random.default_rng(0).integers(4, size=32, dtype="int32")


def layer(x, w, experts, between=lambda rows: rows, count=jnp.bincount, unsorts=True):
    order = jnp.argsort(experts)
    rows = between(jax.lax.ragged_dot(x[order], w, count(experts, length=4)))
    return rows[jnp.argsort(order)] if unsorts else rows


def test_experts_that_do_not_exist_are_treated_as_in_the_source():
    """Padding is often sent past the last expert. `bincount` gives negative ones to the first."""

    def step(x, w, experts):
        def between(rows):
            is_routed = jnp.arange(32)[:, None] < jnp.bincount(experts, length=4).sum()
            return jnp.cos(rows) + is_routed

        return jax.value_and_grad(lambda w: layer(x, w, experts, between).sum())(w)

    program = tz.shard(export_for(["cuda"], step, X, W, EXPERTS), DATA_PARALLEL)
    for experts in (EXPERTS * 2, EXPERTS - 2, EXPERTS + 4):
        assert_close(program(X, W, experts), step(X, W, experts))


ORDER_MATTERS = {
    "add at the top level at .* is not known to treat each": {
        "between": lambda rows: rows + jnp.arange(32.0)[:, None]
    },
    "reverse .* is not known to treat each": {"between": lambda rows: rows[::-1]},
    "returns rows in their sorted order": {"unsorts": False},
    "group sizes are not known to count the keys": {
        "count": lambda experts, length: jnp.minimum(jnp.bincount(experts, length=length), 6)
    },
    "number may be negative": {
        "count": lambda experts, length: jax.nn.one_hot(experts, length, dtype="int32").sum(0)
    },
    "not known to count the keys of a sort": {
        "count": lambda experts, length: jnp.bincount(3 - experts, length=length)
    },
}


@pytest.mark.parametrize("reason", ORDER_MATTERS)
def test_a_sort_whose_order_matters_stays(reason):
    def step(x, w, experts):
        return layer(x, w, experts, **ORDER_MATTERS[reason])

    with pytest.warns(UserWarning, match=reason):
        program = tz.shard(export_for(["cuda"], step, X, W, EXPERTS), DATA_PARALLEL)
    assert 32 in sorted_lengths(program)
    assert_close(program(X, W, EXPERTS - 1), step(X, W, EXPERTS - 1))
    report = tz.explain(program, hardware="h100")
    assert "global-routing" in {finding.kind for finding in report.findings}
    assert not report.kernels  # the ragged dot is still a grouped matmul


def test_the_output_keeps_its_plan_and_takes_no_other():
    program = tz.shard(export_for(["cuda"], layer, X, W, EXPERTS), DATA_PARALLEL)
    assert tz.extract_plan(program).args == DATA_PARALLEL.args
    with pytest.warns(UserWarning, match="already follows"):
        assert tz.shard(program, DATA_PARALLEL).to_text() == program.to_text()
    with pytest.raises(tz.TenzrError, match="mixture of experts .* start from the source"):
        tz.shard(program, tz.Plan({"x": 8}, {"x": [None]}))


def test_a_shard_map_in_the_source_gets_the_grouped_matmul():
    mesh = jax.make_mesh((8,), ("x",), (jax.sharding.AxisType.Auto,))
    rows = jax.P("x")
    step = jax.shard_map(
        layer, mesh=mesh, in_specs=(rows, jax.P(), rows), out_specs=rows, check_vma=False
    )
    program = tz.shard(export_for(["cuda"], step, X, W, EXPERTS), tz.Plan({"x": 8}))
    assert not tz.explain(program, hardware="h100").kernels
    assert_close(program(X, W, EXPERTS), layer(X, W, EXPERTS))


@pytest.mark.slow
def test_the_gradient_of_a_jitted_layer():
    def loss(w, function):
        return jnp.square(function(X, w, EXPERTS)).sum()

    sharded = tz.jit(lambda x, w, experts: layer(x, w, experts), DATA_PARALLEL)
    assert_close(jax.grad(loss)(W, sharded), jax.grad(loss)(W, layer))
