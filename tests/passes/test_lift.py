import jax
import jax.numpy as jnp
import numpy as np
import pytest
from against_source import compile_export
from support import MESH, assert_close, assert_layout, export, normal, plan

import tenzr_mlir as tz

X, W = normal(8, 512), normal(512, 512)


def test_shard_warns_and_lifting_cures_it():
    exported = export(jax.named_scope("dense")(lambda x: x @ W + 1), X)
    with pytest.warns(tz.TenzrWarning, match=r"1 large constant \(1.0 MiB\).*tenzr lift"):
        assert len(tz.shard(exported, plan({"x": ["data"]})).arguments) == 1
    lifted, weights = tz.lift_constants(exported)
    assert [each.path for each in lifted.arguments] == ["x", *weights] == ["x", "constants/dense/0"]
    sharded = tz.shard(lifted, plan({"constants/**": [None, "model"], "x": []}))
    stored = tz.load(sharded.to_exported().serialize())
    assert_close(stored(X, weights), X @ W + 1)
    assert_layout(stored(X, weights), None, "model")
    memory = compile_export(stored.to_exported(), MESH.to_jax(), X, weights).memory_analysis()
    assert memory.argument_size_in_bytes == X.nbytes + W.nbytes // 4


def test_constants_in_callees_and_loops_with_keywords_and_symbols():
    tables = [normal(8, 8, seed=seed) for seed in range(12)]
    inner = jax.jit(lambda x: x @ tables[0])

    def model(unused, x, *, scale):
        x = jax.lax.fori_loop(0, 2, lambda _, x: inner(x) @ tables[1], x)
        return inner(x) @ sum(map(jnp.sin, tables[1:])) * scale

    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 8"), jnp.float32)
    lifted, weights = tz.lift_constants(export(model, X, batch, scale=normal(8)), min_bytes=256)
    assert len(weights) == 12
    assert [each.path for each in lifted.arguments] == ["unused", "x", *weights, "scale"]
    assert not any(
        value.op.endswith("constant") and value.shape == (8, 8) for value in lifted.values
    )
    sharded = tz.shard(lifted, plan({"constants/*": ["model"]}))
    x = normal(6, 8)
    assert_close(sharded(X, x, weights, scale=normal(8)), model(X, x, scale=normal(8)))


@pytest.mark.parametrize("dtype", ["bfloat16", "complex64", "bool", "int8", "float8_e4m3fn"])
def test_values_keep_their_type(dtype):
    table = np.asarray(jnp.asarray(np.arange(64).reshape(8, 8) % 3, dtype))
    program = tz.loads(tz.load(export(lambda i: jnp.asarray(table)[i], jnp.arange(4))).to_text())
    lifted, weights = tz.lift_constants(program, min_bytes=64)
    assert_close(list(weights.values()), [table])
    assert_close(lifted(jnp.arange(4), weights), table[:4])


def test_small_and_repeated_values_stay():
    program = tz.load(export(lambda x: x @ np.ones_like(W) + normal(512), X))
    assert tz.lift_constants(program) == (program, {})


def test_elided_weights_become_arguments():
    program = tz.loads("""func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
      %0 = stablehlo.constant dense_resource<__elided__> : tensor<8xf32>
      %1 = stablehlo.constant dense_resource<__elided__> : tensor<8xf32>
      %2 = stablehlo.add %x, %0 : tensor<8xf32>
      %3 = stablehlo.multiply %2, %1 : tensor<8xf32>
      return %3 : tensor<8xf32>
    }""")
    sharded = tz.shard(program, plan({"#0": ["model"]}))
    assert sharded.to_text().count("__elided__") == 2
    with pytest.raises(tz.TenzrError, match="elided.*tenzr lift"):
        sharded.to_exported()
    with pytest.warns(tz.TenzrWarning, match="no values: constants/0, constants/1"):
        lifted, weights = tz.lift_constants(sharded)
    assert weights == {}
    x = normal(8)
    assert_close(lifted(x, x + 1, x + 2), (x + x + 1) * (x + 2))


def test_a_resource_that_has_its_values_is_never_lost():
    program = tz.loads("""func.func @main() -> (tensor<2xf32>, tensor<2xf32>) {
      %0 = stablehlo.constant dense_resource<here> : tensor<2xf32>
      %1 = stablehlo.constant dense_resource<stripped> : tensor<2xf32>
      return %0, %1 : tensor<2xf32>, tensor<2xf32>
    } {-# dialect_resources: { builtin: { here: "0x040000000000803F00000040" } } #-}""")
    with pytest.warns(tz.TenzrWarning, match="1 elided constant"):
        lifted, weights = tz.lift_constants(program, min_bytes=1)
    assert len(lifted.arguments) == 2
    assert [values.tolist() for values in weights.values()] == [[1.0, 2.0]]
