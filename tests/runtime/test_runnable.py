"""What happens to a sharded program between the file and XLA."""

import dataclasses

import jax
import jax.numpy as jnp
import jaxlib.version
import numpy as np
import pytest
from jax import lax
from support import assert_close, export, normal

import tenzr_mlir as tz
from tenzr_mlir.ir.serialization import read_module, to_portable
from tenzr_mlir.passes import Normalize

JAXLIB = tuple(jaxlib.version.__version_info__)


def without_guards(exported, mesh):
    """Returns a sharded export as a release that knew no fault would have written it."""
    module = read_module(exported.mlir_module_serialized)
    Normalize(axes=mesh).run(module)
    assert "tenzr.guard" not in str(module)
    vjp = (lambda _: without_guards(exported.vjp(), mesh)) if exported.has_vjp() else None
    return dataclasses.replace(exported, mlir_module_serialized=to_portable(module), _get_vjp=vjp)


@pytest.mark.parametrize("suffix", [".jaxexport", ".mlirbc", ".mlir"])
def test_a_stored_artifact_gets_the_guards_that_it_lacks(tmp_path, suffix):
    x, plan = np.array([1, 2, np.nan, 4], "float32"), tz.Plan({"a": 2}, {"x": ["a"]})
    old = without_guards(tz.shard(export(lambda x: x.max(), x), plan).to_exported(), plan.mesh)
    tz.load(old).save(path := tmp_path / f"old{suffix}")
    stored = tz.load(path)
    assert "tenzr.guard" not in stored.to_text()
    assert np.isnan(stored(x))
    assert "lost_nan" in stored.to_exported().mlir_module()


def test_a_stored_vjp_gets_them_too(tmp_path):
    def total(function, y):
        return (function(y) ** 2).sum()

    def every_other(y):
        return lax.slice(y, (0, 0), (15, 6), (2, 1))

    y, plan = normal(18, 6), tz.Plan({"a": 2}, {"y": ["a"]}, {"**": []})
    old = without_guards(tz.shard(export(every_other, y), plan).to_exported(), plan.mesh)
    (path := tmp_path / "old.jaxexport").write_bytes(old.serialize(vjp_order=1))
    assert_close(jax.grad(total, 1)(tz.load(path), y), jax.grad(total, 1)(every_other, y))
    assert "interior_pad" in tz.load(path).to_exported().vjp().mlir_module()


@pytest.mark.filterwarnings("ignore::tenzr_mlir.TenzrWarning")
def test_a_stored_artifact_with_partial_sums_runs_on_any_jaxlib():
    x = normal(4, 4)
    partial_sums = tz.Rule(op="dot_general", spec=tz.P(None, None, unreduced={"a"}))
    plan = tz.Plan({"a": 2}, {"x": [None, "a"], "w": ["a"]}, {"**": []}, [partial_sums])
    sharded = tz.shard(export(lambda x, w: x @ w * 2, x, x), plan)
    stored = dataclasses.replace(sharded.to_exported(), mlir_module_serialized=sharded.to_bytes())
    assert "unreduced={" in stored.mlir_module()
    assert_close(tz.load(stored)(x, x), x @ x * 2)


def test_a_reshard_between_coprime_axes_is_right_or_refused():
    x = normal(6, 6)
    plan = tz.Plan(
        {"a": 2, "b": 3},
        {"x": [None, "b"]},
        {"**": []},
        [tz.Rule(op="sine", spec=[None, "b"]), tz.Rule(op="cosine", spec=[("b", "a"), None])],
    )
    sharded = tz.shard(export(lambda x: jnp.cos(jnp.sin(x)), x), plan)
    if JAXLIB < (0, 11):
        assert_close(sharded(x), np.cos(np.sin(x)))
    else:
        with pytest.raises(tz.TenzrError, match=r"XLA would abort.*split along \(b, a\)"):
            sharded(x)


def test_coprime_axes_on_one_dimension_run_if_xla_can():
    x = normal(6, 6)
    assert_close(tz.jit(jnp.sin, tz.Plan({"a": 2, "b": 3}, {"#0": [("a", "b")]}))(x), np.sin(x))


@pytest.mark.parametrize(
    ("function", "given", "needs_offsets"),
    [
        (lambda x: jnp.abs(x).max(), ["a"], False),
        (lambda x: lax.pad(x, np.int8(0), [(4, 0, 0)]), ["a"], True),
        (lambda x: jnp.abs(x).max(), [], True),
    ],
    ids=["elementwise", "pad", "reshard"],
)
def test_32_bit_offsets_into_a_long_dimension_are_refused(function, given, needs_offsets):
    exported = export(function, jax.ShapeDtypeStruct((2**33,), "int8"))
    rules = [tz.Rule(op="abs", spec=["a"], optional=True)]
    plan = tz.Plan({"a": 4}, {"x": given}, values=rules)
    if needs_offsets and JAXLIB < (0, 12, 1):
        with pytest.raises(tz.TenzrError, match="8,589,934,592 elements.*32-bit offsets"):
            tz.shard(exported, plan)
    else:
        assert tz.shard(exported, plan).mesh == plan.mesh
