import os
import subprocess
import sys
from pathlib import Path

import flax_fsdp
import jax
import mixture_of_experts
import numpy as np
import pipelined
import pytest
from support import ROOT, assert_layout

import tenzr_mlir as tz


@pytest.mark.slow
def test_the_fsdp_loss_curve_follows_the_unsharded_one():
    sharded = flax_fsdp.sharded_step()
    params, losses = flax_fsdp.train(sharded)
    np.testing.assert_allclose(losses, flax_fsdp.train(jax.jit(flax_fsdp.step))[1], rtol=1e-3)
    assert losses[-1] < losses[0] / 1.5
    assert_layout(params["params"]["Dense_0"]["kernel"], None, "data", mesh=sharded.mesh)
    assert_layout(params["params"]["Dense_3"]["kernel"], "data", mesh=sharded.mesh)
    assert_layout(params["params"]["Dense_0"]["bias"], mesh=sharded.mesh)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::tenzr_mlir.TenzrWarning")
def test_the_mixture_of_experts_learns_as_it_does_on_one_device():
    losses = mixture_of_experts.train(mixture_of_experts.sharded_step(), steps=8)
    expected = mixture_of_experts.train(jax.jit(mixture_of_experts.step), steps=8)
    np.testing.assert_allclose(losses, expected, rtol=1e-3)
    assert losses[-1] < losses[0] / 1.5


@pytest.mark.slow
def test_the_pipelined_loss_curve_follows_the_unsharded_one():
    whole, in_stages = pipelined.main(steps=3)
    np.testing.assert_allclose(in_stages, whole, rtol=1e-3)
    assert whole[-1] < whole[0]


@pytest.mark.slow
def test_from_eight_devices_to_four(tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    script = ROOT / "examples" / "retarget.sh"
    subprocess.run(["bash", script], cwd=tmp_path, env={**os.environ, "PATH": path}, check=True)
    assert tz.load(tmp_path / "four.jaxexport").to_exported().nr_devices == 4


@pytest.mark.slow
def test_nnx_fine_tuning_resumes_from_its_checkpoint_with_the_unsharded_losses(tmp_path):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    import nnx_finetune as example

    _, share, sharded = example.main(tmp_path, steps=2)
    model = example.Model(nnx.Rngs(0))
    whole = example.train(nnx.jit(example.train_step), model, example.new_optimizer(model), 4)
    np.testing.assert_allclose(sharded, whole, rtol=1e-3)
    assert whole[-1] < whole[0] / 1.5 and share < 0.3


@pytest.mark.network
def test_distilgpt2_writes_the_same_text():
    import distilgpt2

    whole, sharded, share = distilgpt2.main()
    assert sharded == whole and whole.startswith(f"{distilgpt2.PROMPT} to ")
    assert 0.25 <= share < 0.26


@pytest.mark.network
def test_fine_tuning_under_the_planners_plan_has_the_unsharded_losses():
    import finetune

    _, share, whole, sharded = finetune.main(steps=2)
    np.testing.assert_allclose(sharded, whole, rtol=1e-3)
    assert whole[1] < whole[0] < 6 and share < 0.6
