"""What a preset's real devices and their client say about themselves when JAX is asked."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tenzr_mlir.cost.hardware import Hardware, platform_of
from tenzr_mlir.xla.gpu_targets import TARGETS

CUDA_VERSION, CUDNN_VERSION, CUSOLVER_VERSION = 13000, 91300, 12000
"""New enough for every feature that JAX checks for. cuDNN 9.13 brought `score_mod`."""

_DEVICE_KINDS = {
    "a100-40gb": "NVIDIA A100-SXM4-40GB",
    "a100": "NVIDIA A100-SXM4-80GB",
    "h100": "NVIDIA H100 80GB HBM3",
    "h200": "NVIDIA H200",
    "b200": "NVIDIA B200",
    "b300": "NVIDIA B300 SXM6 AC",
    "gb200": "NVIDIA GB200",
    "gb300": "NVIDIA GB300",
    "mi300x": "AMD Instinct MI300X",
    "tpu-v5e": "TPU v5 lite",
    "tpu-v5p": "TPU v5",
    "tpu-v6e": "TPU v6 lite",
    "tpu7x": "TPU7x",
}


class Answers(NamedTuple):
    backend_names: tuple[str, ...]
    """The names by which `jax.devices` finds these devices."""
    client: dict[str, Any]
    """The attributes of the client."""
    device: dict[str, Any]
    """The attributes of each device."""
    device_methods: dict[str, Callable[[Any], Any]]


def answers_for(hardware: Hardware) -> Answers:
    """The hardware must be a preset."""
    preset, backend = hardware.name, platform_of(hardware)
    details: dict[str, Any]
    if backend == "tpu":
        version, details = "TFRT TPU", {"num_cores": 2 if preset == "tpu-v5p" else 1}
    elif backend == "rocm":
        version = "rocm 70000000"
        details = {"compute_capability": "gfx942", "core_count": 304}
    else:
        (major, minor), cores = TARGETS[preset].compute_capability, TARGETS[preset].multiprocessors
        version = f"cuda {CUDA_VERSION}"
        details = {"compute_capability": f"{major}.{minor}", "core_count": cores}
    platform = "tpu" if backend == "tpu" else "gpu"
    return Answers(
        backend_names=(platform, backend),
        client={"platform": platform, "platform_version": f"PJRT C API\n{version}"},
        device={"platform": platform, "device_kind": _DEVICE_KINDS[preset], **details},
        device_methods={
            "memory_stats": lambda _: {"bytes_limit": hardware.memory, "bytes_in_use": 0},
            "__repr__": lambda device: f"{backend.title()}Device(id={device.id})",
            "__str__": lambda device: (
                f"TPU_{device.id}" if backend == "tpu" else f"{backend}:{device.id}"
            ),
        },
    )
