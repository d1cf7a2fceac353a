"""Trains on half of a batch through `tz.jit`, and prints the losses. `test_jit.py` starts two."""

import jax
from two_processes import join

index = join(devices=4)


def main():
    from test_jit import STEP_PLAN, X, mlp_inputs, step, train, tz

    sharded, (params, _) = tz.jit(step, STEP_PLAN, donate_argnums=0), mlp_inputs()
    of_params, of_batch = sharded.program(params, X).in_shardings()
    batch = jax.make_array_from_process_local_data(of_batch, X[4 * index : 4 * index + 4])
    print(*train(sharded, jax.device_put(params, of_params), batch)[1])


main()
