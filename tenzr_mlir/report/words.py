"""The wording of a report's figures, which the terminal and the HTML page share."""

import re
from collections import Counter

from tenzr_mlir.analysis.schema import Collective, Explanation, FinalSharding, HostMemory
from tenzr_mlir.cost.hardware import (
    DEFAULT,
    DEFAULT_AXIS,
    PRESETS,
    Hardware,
    bandwidth_by_axis,
    chip_of,
    counts_memory_time,
    given_rates,
    overlaps,
    platform_of,
)
from tenzr_mlir.cost.memory import Memory
from tenzr_mlir.model.tensors import DEVICE
from tenzr_mlir.model.types import describe_bytes
from tenzr_mlir.plan.match.conditions import short_op
from tenzr_mlir.sharding.mesh import Mesh, describe_mesh
from tenzr_mlir.support.errors import plural, some
from tenzr_mlir.support.grouping import grouped
from tenzr_mlir.xla.gpu import INSTALL_COMMAND

ROUTING = "times are for balanced routing, and the peak holds for any routing"
CREDIT_NOTE = "* An all-reduce whose result is only sliced, counted as a reduce-scatter."
NO_SCOPE = "(no scope)"
NO_LAYER = "(no layer)"


def describe_mode(report: Explanation) -> str:
    if report.mode == "estimate":
        return "the estimate"
    return f"XLA's compiled figures for the {(report.compiler or 'cpu').upper()}"


def compiler_note(report: Explanation) -> str:
    """Returns what a reader must know about compiled figures, if anything."""
    if report.mode == "estimate":
        return ""
    notes = []
    chip, platform = report.hardware.chip, platform_of(report.hardware)
    if report.compiler != "gpu" and platform != "cpu":
        notes.append(f"These are the CPU compiler's figures, and the {chip}'s can differ.")
        if platform == "cuda":
            notes.append(f"For the GPU's, run {INSTALL_COMMAND} and leave out --compiler cpu.")
        else:
            notes.append("For its memory, the estimate is the better guide.")
    if lacking := dict.fromkeys(call.name for call in report.kernels if call.is_estimated):
        notes.append(
            f"This compiler lacks {some(lacking, limit=3)}. The flops there are the estimate's, "
            "and the peak has the buffers of a stand-in."
        )
    return " ".join(notes)


def describe_work(report: Explanation) -> str:
    """Returns the flops, and says so if they lack those of some kernel."""
    if all(kernel.flops is not None for kernel in report.kernels):
        return describe_flops(report.flops)
    if report.flops:
        return f"{describe_flops(report.flops)} and unknown kernels"
    return "kernels of unknown flops"


def describe_kernels(report: Explanation) -> str:
    """Returns each kernel's calls and flops, the most work first."""
    most_work_first = sorted(report.kernels, key=lambda call: -(call.flops or 0))
    parts = []
    for name, calls in grouped(most_work_first, lambda call: call.name).items():
        known = [call.flops for call in calls if call.flops is not None]
        flops = describe_flops(sum(known)) if len(known) == len(calls) else "unknown flops"
        count = plural(sum(call.count for call in calls), "call")
        size = describe_bytes(sum(call.bytes for call in calls))
        parts.append(f"{name} ({count}, {flops}, {size})")
    return ", ".join(parts)


def time_parts(report: Explanation) -> dict[str, float]:
    """Returns the seconds that add up to a step, by their names."""
    parts = {"compute": report.compute_seconds, "wire": report.wire_seconds}
    if scopes := report.time_by_scope:
        parts = {
            "matmuls": sum(scope.matmul for scope in scopes),
            "memory-bound ops": sum(scope.memory_bound for scope in scopes),
            "exposed communication": report.wire_seconds,
        }
        if report.counts_memory_time is False:  # it is not known, so it is not shown as zero
            del parts["memory-bound ops"]
    copying = report.host and report.host.transfer_seconds
    return parts | ({"host": copying} if copying else {})


def describe_throughput(tokens: float | None, examples: float | None) -> str:
    """Takes the counts of one second, and returns "" if neither is known."""
    rates = {"tokens": tokens, "examples": None if examples == tokens else examples}
    return ", or ".join(f"{describe_rate(rate)} {noun}/s" for noun, rate in rates.items() if rate)


def describe_rate(rate: float) -> str:
    """Rounds to the three digits that a model of time can vouch for."""
    return f"{float(f'{rate:.3g}'):,.0f}" if rate >= 100 else f"{rate:.3g}"


def traffic_parts(report: Explanation) -> dict[str, int]:
    """Splits the wire bytes by the links that they take, if the hardware has nodes."""
    if report.network_bytes is None or not report.wire_bytes:
        return {}
    return {
        f"inside the {_node_noun(report.hardware)}": report.wire_bytes - report.network_bytes,
        "over the network": report.network_bytes,
    }


def _node_noun(hardware: Hardware) -> str:
    return "slice" if chip_of(hardware).platform == "tpu" else "node"


def bytes_by_role(report: Explanation) -> dict[str, int]:
    """Returns the estimate's temporaries at the peak, the largest role first."""
    totals = Counter[str]()
    for row in report.memory_by_layer:
        totals[row.role] += row.bytes
    return dict(totals.most_common())


def describe_host(host: HostMemory) -> str:
    seconds = host.transfer_seconds
    time = "an unknown time" if seconds is None else describe_seconds(seconds)
    return (
        f"{describe_bytes(host.peak)} = {describe_memory(host)}; "
        f"{describe_bytes(host.transfer_bytes)} is copied in {time}"
    )


def describe_memory(memory: Memory) -> str:
    return (
        f"arguments {describe_bytes(memory.arguments)} + outputs {describe_bytes(memory.outputs)} "
        f"- aliased {describe_bytes(memory.aliased)} "
        f"+ temporaries {describe_bytes(memory.temporaries)}"
    )


def describe_seconds(seconds: float) -> str:
    for unit, scale in (("s", 1), ("ms", 1e-3), ("us", 1e-6), ("ns", 1e-9)):
        if seconds >= scale:
            return f"{_significant(seconds / scale)} {unit}"
    return "<1 ns" if seconds else "0 s"


def describe_flops(flops: float) -> str:
    return _with_prefix(flops, "flop")


def describe_share(share: float) -> str:
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def describe_devices(mesh: Mesh | None) -> str:
    if mesh is None or not mesh.ndim:
        return "one device (not sharded)"
    return f"{describe_mesh(mesh)} ({plural(mesh.size, 'device')})"


def describe_hardware(hardware: Hardware) -> str:
    """Names the chip, the rates that the user gave, the nodes, and what the model leaves out."""
    text = hardware.name or hardware.chip or "hardware"
    if hardware.chip not in (None, text):
        text += f" ({hardware.chip})"
    if hardware.rates_only:
        text += " rates (the default)" if hardware == DEFAULT else " rates"
    if rates := _describe_rates(hardware):
        text += f" of {', '.join(rates)}"
    if hardware.node_size:
        chip, unit = chip_of(hardware), _node_noun(hardware)
        network = _with_prefix(chip.network_bandwidth, "B")
        text += f", up to {chip.node_size:,} to a {unit}, with {network}/s each between {unit}s"
    if not counts_memory_time(hardware):
        return f"{text}; memory time is not counted, and nothing overlaps"
    return text if overlaps(hardware) else f"{text}; nothing overlaps"


def _describe_rates(hardware: Hardware) -> list[str]:
    """A preset's own rates are many, so only those that the user gave are named."""
    flops, rates, latency = given_rates(hardware)
    preset = PRESETS.get(hardware.chip or "")
    if preset is None:
        rates, latency = bandwidth_by_axis(hardware), latency or None
    parts = [] if flops is None else [f"{describe_flops(flops)}/s"]
    for axis in sorted(rates, key=lambda axis: axis == DEFAULT_AXIS):
        where = f" on {axis}" if axis != DEFAULT_AXIS else " elsewhere" * (len(rates) > 1)
        parts.append(f"{_with_prefix(rates[axis], 'B')}/s{where}")
    if latency is not None:
        parts.append(f"{describe_seconds(latency)} a collective")
    hbm = hardware.memory_bandwidth
    if hbm and not (preset and hbm == preset.memory_bandwidth):
        parts.append(f"{_with_prefix(hbm, 'B')}/s of HBM")
    return parts


def on_one_line(excerpt: str) -> str:
    """Joins the lines of a plan's table: its header, and then its keys with semicolons between."""
    header, _, keys = excerpt.partition("\n")
    keys = re.sub(r",?\n(?=])|\n +", " ", keys)  # an array may have a line for each item
    return f"{header} " + keys.replace("\n", "; ")


def short_source(source: str) -> str:
    """Drops the folder from a "path/file.py:line"."""
    return re.split(r"[/\\]", source)[-1]


def memory_note(tensor: FinalSharding) -> str:
    """Returns ", pinned_host" or the like, to follow the tensor's origin."""
    return "" if tensor.memory_kind == DEVICE else f", {tensor.memory_kind}"


def describe_kind(collective: Collective) -> str:
    """Returns the collective's kind, with the asterisk of CREDIT_NOTE if that applies."""
    return collective.kind + "*" * collective.credited


def describe_op(collective: Collective) -> str:
    op = short_op(collective.op)
    return f"backward {op}".strip() if collective.phase == "backward" else op


def _with_prefix(number: float, unit: str) -> str:
    power = max((power for power in range(7) if number >= 1000**power), default=0)
    return f"{_significant(number / 1000**power)} {['', *'kMGTPE'][power]}{unit}"


def _significant(number: float) -> str:
    return f"{number:.0f}" if number >= 100 else f"{number:.3g}"
