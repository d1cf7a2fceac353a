"""What `explain` finds, as plain data. Bytes and flops are those of one device."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from tenzr_mlir.cost.hardware import Hardware
from tenzr_mlir.cost.memory import Memory
from tenzr_mlir.model.tensors import DEVICE
from tenzr_mlir.sharding import Mesh, PartitionSpec

Mode = Literal["estimate", "compiled"]


@dataclass(frozen=True)
class Collective:
    """One collective of a sharded program, with the op that needs it.

    Attributes:
        kind: all-reduce, all-gather, reduce-scatter, all-to-all, collective-permute or
            collective-broadcast.
        axes, group_size: The mesh axes along which a group's devices differ, and their number.
        shape, dtype, bytes: Of its result, once. If `credited`, the shape is the all-reduce's.
        count: How often a step runs it: the product of the enclosing loops' trip counts.
        wire_bytes, seconds: What one device sends in all those runs, and their modelled time.
        credited: Whether it is an all-reduce that is only sliced, counted as a reduce-scatter.
        scope, op, phase, source: Of that op. A phase is "forward" or "backward", and a source is
            file:line, or "" if the module does not say.
        rules: The plan's rules that caused it, such as `[args] "**/up"`.
        network_bytes: Those of the wire bytes that leave the node, or the TPU slice. It is None if
            the hardware has no nodes.
    """

    kind: str
    axes: tuple[str, ...]
    group_size: int
    shape: tuple[int, ...]
    dtype: str
    bytes: int
    count: int
    wire_bytes: int
    credited: bool
    seconds: float
    scope: str
    op: str
    phase: str
    source: str
    rules: tuple[str, ...]
    network_bytes: int | None = None


@dataclass(frozen=True)
class FinalSharding:
    """An argument or a result after propagation, which leaves no dimension of its `spec` open.

    Attributes:
        path, index: The name that rules match, and its position when flattened.
        shape, dtype, nbytes: Of the whole tensor. The element type has MLIR's name.
        bytes_per_device: The size of one shard, or 0 for an argument that is not `used`.
        origin, rule: What chose the spec, and which rule, if one did.
        used: False for an argument that JAX dropped from the module.
        donated: Whether a result may reuse its buffer.
        is_cache: Whether it is an argument such as a KV cache, which does not count as a weight.
        memory_kind: "device", or a kind of host memory. There it is no part of a device's peak.
    """

    path: str
    index: int
    shape: tuple[int, ...]
    dtype: str
    nbytes: int
    bytes_per_device: int
    spec: PartitionSpec
    origin: Literal["rule", "propagation", "source"]
    rule: str | None
    used: bool
    donated: bool
    is_cache: bool = False
    memory_kind: str = DEVICE


def on_device(tensors: Iterable[FinalSharding]) -> list[FinalSharding]:
    return [tensor for tensor in tensors if tensor.memory_kind == DEVICE]


@dataclass(frozen=True)
class ValueLayout:
    """The values of one global type that one kind of op makes in one scope and phase.

    `specs` has the sharding that they all have after propagation, or else each, in program order.
    """

    scope: str
    op: str
    phase: str
    shape: tuple[int, ...]
    dtype: str
    specs: tuple[PartitionSpec, ...]


@dataclass(frozen=True)
class ScopeMemory:
    """One device's temporaries from one scope at the estimate's peak, even in a compiled report."""

    scope: str
    bytes: int


@dataclass(frozen=True)
class TemporaryMemory:
    """One device's temporaries of one scope, layer and role, at the estimate's peak.

    Attributes:
        layer: The path that the layer's weights share, such as "params/layers/3", or else such as
            "layer 3". It may also be "head", the path of a weight outside the layers, or "".
        role: "activations", "attention scores", "logits", "gradients of activations",
            "gradients of weights", "copies of weights" or "other values". Scores and logits include
            their gradients.
    """

    scope: str
    layer: str
    role: str
    bytes: int


@dataclass(frozen=True)
class ScopeTime:
    """The modelled seconds that one scope takes of a step.

    `matmul` is the time of its matmuls and kernels, even while they wait for memory, `memory_bound`
    that of its other ops, and `exposed` that of its collectives that no other work hides.
    """

    scope: str
    matmul: float
    memory_bound: float
    exposed: float


@dataclass(frozen=True)
class KernelCall:
    """One custom call or ragged dot. Its `scope`, `phase` and `source` are as a Collective's.

    Attributes:
        name: The call's target, a Pallas kernel's name, or "ragged_dot".
        count: How often a step runs it.
        flops, bytes: The flops of all runs, or None if unknown, and what they read and write.
        is_estimated: Whether its flops are the estimate's. In a compiled report, that means that
            the compiler lacks it.
    """

    name: str
    count: int
    flops: int | None
    bytes: int
    is_estimated: bool
    scope: str
    phase: str
    source: str


@dataclass(frozen=True)
class HostMemory(Memory):
    """One device's share of its host's memory, and what a step copies to the host and from it.

    `transfer_seconds` is modelled, and is None if the hardware has no `host_bandwidth`.
    """

    transfer_bytes: int
    transfer_seconds: float | None


@dataclass(frozen=True)
class Residual:
    """Values of the forward pass that the backward pass needs, from one op of the source.

    Attributes:
        scope, op, source: Of the matmul or kernel that they are made from. The op may also be
            "layer input", or "other ops" for all the cheap ones of a scope.
        weight: The path of the weight that the op applies, or "".
        count: How many values there are, over all layers.
        bytes: What saving them holds, or would hold. It is None for recomputed "other ops".
        seconds: What recomputing them takes, or would add to the step if all else stayed. It is
            None for values that cannot be recomputed.
    """

    scope: str
    op: str
    weight: str
    source: str
    count: int
    bytes: int | None
    seconds: float | None


@dataclass(frozen=True)
class RematAccount:
    """What one scan, or one run of unrolled layers, saves and recomputes, by the estimate.

    `obstacle` says why a [remat] table leaves the `region` as it is, or is None if it does not.
    """

    region: str
    saved: tuple[Residual, ...]
    recomputed: tuple[Residual, ...]
    obstacle: str | None


@dataclass(frozen=True)
class PipelineAccount:
    """A pipeline's schedule, and the estimate's bytes on one device. All stages hold the same.

    Attributes:
        axis, stages, microbatches, interleave, layers: As the plan and the model have them.
        trains: Whether the pipeline has a backward pass.
        bubble: The share of the layers' time in which a stage has no microbatch, or no layer.
        weight_bytes: The stage's rows of the layers' weights and caches, as they are gathered.
        gradient_bytes: The sums that it accumulates.
        residual_bytes: What it saves for the microbatches that are in flight.
        activation_wire_bytes: What it sends to other stages while the pipeline runs.
        weight_wire_bytes: What it sends to them before and after that.
    """

    axis: str
    stages: int
    microbatches: int
    interleave: int
    layers: int
    trains: bool
    bubble: float
    weight_bytes: int
    gradient_bytes: int
    residual_bytes: int
    activation_wire_bytes: int
    weight_wire_bytes: int


@dataclass(frozen=True)
class Finding:
    """Something that is wrong with a sharding, how to `fix` it, and the `rules` to blame.

    Attributes:
        kind: over-memory-limit, near-memory-limit, rematerialized, replicated-tensor,
            gathered-weights, repeated-work, unused-axis, conflicting-rules, unpartitioned-op,
            gather-in-loop, split-layers, unknown-kernel, unknown-trip-count or unmodelled-option.
        impact: The share of the step's time or of its peak memory that is at stake. For a peak
            that is over its limit, it is more than 1.
        about: The axes, ops, scopes or tensors that it concerns. Two findings of one kind that
            concern the same are the same finding, whatever their amounts. A stored report may
            lack it, and it is then None.
        excerpts: Those of the `rules` that the module's plan has, as its TOML states them.
    """

    kind: str
    impact: float
    message: str
    fix: str
    rules: tuple[str, ...]
    about: tuple[str, ...] | None = None
    excerpts: tuple[str, ...] = ()


@dataclass(frozen=True, repr=False)
class Explanation:
    """The fields of a `Report`, which documents them, for the layers below `api` to use."""

    mode: Mode
    name: str
    mesh: Mesh | None
    hardware: Hardware
    memory_limit: int | None
    memory: Memory
    memory_by_scope: tuple[ScopeMemory, ...]
    replicated_share: float
    collectives: tuple[Collective, ...]
    wire_bytes: int
    wire_bytes_uncredited: int
    flops: int
    compute_seconds: float
    wire_seconds: float
    step_seconds: float
    arguments: tuple[FinalSharding, ...]
    results: tuple[FinalSharding, ...]
    findings: tuple[Finding, ...]
    compiler: str | None = None
    kernels: tuple[KernelCall, ...] = ()
    host: HostMemory | None = None
    time_by_scope: tuple[ScopeTime, ...] = ()
    share_of_peak_flops: float | None = None
    values: tuple[ValueLayout, ...] | None = None
    compiler_options: tuple[str, ...] = ()
    counts_memory_time: bool | None = None
    remat: tuple[RematAccount, ...] = ()
    memory_by_layer: tuple[TemporaryMemory, ...] = ()
    network_bytes: int | None = None
    examples_per_second: float | None = None
    tokens_per_second: float | None = None
    pipeline: PipelineAccount | None = None
    routes_tokens: bool = False
