"""Running one case under several plans, and comparing each device's numbers."""

import warnings

import jax
import numpy as np

import tenzr_mlir as tz

# So slow at arithmetic that the planner splits even these small programs.
SLOW_HARDWARE = tz.Hardware(1e8, 1e9)
PLANS = {
    "random": lambda case: case.plan,
    "arguments": lambda case: tz.Plan(case.plan.mesh, case.plan.args),
    "planner": lambda case: tz.autoshard(case.exported, case.plan.mesh, hardware=SLOW_HARDWARE),
}
# Faults that no guard prevents, by the messages of their errors. docs/limits.md has each.
UNGUARDED = {
    "XLA would abort on this program": "coprime axes",
    "is incompatible with mesh_shape": "uneven open result",
    "JAX has no sub-axes in a signature": "uneven open argument",
}


def unguarded_fault(failure):
    """Returns the name of the known fault that a failure shows, or None."""
    return next((name for message, name in UNGUARDED.items() if message in failure), None)


def unsharded_result(case):
    return np.asarray(jax.jit(case.exported.call)(*case.inputs))


def difference(case, plan_name, expected):
    """Describes how the result under one of `PLANS` is wrong, or returns None if it is right."""
    with warnings.catch_warnings(action="ignore", category=tz.TenzrWarning):
        result = tz.shard(case.exported, PLANS[plan_name](case))(*case.inputs)
    if (result.shape, result.dtype) != (expected.shape, expected.dtype):
        return f"the result is {result.dtype}{list(result.shape)}"
    wanted = expected.astype(np.complex128)
    scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
    bound = 0 if expected.dtype.kind in "biu" else case.tolerance * scale
    for shard in result.addressable_shards:
        got = np.asarray(shard.data).astype(np.complex128)
        is_right = np.isclose(got, wanted[shard.index], rtol=0, atol=bound, equal_nan=True)
        if not is_right.all():
            error = np.abs(got - wanted[shard.index]).max()
            return (
                f"{np.sum(~is_right)} of {is_right.size} elements on device {shard.device.id} "
                f"are wrong, by up to {error:.3g} where the largest is {scale:.3g}"
            )
    return None
