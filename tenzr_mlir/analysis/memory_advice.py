"""What fills a device's memory, and the ways to free some in this program."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from tenzr_mlir.analysis.schema import Explanation, FinalSharding, on_device
from tenzr_mlir.cost.chips import DEVICE_MEMORY
from tenzr_mlir.cost.hardware import PRESETS, preset_of
from tenzr_mlir.cost.margin import Margin
from tenzr_mlir.cost.memory import with_margin
from tenzr_mlir.graph.graph import OpGraph, Value
from tenzr_mlir.model.scopes import Stage
from tenzr_mlir.model.types import describe_bytes
from tenzr_mlir.structure.roles import Role
from tenzr_mlir.structure.structure import Structure
from tenzr_mlir.support.errors import quote

MORE_DEVICES = "Use more devices"
_NOTABLE = 0.05  # of the peak; advice that frees less is given only if that is enough
_LARGEST_FRACTION = 0.95  # of a GPU's memory; NCCL and the CUDA runtime need the rest
_NAMED_PARTS = 3


def memory_contents(report: Explanation, by_role: Counter[str]) -> Iterator[str]:
    """Yields a line for each part of the peak, the largest first. Their members add up to them."""
    memory, arguments = report.memory, Counter[str]()
    # A pytree's top level says what an array is for: params, the optimizer's state, a cache.
    roots = {argument.path.split("/")[0] for argument in report.arguments}
    for argument in on_device(report.arguments):
        depth = 1 if len(roots) >= _NAMED_PARTS else 2
        arguments[quote("/".join(argument.path.split("/")[:depth]))] += argument.bytes_per_device
    largest = dict(arguments.most_common(_NAMED_PARTS))
    largest["others"] = memory.arguments - sum(largest.values())
    # A compile says only how much there is, so the estimate's shares are scaled to that.
    scale = memory.temporaries / (by_role.total() or 1)
    about = " about" if report.mode == "compiled" else ""
    roles = {role + about: round(size * scale) for role, size in by_role.most_common()}
    parts = [
        (memory.arguments, "arguments", largest),
        (memory.temporaries, "temporaries", roles),
        (memory.outputs - memory.aliased, "results that reuse no argument", {}),
    ]
    for size, name, members in sorted(parts, key=lambda part: -part[0]):
        named = ", ".join(f"{member} {describe_bytes(n)}" for member, n in members.items() if n > 0)
        if size:
            yield f"{describe_bytes(size)} of {name}" + (f" ({named})" if named else "")


def time_for_memory(
    report: Explanation, structure: Structure, at_peak: Mapping[Value | None, int], limit: int
) -> dict[str, str]:
    """Returns a sentence for each of "remat", "head" and "offload" that would lower the peak."""
    peak = report.memory.peak
    notable = min(peak * _NOTABLE, peak - limit) if peak > limit else peak * _NOTABLE
    saved = (row for account in report.remat if not account.obstacle for row in account.saved)
    recomputable = sum(row.bytes or 0 for row in saved if row.seconds is not None)
    logits = sum(at_peak.get(value, 0) for head in structure.heads for value in head.values)
    roles = structure.roles.of_arguments.items()
    state = [
        value for value, role in roles if role is Role.OPTIMIZER_STATE and not value.is_on_host
    ]
    state_bytes = sum(map(Value.local_bytes, state))
    advice = {
        "remat": (
            recomputable,
            'A [remat] table with save = "none" frees up to {} of activations, as jax.checkpoint '
            "around each layer would.",
        ),
        "head": (logits, "A [head] table with more chunks frees most of the logits' {}."),
        "offload": (
            state_bytes,
            'As a last resort, memory_kind = "pinned_host" in its rule moves the optimizer\'s {} '
            "to the host.",
        ),
    }
    return {
        name: text.format(describe_bytes(nbytes))
        for name, (nbytes, text) in advice.items()
        if nbytes and nbytes >= notable
    }


def ways_to_fit(report: Explanation, graph: OpGraph, limit: int, margin: Margin) -> Iterator[str]:
    """Yields a sentence for each change outside the plan that would bring the peak nearer."""
    memory = with_margin(report.memory, margin)
    notable = min(memory.peak * _NOTABLE, memory.peak - limit)
    preset = preset_of(report.hardware)
    fraction = preset and _fraction_needed(preset, memory.peak, limit)
    if preset and fraction:
        allowed = int(DEVICE_MEMORY[preset] * fraction)
        yield (
            f"Let JAX use more of each GPU: run with XLA_CLIENT_MEM_FRACTION={fraction}, "
            f"and give --memory-limit {allowed // 10**6}MB."
        )
    freed = _donatable_bytes(report)
    if freed >= notable:
        yield (
            "Export with donate_argnums for the arguments that the results replace, which frees "
            f"up to {describe_bytes(freed)}."
        )
    stored = sum(argument.nbytes for argument in on_device(report.arguments) if argument.used)
    resident = stored / (report.mesh.size if report.mesh else 1)  # if all were split evenly
    if resident <= limit and report.memory.temporaries >= notable:
        stages = {op.site.stack.stage for op in graph.ops if op.site}
        has_table = any(not account.obstacle for account in report.remat)
        if Stage.BACKWARD in stages and Stage.RECOMPUTED not in stages and not has_table:
            yield "Export with jax.checkpoint around each layer, to keep fewer activations."
        yield "Export with a smaller batch, which needs fewer temporaries."
    if resident > limit > 0:
        yield f"{MORE_DEVICES}: the arguments alone need at least {math.ceil(stored / limit):,}."


def _fraction_needed(preset: str, peak: int, limit: int) -> float | None:
    """Returns the share of a GPU that the peak needs, if JAX's default is all that forbids it."""
    if preset not in DEVICE_MEMORY or limit != PRESETS[preset].memory:
        return None
    fraction = math.ceil(100 * peak / DEVICE_MEMORY[preset] + 0.01) / 100
    return fraction if fraction <= _LARGEST_FRACTION else None


def _donatable_bytes(report: Explanation) -> int:
    """Returns the bytes of the results that have an argument of their type, but not its buffer."""

    def types(tensors: Iterable[FinalSharding]) -> Counter[tuple[object, ...]]:
        return Counter((tensor.shape, tensor.dtype) for tensor in on_device(tensors))

    donated = types(argument for argument in report.arguments if argument.donated)
    kept = types(
        argument for argument in report.arguments if argument.used and not argument.donated
    )
    donatable = (types(report.results) - donated) & kept
    sizes = {(result.shape, result.dtype): result.bytes_per_device for result in report.results}
    return sum(size * donatable[type] for type, size in sizes.items())
