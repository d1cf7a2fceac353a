"""The compiler options that `auto` writes into a plan, so that its figures hold on the cluster."""

import os
import re
from collections.abc import Iterator

from tenzr_mlir.cost.hardware import Hardware, platform_of
from tenzr_mlir.ir.xla_client import accepts_option
from tenzr_mlir.model.compiler_options import LATENCY_HIDING, TRITON_GEMM, OptionValue
from tenzr_mlir.xla.backend import Backend

# The model of time assumes that collectives overlap. On a real GPU, XLA would time each Triton
# matmul against cuBLAS, so its choice and the memory that follows could not be foreseen here.
_FOR_NVIDIA = {LATENCY_HIDING: True, TRITON_GEMM: False}
_GPU_FLAG = re.compile(r"--(xla_gpu_\w+|xla_disable_hlo_passes)(?:=(\S*))?")


def planned_options(hardware: Hardware, backend: Backend | None) -> dict[str, OptionValue]:
    """The GPU's compiler also obeys XLA_FLAGS, which the cluster may lack, so those are added."""
    if platform_of(hardware) != "cuda":
        return {}
    is_compiled = backend is not None and backend.platform == "cuda"
    return {**_FOR_NVIDIA, **dict(_gpu_flags() if is_compiled else ())}


def _gpu_flags() -> Iterator[tuple[str, OptionValue]]:
    """Leaves out paths and dumps, which concern this machine, and flags that are no options."""
    for flag in _GPU_FLAG.finditer(os.environ.get("XLA_FLAGS", "")):
        name, text = flag[1], "true" if flag[2] is None else flag[2].strip("\"'")
        value = _typed(name, text)
        if os.sep not in text and "dump" not in name and accepts_option(name, value):
            yield name, value


def _typed(name: str, text: str) -> OptionValue:
    if text.lower() in ("true", "false") or name in _FOR_NVIDIA:  # a switch may also be 1 or 0
        return text.lower() in ("true", "1")
    return int(text) if re.fullmatch(r"-?\d+", text) else text
