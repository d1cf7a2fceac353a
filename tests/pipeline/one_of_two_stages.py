"""Trains one stage of a pipeline, and prints the losses. `test_numbers.py` starts two."""

import jax
from two_processes import join

join(devices=2)


def main():
    from staged_models import Decoder, staged, train, tz

    model, plan = Decoder(), staged({"stage": 2, "data": 2}, 4, 2, unmatched="replicate")
    step, inputs = tz.jit(model.step, plan), model.inputs()
    print(*train(step, *jax.device_put(inputs, step.program(*inputs).in_shardings())))


main()
