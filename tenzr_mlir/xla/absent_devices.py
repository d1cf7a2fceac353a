"""Letting JAX trace and lower for a device that is not there.

Models pick their kernels by asking `jax.default_backend()` or `jax.devices()[0].device_kind`, and
there is no public way to answer for another machine. All such questions end at an attribute of a
device or of its client, however the function was imported. So during an export those attributes
give the preset's answers to the model, and the true ones to JAX's own machinery. The devices stay
real, and can still make a mesh or hold an array.

This is the only place that patches JAX's private parts, and it undoes every patch.
"""

import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import MethodType, SimpleNamespace
from typing import Any
from unittest import mock

import jax

from tenzr_mlir.cost.hardware import Hardware, platform_of, preset_of
from tenzr_mlir.support.errors import TenzrError
from tenzr_mlir.xla import device_answers
from tenzr_mlir.xla.device_answers import Answers, answers_for

_HARDWARE = jax.make_user_context(None)
"""The hardware that this thread traces for. It is in the key of each of JAX's cached traces."""
_PATCHING = threading.RLock()  # patches must be undone in the reverse order

_MACHINERY = ("jax._src.", "jaxlib.", "tenzr_mlir.")
# The parts of JAX that choose a kernel, as a model does.
_KERNEL_LIBRARIES = (
    "jax._src.cudnn.",
    "jax._src.pallas.",
    "jax._src.gpu_info",
    "jax._src.tpu_info",
)
# These only pass a question on.
_GO_BETWEENS = (__name__, "jax._src.xla_bridge")
_ACCELERATORS = ("gpu", "cuda", "rocm", "tpu")


@contextmanager
def tracing_for(hardware: Hardware) -> Iterator[None]:
    """Makes this thread's JAX answer as the hardware would, if that is a preset."""
    if preset_of(hardware) is None:
        yield
        return
    answers = answers_for(hardware)
    jax.devices()  # JAX must set up its real backends on true answers
    with _PATCHING, ExitStack() as stack:
        try:
            _answer_as_devices(answers, stack)
            _answer_as_backend(answers, stack)
            if platform_of(hardware) == "cuda":
                _answer_as_cuda_libraries(stack)
            _lower_to_bare_calls(stack)
        except (ImportError, AttributeError) as error:
            raise TenzrError(
                f"jax {jax.__version__} has changed the parts that let it trace for an absent "
                f"device ({error}). Upgrade tenzr-mlir, or use jax.export."
            ) from error
        stack.enter_context(_HARDWARE(hardware))
        if jax.sharding.get_abstract_mesh().empty:
            stack.enter_context(jax.sharding.use_abstract_mesh(_mesh_without_axes(answers.device)))
        yield


def _is_model_asking() -> bool:
    if _HARDWARE.value is None:  # another thread is exporting
        return False
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__") in _GO_BETWEENS:
        frame = frame.f_back
    module = str(frame.f_globals.get("__name__"))
    return module.startswith(_KERNEL_LIBRARIES) or not module.startswith(_MACHINERY)


class _Attribute:
    """A descriptor that gives the model an answer, and others what the class had before."""

    def __init__(self, owner: type, name: str, answer: Callable[[Any], Any]) -> None:
        self._name, self._answer = name, answer
        self._original = inspect.getattr_static(owner, name, None)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is not None and _is_model_asking():
            return self._answer(instance)
        if self._original is None:
            raise AttributeError(self._name)
        return self._original.__get__(instance, owner)

    def __set__(self, instance: Any, value: Any) -> None:
        self._original.__set__(instance, value)


def _answer_as_devices(answers: Answers, stack: ExitStack) -> None:
    def patch(owner: type, name: str, answer: Callable[[Any], Any]) -> None:
        attribute = _Attribute(owner, name, answer)
        stack.enter_context(mock.patch.object(owner, name, attribute, create=True))

    # A shard_map's mesh describes the devices that it was made of, which may be CPUs.
    abstract = {**answers.device, "num_cores": _cores(answers.device)}
    owners = {
        jax.Device: answers.device,
        type(jax.devices()[0].client): answers.client,
        jax.sharding.AbstractDevice: abstract,
    }
    for owner, attributes in owners.items():
        for name, value in attributes.items():
            patch(owner, name, lambda _, value=value: value)  # type: ignore[misc]
    for name, method in answers.device_methods.items():
        patch(jax.Device, name, lambda device, method=method: MethodType(method, device))  # type: ignore[misc]


def _answer_as_backend(answers: Answers, stack: ExitStack) -> None:
    """Lets `jax.devices("gpu")` succeed for a GPU's preset, and fail for a TPU's."""
    from jax._src import xla_bridge

    find = xla_bridge._get_backend_uncached

    def find_for_model(platform: Any = None) -> Any:
        if platform not in _ACCELERATORS or not _is_model_asking():
            return find(platform)
        if platform not in answers.backend_names:
            raise RuntimeError(f"Unknown backend {platform}: the export is for another platform.")
        return find(None)

    def forget_backends() -> None:
        for lookup in (xla_bridge.get_backend, xla_bridge.local_devices, xla_bridge.process_count):
            lookup.cache_clear()

    forget_backends()
    stack.callback(forget_backends)
    stack.enter_context(mock.patch.object(xla_bridge, "_get_backend_uncached", find_for_model))


def _answer_as_cuda_libraries(stack: ExitStack) -> None:
    """Each module of JAX that checks a library's version has its own name for the extension."""
    from jax._src import lib

    versions = SimpleNamespace(
        cuda_runtime_get_version=lambda: device_answers.CUDA_VERSION,
        cudnn_get_version=lambda: device_answers.CUDNN_VERSION,
        cusolver_get_version=lambda: device_answers.CUSOLVER_VERSION,
    )
    for name, module in list(sys.modules.items()):
        # A module that is first imported during the export would keep what `lib` then has.
        if name.startswith("jax.") and module is not lib and "cuda_versions" in vars(module):
            stack.enter_context(mock.patch.object(module, "cuda_versions", versions))


def _lower_to_bare_calls(stack: ExitStack) -> None:
    """JAX wraps attention and scaled matmuls in a custom_partitioning, which needs real devices."""
    from jax._src import dispatch
    from jax._src.cudnn import fused_attention_stablehlo as attention
    from jax._src.cudnn import scaled_matmul_stablehlo as scaled
    from jax._src.interpreters import mlir

    names = [f"_dot_product_attention_{k}{side}_p" for k in ("", "fp8_") for side in ("fwd", "bwd")]
    homes = {**dict.fromkeys(names, attention), "_scaled_matmul_p": scaled}
    wrappers = [getattr(module, f"{name}_wrapper") for name, module in homes.items()]
    primitives = {*wrappers, *(getattr(module, name) for name, module in homes.items())}
    others = dispatch.prim_requires_devices_during_lowering - primitives
    stack.enter_context(
        mock.patch.object(dispatch, "prim_requires_devices_during_lowering", others)
    )
    for wrapper in wrappers:
        stack.callback(mlir._lowerings.__setitem__, wrapper, mlir._lowerings[wrapper])
        mlir.register_lowering(wrapper, mlir.lower_fun(wrapper.impl, multiple_results=True))


def _cores(device: Mapping[str, Any]) -> int:
    return int(device.get("num_cores") or device["core_count"])


def _mesh_without_axes(device: Mapping[str, Any]) -> jax.sharding.AbstractMesh:
    abstract = jax.sharding.AbstractDevice(
        device["device_kind"], _cores(device), device["platform"]
    )
    return jax.sharding.AbstractMesh((), (), abstract_device=abstract)
