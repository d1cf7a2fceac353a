import jax
import numpy as np

import tenzr_mlir as tz


def test_run_compiles_with_the_plans_options(command, tmp_path):
    exported = jax.export.export(jax.jit(lambda x, unused: x + 1))(*[np.ones(4, "float32")] * 2)

    def run_with(option):
        plan = tz.Plan({"d": 2}, {"x": ["d"]}, compiler_options={option: 1})
        tz.shard(exported, plan).save(path := tmp_path / "a.jaxexport")
        return command(f"run {path}")

    assert run_with("xla_gpu_an_option_of_a_later_release").status == 0
    assert "No such compile option: 'xla_nonsense'" in run_with("xla_nonsense").stderr
