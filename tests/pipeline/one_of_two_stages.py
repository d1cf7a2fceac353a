"""Trains one stage of a pipeline, and prints the losses. `test_numbers.py` starts two."""

import sys
from pathlib import Path

import jax

sys.path.insert(0, str(Path(__file__).parents[1]))
address, index = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
    address, 2, index, cluster_detection_method="deactivate", coordinator_bind_address=address
)


def main():
    from staged_models import Decoder, staged, train, tz

    model, plan = Decoder(), staged({"stage": 2, "data": 2}, 4, 2, unmatched="replicate")
    step, inputs = tz.jit(model.step, plan), model.inputs()
    print(*train(step, *jax.device_put(inputs, step.program(*inputs).in_shardings())))


main()
