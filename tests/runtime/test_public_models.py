import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, assert_layout, compile_raw, count_ops, plan

import tenzr_mlir as tz
from tenzr_mlir.model.types import MLIR_DTYPES

NUMPY_DTYPES = {mlir: numpy for numpy, mlir in MLIR_DTYPES.items()}


def inputs_for(program):
    random = np.random.default_rng(0)

    def one(tensor):
        is_float = "f" in tensor.dtype
        values = (
            random.normal(0, 0.05, tensor.shape)
            if is_float
            else random.integers(2, size=tensor.shape)
        )
        return np.asarray(values, jnp.dtype(NUMPY_DTYPES[tensor.dtype]))

    return [one(tensor) for tensor in program.arguments]


def test_chess(public_models):
    program = tz.load(public_models / "searchless_chess_9m.mlir.bc")
    rule = tz.Rule(
        scope="**/multi_head_dot_product_attention*/linear",
        op="dot_general",
        spec=["?", "?", "model"],
    )
    sharded = tz.shard(
        program, plan({"params/**/linear*/w": [None, "model"]}, {"*": [..., "model"]}, [rule])
    )
    inputs = inputs_for(program)
    assert count_ops(sharded) == 8 + 1  # one guards the slice that shifts the tokens
    assert_close(sharded(*inputs), program(*inputs), tolerance=1e-4)
    assert_layout(sharded(*inputs), None, None, "model")
    assert not [v.scope for v in program.values if v.scope.count("layer_norm") > 1]


@pytest.mark.slow
def test_bert(public_models):
    program = tz.load(public_models / "pt_bert.mlir.bc")
    wide = [each.path for each in program.arguments if each.shape == (3072, 768)]
    rules = [
        tz.Rule(op="dot_general", consumes=path, spec=[..., "model"], count=1) for path in wide
    ]
    sharded = tz.shard(
        program, plan(dict.fromkeys(wide, ("model",)), {"#0": [..., "model"]}, rules)
    )
    inputs = inputs_for(program)
    results = sharded(*inputs)
    assert len(wide) == 12
    assert_close(results, program(*inputs), tolerance=1e-4)
    assert_layout(results[0], None, None, "model")


@pytest.mark.parametrize("name", ["sdy_mlp", "sdy_llama_attn_prefill"])
def test_the_authors_plan_carries_over_to_the_unsharded_twin(public_models, name):
    manual = tz.load(public_models / f"{name}_manual.mlir")
    read = tz.extract_plan(manual).with_mesh({"_axis_0": 8})
    for source in (manual, public_models / f"{name}_auto.mlir"):
        sharded = tz.shard(source, read)
        assert [each.spec for each in sharded.arguments] == [each.spec for each in manual.arguments]
        assert list(
            compile_raw(sharded, 8).get_parameter_shardings()[0].tile_assignment_dimensions
        ) == [1, 8]
        assert sharded.to_exported().nr_devices == 8


def test_a_module_with_a_manual_computation(public_models):
    program = tz.load(public_models / "e2e_fsdp_tp_shardy.mlir")
    sharded = tz.shard(program, tz.Plan(program.mesh, {"#0": [("y", "x")]}))
    inputs = inputs_for(program)
    assert_close(sharded(*inputs), program(*inputs))
    with pytest.raises(tz.TenzrError, match="manual computation .* cannot move"):
        tz.shard(program, plan(existing="replace"))
