"""What `--inputs` holds reaches the model as it is meant, or is refused."""

import zipfile

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file
from support import assert_close, export, normal

import tenzr_mlir as tz

W, X = normal(4, 4), normal(2, 4)
CHECKPOINT = {"layers.0.attn.q.weight": W, "norm.weight": W[0]}
RUN = "run m.mlir --inputs params=w.safetensors --inputs x.npz -o y.npz"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_on(command):
    def model(params, x):
        return x @ params["layers.0.attn.q.weight"] * params["norm.weight"]

    def run(tensors, options=""):
        save_file(tensors, "w.safetensors")
        return command(f"{RUN} {options}")

    tz.load(export(model, CHECKPOINT, X)).save("m.mlir")
    np.savez("x.npz", x=X)
    return run


@pytest.mark.parametrize(
    "key",
    [
        "layers.0.attn.q.weight_scale_inv",
        "layers.0.attn.q.qzeros",
        "layers.0.attn.q.weight.absmax",
        "layers.0.attn.q.lora.a.weight",
        "layers.0.attn.k_scale",
        "layers.0.attn.q_norm.weight",
        "layers.lora_A.default.weight",
        "norm.bias",
        "norm_scale",
    ],
)
def test_a_spare_tensor_beside_a_used_one_is_refused_until_it_is_ignored(run_on, key):
    refused = run_on(CHECKPOINT | {key: X})
    assert refused.status == 2 and f'but not "params/{key}"' in refused.stderr
    advice = refused.stderr.split("--ignore ")[1].split()[0].strip('"')
    ignored = run_on(CHECKPOINT | {key: X}, f"--ignore {advice}")
    assert ignored.status == 0 and "warning" not in ignored.stderr
    assert_close(np.load("y.npz")["result"], X @ W * W[0])


def test_other_modules_are_left_out_unless_a_weight_is_quantized(run_on):
    others = dict.fromkeys(("head.weight", "layers.1.up", "layers.0.rotary.inv_freq", "step"), X)
    finished = run_on(CHECKPOINT | others)
    assert finished.status == 0 and "no use for 4 tensors" in finished.stderr
    quantized = {"norm.weight": W[0].astype(ml_dtypes.float8_e4m3fn), "scales.norm": X}
    assert 'but not "params/scales.norm"' in run_on(CHECKPOINT | quantized).stderr


def test_a_pattern_ignores_only_what_it_matches(run_on):
    spare = CHECKPOINT | {"norm.bias": X, "norm.scale": X}
    assert '"params/norm.scale"' in run_on(spare, "--ignore norm.bias").stderr
    assert run_on(spare, "--ignore params/norm.{bias,scale}").status == 0
    assert 'no spare tensor "norm.weight"' in run_on(spare, "--ignore norm.weight").stderr


def test_check_refuses_and_ignores_as_run_does(run_on, command):
    run_on(CHECKPOINT | {"norm.bias": X})
    line = "check m.mlir --against m.mlir --inputs params=w.safetensors"
    assert 'but not "params/norm.bias"' in command(line).stderr
    assert command(f"{line} --ignore **/bias").status == 0
    assert tz.check("m.mlir", "m.mlir", "params=w.safetensors", ignore="norm.bias").seeded == ("x",)
    with pytest.raises(tz.TenzrError, match="list of patterns, not True"):
        tz.check("m.mlir", "m.mlir", ignore=True)


def test_a_missing_argument_is_named_before_the_spare_tensors(run_on):
    spare = {f"layers.{n}.mlp.weight": X for n in range(100)} | {"norm.gamma": W[0]}
    first, second = run_on({"layers.0.attn.q.weight": W} | spare).stderr.splitlines()
    assert first == "error: The inputs lack 1 argument: params/norm.weight (f32[4])."
    assert '"params/norm.gamma", nor any for 100 other tensors' in second


def through(command, stored, dtype):
    """Runs the identity for `dtype` on an array that np.savez wrote."""
    like = jax.ShapeDtypeStruct(stored.shape, np.dtype(dtype))
    tz.load(export(lambda x: x.astype("float32"), like)).save("m.mlir")
    np.savez("x.npz", x=stored)
    return command("run m.mlir --inputs x.npz -o y.npz")


@pytest.mark.parametrize(
    ("stored", "taken", "values", "message"),
    [
        ("float8_e4m3fn", "float8_e4m3fnuz", [1, 2], "untyped bytes"),
        ("int4", "uint4", [-1, 2], "untyped bytes"),
        ("float8_e5m2", "float8_e5m2", [1, 2], "Use safetensors"),
        ("bfloat16", "float16", [1, 2], "untyped bytes"),
        ("float32", "float4_e2m1fn", [1, 8], "cannot hold"),
        ("float32", "float4_e2m1fn", [1, np.nan], "cannot hold"),
        ("float32", "float8_e4m3fn", [1, np.inf], "cannot hold"),
        ("float32", "float8_e4m3fn", [1, 0.3], "cannot hold"),
        ("float32", "float16", [1e-9, 3e-9], "cannot hold"),
        ("float32", "float16", [1, 1e5], "cannot hold"),
        ("int8", "int4", [1, 8], "cannot hold"),
        ("int64", "uint32", [1, -1], "cannot hold"),
    ],
)
def test_values_that_would_change_are_refused(command, stored, taken, values, message):
    finished = through(command, np.array(values).astype(stored), taken)
    assert finished.status == 2 and message in finished.stderr


@pytest.mark.parametrize(
    ("stored", "taken", "values"),
    [
        ("bfloat16", "bfloat16", [1.5, -3]),
        ("float32", "float8_e4m3fn", [0.125, -448]),
        (">f4", "float16", [1e-9, 2]),
        ("int8", "int4", [-8, 7]),
        ("float32", "float4_e2m1fn", [-6, 0.5]),
    ],
)
def test_values_that_fit_are_converted(command, stored, taken, values):
    assert through(command, np.array(values).astype(stored), taken).status == 0
    assert_close(np.load("y.npz")["result"], np.float32(values))


def test_an_archive_is_judged_by_its_headers(command):
    through(command, X, "float32")
    with zipfile.ZipFile("x.npz", "w") as archive, archive.open("other.npy", "w") as member:
        header = {"descr": "<f4", "fortran_order": False, "shape": (2**40,)}
        np.lib.format.write_array_header_1_0(member, header)
    assert "lack 1 argument: x" in command("run m.mlir --inputs x.npz").stderr
    with zipfile.ZipFile("x.npz", "w") as archive:
        archive.writestr("model/data.pkl", "")
    assert "PyTorch" in command("run m.mlir --inputs x.npz").stderr
