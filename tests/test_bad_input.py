"""Each of these would abort, hang or end in a traceback if it reached native code."""

import contextlib
import tracemalloc

import jax
import pytest
from support import assert_layout, mlp, mlp_export, mlp_inputs, normal, plan

import tenzr_mlir as tz

T = "tensor<8xf32>"
CALL = f"%0 = call @f(%x) : ({T}) -> {T}\n return %0 : {T}"


def function(name="main", body=f"return %x : {T}", attributes=""):
    return f"func.func @{name}(%x: {T} {attributes}) -> {T} {{\n{body}\n}}\n"


def calling(callee, times=1):
    calls = "".join(f"%{i} = call @{callee}(%x) : ({T}) -> {T}\n" for i in range(times))
    return f"{calls}return %0 : {T}"


def with_mesh(mesh, sharding="[{}]"):
    attributes = f"{{sdy.sharding = #sdy.sharding<@m, {sharding}>}}"
    return f"sdy.mesh @m = <{mesh}>\n" + function(attributes=attributes)


def chain(length, times):
    links = (function(f"f{i}", calling(f"f{i + 1}", times)) for i in range(length))
    return function(body=calling("f0")) + "".join(links) + function(f"f{length}")


PARTITIONED = f"""%0 = "stablehlo.collective_permute"(%x) {{
  source_target_pairs = dense<[[0, 1], [1, 0]]> : tensor<2x2xi64>}} : ({T}) -> {T}
return %0 : {T}"""
MODULES = {
    "empty": ("  \n", "empty"),
    "hlo": ("HloModule jit_f\n\nENTRY main {}", "HLO text"),
    "syntax": ("module {\n  func.func @main( {\n}", "line 2:"),
    "no function": ("module {}", "no function"),
    "no main": (function("a") + function("b"), "no @main"),
    "bodyless": (function(body=CALL) + f"func.func private @f({T}) -> {T}", "@f has no body"),
    "recursive": (function(body=CALL) + function("f", CALL), "recursive calls: @f -> @f"),
    "exponential": (chain(60, 2), "limits are"),
    "deep": (chain(300, 1), "limits are"),
    "zero size": (with_mesh('["a"=0]'), "size"),
    "negative size": (with_mesh('["a"=-2]'), "size"),
    "duplicate axes": (with_mesh('["a"=2, "a"=2]'), "twice|duplicate"),
    "device ids": (with_mesh('["a"=2], device_ids=[1, 1]'), "twice|device ids"),
    "overflow": (with_mesh('["a"=4294967296, "b"=4294967296]'), "at most"),
    "replicas": (
        f"module attributes {{mhlo.num_replicas = 2 : i32}} {{ {function()} }}",
        "replicas",
    ),
    "partitioned": (function(body=PARTITIONED), "already partitioned"),
    "aliases": (
        '#l0 = loc("a")\n'
        + "".join(f'#l{i + 1} = loc("a"(#l{i}))\n' for i in range(200_000))
        + function(attributes="loc(#l200000)"),
        "nests too deeply",
    ),
    "not UTF-8": (function(attributes='loc("\\FF")'), "not UTF-8"),
    "not UTF-8 result": (
        function().replace(f"-> {T}", f'-> ({T} {{jax.result_info = "\\FF"}})'),
        "not UTF-8",
    ),
    "nested brackets": ("module attributes {a.b = " + "[" * 100_000, "nest"),
}


@pytest.mark.parametrize("case", MODULES)
def test_bad_modules(case):
    text, message = MODULES[case]
    with pytest.raises(tz.TenzrError, match=message):
        tz.shard(text.encode(), plan(unmatched="propagate", existing="replace"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (function().replace("8x", "?x"), "dynamic shapes"),
        (function().replace(T, "!stablehlo.token"), "tokens"),
        (with_mesh('["a"=12]', '[{"a":(1)2}]'), "sub-axes"),
        (with_mesh('["a"=3]', '[{"a"}]'), "does not divide"),
    ],
)
def test_modules_that_load_but_cannot_go_to_jax(text, message):
    program = tz.loads(text)
    with pytest.raises(tz.TenzrError, match=message):
        program.to_exported()


MANUAL = f"""%0 = sdy.manual_computation(%x) in_shardings=[<@m, [{{}}]>]
  out_shardings=[<@m, [{{}}]>] manual_axes={{"a"}} (%y: {T}) {{
  %1 = func.call @f(%y) : ({T}) -> {T}
  sdy.return %1 : {T}
}} : ({T}) -> {T}
return %0 : {T}"""
CONSTRAINED = f'%0 = sdy.sharding_constraint %x <@m, [{{"a"}}]> : {T}\n return %0 : {T}'


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        (function(body=CONSTRAINED.replace('"a"', '"a":(1)2, "a":(3)2')), "cannot coexist"),
        (function(body=MANUAL) + function("f", CONSTRAINED), "where that axis is manual"),
    ],
)
def test_shardings_that_verify_but_abort_xla(functions, message):
    program = tz.loads(f'sdy.mesh @m = <["a"=6]>\n{functions}')
    with pytest.raises(tz.TenzrError, match=message):
        tz.shard(program, tz.Plan({"a": 6}))
    with pytest.raises(tz.TenzrError, match=message):
        program.to_exported()


def test_what_xla_cannot_compile():
    body = f"%0 = stablehlo.custom_call @unknown(%x) : ({T}) -> {T}\n return %0 : {T}"
    with pytest.raises(tz.TenzrError, match="XLA cannot compile"):
        tz.shard(tz.loads(function(body=body)), plan())(normal(8))


def test_a_real_pmap():
    with pytest.raises(tz.TenzrError, match="replicas"):
        tz.shard(jax.pmap(jax.numpy.sin).lower(normal(8)), plan(existing="replace"))


@pytest.mark.parametrize("kind", ["exported", "portable"])
def test_a_truncated_file(kind):
    exported = mlp_export()
    data = bytes(exported.serialize() if kind == "exported" else exported.mlir_module_serialized)
    whole = tz.load(data).to_text()
    refused = 0
    for length in range(0, len(data), 199):
        refused += 1
        with contextlib.suppress(tz.TenzrError):  # the very end is only padding
            assert tz.load(data[:length]).to_text() == whole
            refused -= 1
    assert refused >= len(data) // 199


def test_a_damaged_name_in_bytecode():
    with pytest.raises(tz.TenzrError, match="is damaged"):
        tz.load(mlp_export().mlir_module_serialized.replace(b"block_0", b"block\xff0"))


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("echo 'ImportError: no jaxlib' >&2; exit 1", "status 1: ImportError: no jaxlib"),
        ("kill -9 $$", "stopped from outside"),
        (None, "could not start"),
    ],
)
def test_a_first_reading_that_fails_for_another_cause(script, cause, tmp_path, monkeypatch):
    code = mlp_export().mlir_module_serialized
    if script:
        (tmp_path / "python").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "python").chmod(0o755)
    monkeypatch.setattr("sys.executable", str(tmp_path / "python"))
    with pytest.raises(tz.TenzrError, match=f"could not be checked.*{cause}"):
        tz.load(code)


@pytest.mark.parametrize("name", ["数据", "a\\b", "a'b", 'a"b', "a\nb"])
@pytest.mark.filterwarnings("ignore:Not every XLA can compile the axis name")
def test_an_odd_axis_name_stays_text_and_runs_or_is_refused(name):
    sharded = tz.shard(mlp_export(), tz.Plan({name: 2}, {"x": [name]}, {"*": [name]}))
    assert tz.extract_plan(tz.loads(sharded.to_text())).mesh.axis_names == [name]
    try:
        assert_layout(sharded(*mlp_inputs()), name, mesh=sharded.mesh)
    except tz.TenzrError as error:
        assert "cannot compile the axis name" in str(error)


def test_files_of_the_wrong_kind(tmp_path):
    (tmp_path / "saved_model.pb").write_bytes(b"\x08\x01\x12\xff")
    (tmp_path / "weights.npz").write_bytes(b"PK\x03\x04" + bytes(100))
    (tmp_path / "utf16.mlir").write_bytes(function().encode("utf-16"))
    (tmp_path / "folder").mkdir()
    for name, message in [
        ("", "SavedModel"),
        ("saved_model.pb", "SavedModel"),
        ("weights.npz", "weights.npz: is not MLIR"),
        ("utf16.mlir", "in UTF-8"),
        ("missing", "missing: cannot be read"),
        ("folder", "cannot be read"),
    ]:
        with pytest.raises(tz.TenzrError, match=message):
            tz.load(tmp_path / name)


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (b"\x10" + bytes(7) + b'{"w": {}}', "a safetensors file"),
        (b"PK\x03\x04", "zip archive"),
        (b"GGUF", "GGUF"),
        (b"\x80\x04\x95", "is not"),
        (b'"id","text"\n' * 10_000, "is not"),
        (b"module {", "is not"),
        (b"", "is not"),
    ],
    ids=lambda value: repr(value[:8]),
)
def test_a_large_file_of_the_wrong_kind_is_not_read(tmp_path, start, message):
    with (path := tmp_path / "large.json").open("wb") as file:
        file.write(start)
        file.truncate(2**27)
    source = tz.load(mlp_export())
    tracemalloc.start()
    try:
        for read in (tz.load, lambda path: tz.check(source, source, path)):
            with pytest.raises(tz.TenzrError, match=message):
                read(path)
        with pytest.raises(tz.TenzrError, match="larger than the limit"):
            tz.Plan.load(path)
        assert tracemalloc.get_traced_memory()[1] < 2**26
    finally:
        tracemalloc.stop()


def test_long_text_may_start_with_comments_and_aliases():
    for start in ("// note\n" * 20_000, '#loc = loc("a")\n' + " " * 2**17):
        assert len(tz.load((start + function()).encode()).arguments) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tz.load(mlp), "Export it first"),
        (lambda: tz.load(function()), "Use `loads`"),
        (lambda: tz.loads(b""), "Expected MLIR text"),
        (lambda: tz.shard(mlp_export(), "plan.toml"), "Plan.load"),
        (lambda: tz.passes.Shard(plan()).run(mlp_export()), "runs on an ir.Module"),
        (lambda: tz.passes.AlignBranches(mesh=tz.Mesh()), "The mesh's symbol"),
        (lambda: tz.passes.LiftConstants("1 MiX"), "min_bytes is a number of bytes"),
        (lambda: tz.lift_constants(mlp_export(), -1), "min_bytes"),
        (lambda: tz.check(mlp_export(), mlp_export(), dims={"b": 0}), "1 or more"),
        (lambda: tz.check(mlp_export(), mlp_export(), "missing.npz"), "read: No such file"),
    ],
)
def test_wrong_objects(call, message):
    with pytest.raises(tz.TenzrError, match=message):
        call()
