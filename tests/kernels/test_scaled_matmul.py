"""jax.nn.scaled_matmul. test_ffi.py checks the numbers of its splits with a real handler."""

import jax
import jax.numpy as jnp
import pytest
from support import custom_calls

import tenzr_mlir as tz

pytestmark = pytest.mark.filterwarnings("error::tenzr_mlir.TenzrWarning")


def scaled(batch, m, n, k, dtype="float8_e4m3fn", hardware="b200"):
    data = [jax.ShapeDtypeStruct((batch, rows, k), dtype) for rows in (m, n)]
    scales = [jax.ShapeDtypeStruct((batch, rows, k // 32), "float8_e8m0fnu") for rows in (m, n)]

    def matmul(lhs, rhs, lhs_scales, rhs_scales):
        return jax.nn.scaled_matmul(lhs, rhs, lhs_scales, rhs_scales, jnp.bfloat16)

    return tz.export(matmul, *data, *scales, hardware=hardware)


@pytest.mark.parametrize(
    ("args", "local", "collectives"),
    [
        ({"lhs": ["a", "b"]}, (1, 32, 256, 128), set()),
        ({"rhs": [None, "b"]}, (2, 128, 64, 128), set()),
        ({"*": [None, None, "b"]}, (2, 128, 256, 32), {"all-reduce"}),
        ({"lhs": [None, None, ["b", "a"]]}, (2, 128, 256, 32), {"all-gather", "all-reduce"}),
    ],
)
def test_the_call_is_the_one_that_jax_makes_for_a_shard(args, local, collectives):
    program = tz.shard(
        scaled(2, 128, 256, 128), tz.Plan({"a": 2, "b": 4}, args, {"**": []} if collectives else {})
    )
    assert custom_calls(program) == custom_calls(scaled(*local))
    report = tz.explain(program)
    assert {found.kind for found in report.collectives} == collectives
    assert report.flops == 2 * local[0] * local[1] * local[2] * local[3]


@pytest.mark.parametrize("mode", ["mxfp8", "nvfp4"])
def test_the_gradients_of_scaled_dot_general_are_split_too(mode):
    configs = [jax.nn.get_scaled_dot_general_config(mode, jnp.ones((), "float32"))] * 3

    def loss(w, x):
        y = jax.nn.scaled_dot_general(x, w, (((1,), (0,)), ((), ())), configs=configs)
        return jnp.tanh(y).sum()

    shapes = (jax.ShapeDtypeStruct(shape, "float32") for shape in ((128, 256), (1024, 128)))
    source = tz.export(jax.grad(loss, (0, 1)), *shapes, hardware="b200")
    report = tz.explain(tz.shard(source, tz.Plan({"data": 8}, {"x": ["data"], "w": []})))
    assert report.flops == 3 * 2 * 1024 * 128 * 256 // 8
    assert [found.kind for found in report.collectives] == ["all-reduce"]


@pytest.mark.parametrize(
    ("preset", "dtype", "teraflops"),
    [
        ("b200", "float8_e4m3fn", 4500 * 0.65),
        ("b200", "float4_e2m1fn", 9000 * 0.65),
        ("h100", "float8_e4m3fn", 989 * 0.72),  # it has no unit for scaled blocks
    ],
)
def test_its_rate(preset, dtype, teraflops):
    report = tz.explain(scaled(1, *[16384] * 3, dtype, preset), hardware=preset)
    assert report.flops / report.step_seconds == pytest.approx(teraflops * 1e12, 0.01)
