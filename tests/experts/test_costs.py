"""What ragged dots and their collectives cost."""

import jax
import jax.numpy as jnp
import pytest
from support import slow

import tenzr_mlir as tz

ROWS, WIDTH, HIDDEN, EXPERTS = 65536, 1024, 512, 16
MATMUL = 2 * ROWS * WIDTH * HIDDEN


def bf16(*shape):
    return jax.ShapeDtypeStruct(shape, "bfloat16")


def one_dot(hardware):
    shapes = (
        bf16(ROWS, WIDTH),
        bf16(EXPERTS, WIDTH, HIDDEN),
        jax.ShapeDtypeStruct((EXPERTS,), "int32"),
    )
    return tz.export(jax.lax.ragged_dot, *shapes, hardware=hardware)


def test_a_gpu_multiplies_densely_until_a_plan_is_applied():
    source = one_dot("h100")
    dense = tz.explain(source, hardware="h100")
    assert dense.flops == EXPERTS * MATMUL
    assert [finding.kind for finding in dense.findings] == ["dense-ragged-dot"]
    grouped = tz.explain(tz.shard(source, tz.Plan({"x": 1})), hardware="h100")
    assert MATMUL < grouped.flops <= 1.25 * MATMUL
    assert grouped.memory.peak < dense.memory.peak / 3 and not grouped.findings


def test_a_tpu_multiplies_each_row_once():
    program = tz.shard(one_dot("tpu-v5e"), tz.Plan({"x": 1}))
    report = tz.explain(program, hardware="tpu-v5e")
    assert [(kernel.name, kernel.flops) for kernel in report.kernels] == [("ragged_dot", MATMUL)]


@pytest.mark.cuda
@pytest.mark.parametrize("is_grouped", [slow(False), True])
def test_the_estimate_is_what_the_gpu_compiler_makes(is_grouped):
    source = tz.shard(one_dot("h100"), tz.Plan({"x": 1})) if is_grouped else one_dot("h100")
    estimate, compiled = (tz.explain(source, each, hardware="h100") for each in (False, True))
    assert estimate.flops == compiled.flops
    assert estimate.memory.peak == pytest.approx(compiled.memory.peak, rel=0.2)
    assert estimate.step_seconds == pytest.approx(compiled.step_seconds, rel=0.15)


def test_a_buffer_for_the_worst_routing_costs_memory_and_no_time():
    mesh = jax.sharding.AbstractMesh((8,), ("e",), (jax.sharding.AxisType.Auto,))

    @jax.shard_map(mesh=mesh, in_specs=jax.P("e"), out_specs=jax.P("e"), check_vma=False)
    def exchange(x, w, sizes):
        def send(rows, room):
            return jax.lax.ragged_all_to_all(rows, room, *[sizes] * 4, axis_name="e")

        arrived = send(x, jnp.zeros((ROWS, WIDTH), x.dtype))
        return send(jax.lax.ragged_dot(arrived, w, sizes[:2]), jnp.zeros((len(x), HIDDEN), x.dtype))

    shapes = bf16(ROWS, WIDTH), bf16(EXPERTS, WIDTH, HIDDEN), jax.ShapeDtypeStruct((64,), "int32")
    report = tz.explain(tz.export(exchange, *shapes, hardware="tpu-v5e"), hardware="tpu-v5e")
    sent = sorted(collective.wire_bytes for collective in report.collectives)
    assert sent == [ROWS // 8 * width * 2 * 7 // 8 for width in (HIDDEN, WIDTH)]
    assert report.flops == MATMUL // 8
    assert report.memory.temporaries >= ROWS * WIDTH * 2
    assert "balanced routing" in repr(report)
