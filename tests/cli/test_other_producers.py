"""Every command takes the same modules, whoever wrote them."""

from pathlib import Path

import numpy as np
import pytest
from support import assert_close, normal

import tenzr_mlir as tz

T = "tensor<8x8xf32>"
X, W = normal(8, 8), normal(8, 8, seed=1)
DOT = f"stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : ({T}, {T}) -> {T}"
DENSE = f'dense<"0x{W.tobytes().hex()}"> : {T}'


def module(constant=f"stablehlo.constant {DENSE}", body=f"%0 = {DOT}", result=T, after=""):
    return f"""func.func @main(%x: {T} loc("x")) -> {result} {{
      %w = {constant}
      {body}
      return %0 : {result}
    }} {after}"""


def resources(data):
    return f'{{-# dialect_resources: {{ builtin: {{ w: "0x40000000{data.hex()}" }} }} #-}}'


MODULES = {
    "arith": module(f"arith.constant {DENSE}"),
    "resource": module(f"arith.constant dense_resource<w> : {T}", after=resources(W.tobytes())),
    "mhlo": module(f"mhlo.constant {DENSE}", f'%0 = "mhlo.dot"(%x, %w) : ({T}, {T}) -> {T}'),
    "private entry, and a declaration": module(after=f"func.func private @unused({T})").replace(
        "func.func @main", "func.func private @main"
    ),
    "tuples": module(
        body=f"""%y = {DOT}
          %pair = stablehlo.tuple %x, %y : tuple<{T}, {T}>
          %second = stablehlo.get_tuple_element %pair[1] : (tuple<{T}, {T}>) -> {T}
          %0 = stablehlo.tuple %second : tuple<{T}>""",
        result=f"tuple<{T}>",
    ),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("kind", MODULES)
def test_a_module_is_planned_saved_lifted_and_run(kind):
    source = tz.loads(MODULES[kind])
    sharded = tz.shard(source, tz.Plan({"d": 4}, {"x": ["d"]}, unmatched="propagate"))
    assert tz.explain(sharded).flops == 2 * 8**3 / 4
    assert tz.extract_plan(sharded.to_gspmd().to_bytes()).mesh.size == 4
    sharded.save("m.jaxexport")
    assert_close(tz.load(sharded.to_exported())(X), X @ W)
    assert_close(tz.lift_constants(source, 256)[1], {"constants/0": W})


@pytest.mark.parametrize(("type", "dtype"), [("i1", bool), ("bf16", "bfloat16"), ("ui8", "uint8")])
def test_a_resource_keeps_its_values(type, dtype):
    values, tensor = (np.arange(300) % 3).astype(dtype), f"tensor<300x{type}>"
    program = tz.loads(f"""func.func @main() -> {tensor} {{
      %0 = stablehlo.constant dense_resource<w> : {tensor}
      return %0 : {tensor}
    }} {resources(values.tobytes())}""")
    assert_close(program(), values)


def test_every_command_refuses_an_op_that_xla_does_not_take(command):
    Path("m.mlir").write_text(module(body=f"%0 = arith.addf %x, %w : {T}"))
    tz.Plan({"d": 4}, {"x": ["d"]}).save("p.toml")
    for line in (
        *("ls", "explain", "run", "plan", "shard --plan p.toml", "check --plan p.toml"),
        *("auto --mesh 4", "convert --to shardy", "lift -o o.mlir --weights w"),
    ):
        finished = command(f"{line} m.mlir")
        assert finished.status == 2 and "not StableHLO: arith.addf" in finished.stderr, line
    with pytest.raises(tz.TenzrError, match="not StableHLO: arith.addf"):
        tz.explain("m.mlir")
