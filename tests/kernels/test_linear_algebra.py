"""Solvers, factorizations, FFTs and calls on other streams count, in the estimate and compiled."""

import jax
import jax.numpy as jnp
import pytest
from graphs import f32
from jax.experimental.compute_on import compute_on
from jax.scipy.linalg import lu_factor, solve_triangular

import tenzr_mlir as tz

BATCH, N = 4, 48
MATRICES = f32(BATCH, N, N)
ROUTINES = {  # with the textbook flops for one matrix
    "triangular solve": (lambda a: solve_triangular(a, a[..., :8]), N * N * 8),
    "cholesky": (jnp.linalg.cholesky, N**3 / 3),
    "complex cholesky": (lambda a: jnp.linalg.cholesky(a * 1j), 4 * N**3 / 3),
    "lu": (lu_factor, 2 * N**3 / 3),
    "qr": (lambda a: jnp.linalg.qr(a, mode="r"), 4 * N**3 / 3),
    "eigh": (jnp.linalg.eigh, 9 * N**3),
    "svd": (jnp.linalg.svd, 26 * N**3),
}


def in_halves(function, *shapes, hardware):
    source = tz.export(function, *shapes, hardware=hardware)
    return tz.shard(source, tz.Plan({"x": 2}, {"#0": ["x"]}))


@pytest.mark.parametrize("hardware", [None, "h100"])
@pytest.mark.parametrize("name", ROUTINES)
def test_a_routine_has_its_flops_and_is_split_by_its_batch(name, hardware):
    function, flops = ROUTINES[name]
    report = tz.explain(in_halves(function, MATRICES, hardware=hardware), hardware=hardware)
    assert (report.flops, report.wire_bytes, report.findings) == (flops * BATCH / 2, 0, ())


def all_routines(a):
    return [function(a + n) for n, (function, _) in enumerate(ROUTINES.values())]


@pytest.mark.parametrize("hardware", [None, pytest.param("h100", marks=pytest.mark.cuda)])
def test_a_compile_counts_the_same(hardware):
    report = tz.explain(
        in_halves(all_routines, MATRICES, hardware=hardware), True, hardware=hardware
    )
    assert report.flops == sum(flops for _, flops in ROUTINES.values()) * BATCH / 2


def test_the_cpus_loops_for_a_tpus_solvers_are_not_counted_in_their_place():
    names = ("triangular solve", "cholesky", "qr", "eigh")
    program = in_halves(lambda a: [ROUTINES[n][0](a) for n in names], MATRICES, hardware="tpu-v5p")
    report = tz.explain(program, True, hardware="tpu-v5p")
    assert report.flops == sum(ROUTINES[name][1] for name in names) * BATCH / 2


def test_an_fft_has_the_flops_and_the_traffic_that_the_compile_has():
    program = in_halves(lambda x: jnp.fft.fft(x * 1j), f32(BATCH, 32), hardware=None)
    estimate, compiled = tz.explain(program), tz.explain(program, compiled=True)
    rows = BATCH if compiled.wire_bytes else BATCH / 2  # jaxlib 0.10 gathers the batch
    assert estimate.flops == compiled.flops == rows * 5 * 32 * 5
    assert estimate.wire_bytes == compiled.wire_bytes


@pytest.mark.cuda
def test_a_compiled_step_has_the_time_of_other_streams_and_of_stand_ins():
    inner = jax.jit(lambda x, w: (x.T @ x) @ w)
    if jax.__version_info__ < (0, 11):
        on_stream = compute_on("gpu_stream:1")(inner)
    else:
        space = jax.memory.Space.Device
        on_stream = compute_on(inner, compute_type="gpu_stream:1", out_memory_spaces=space)

    def model(x, w):
        return on_stream(x, w), jax.ffi.ffi_call("slow", x)(x)

    x = jax.ShapeDtypeStruct((8192, 8192), "bfloat16")
    source = tz.export(model, x, x, hardware="h100", kernels="slow")
    table = {"target": "slow", "dims": "m n -> m n", "split": ["m"], "flops": "2 m n n"}
    program = tz.shard(source, tz.Plan({"x": 2}, {"x": ["x"], "w": []}, kernels=[table]))
    estimate, compiled = (tz.explain(program, flag, hardware="h100") for flag in (False, True))
    assert compiled.flops == estimate.flops and compiled.wire_bytes == estimate.wire_bytes > 0
    assert compiled.compute_seconds == pytest.approx(estimate.compute_seconds, 0.1)
