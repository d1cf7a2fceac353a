"""What differs between XLA's compilers, as far as it matters to the estimate."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from tenzr_mlir.cost.chips import DEVICE_MEMORY
from tenzr_mlir.ir.op_kinds import CONVERT, DYNAMIC_SLICE
from tenzr_mlir.model.compiler_options import (
    LATENCY_HIDING,
    O1,
    OPTIMIZATION_LEVEL,
    SLOP_FACTOR,
    TRITON_GEMM,
    USUAL_SLOP_FACTOR,
    CompilerOptions,
)

_FUSED_BY_TRITON = frozenset([CONVERT, DYNAMIC_SLICE])


@dataclass(frozen=True)
class CompilerModel:
    """By default, a compiler keeps the source's order, and reshards a value just before its use."""

    starts_early: bool = False
    """Whether it reshards a value, and fills a new buffer with constants, as soon as it can."""
    merges_all_reduces: bool = False
    """Whether it holds back the all-reduces that no dot waits for, to run them as one."""
    needs_row_major: bool = False
    """Whether its kernels and collectives need operands transposed into one order of dimensions."""
    hoists_invariants: bool = True
    """Whether it moves what is the same in every iteration out of a loop. See `loop_invariants`."""
    repeats_fused_ops: bool = False
    """Whether it computes an op again in each user if that reads fewer bytes. See `fusion`."""
    reduces_in_place: bool = False
    """Whether an all-reduce overwrites its input, and a reduce-scatter writes only its slice."""
    adds_before_reducing: bool = False
    """Whether one all-reduce of a sum replaces those of its terms. See `spmd.reassociation`."""
    cancels_gathers: bool = False
    """Whether it drops an all-gather that is sliced back (`AllGatherDynamicSliceSimplifier`)."""
    folds_all_reduces: bool = False
    """Whether it makes one all-reduce of those that a result needs along several dimensions."""
    sinks_all_reduces: bool = False
    """Whether it all-reduces a loop's running total once, after the loop. See `accumulators`."""
    narrows_collectives: bool = False
    """Whether it swaps a collective with a convert, to move fewer bytes. See `narrowing`."""
    merges_dots: bool = False
    """Whether it runs small dots with an operand in common as one. See `overlap.combining`."""
    slices_single_lookups: bool = False
    """Whether a gather of one row becomes a dynamic slice, for which it gathers the table."""
    plain_scatters_only: bool = False
    """Whether it makes a reduce-scatter only of the simplest form. See `spmd.results`."""
    fused_into_matmuls: frozenset[str] = frozenset([CONVERT])
    """The kinds of op that an accelerator's matmul takes in. See `fusion`."""
    overwrites_matmuls: bool = True
    """Whether an elementwise kernel may write over a matmul's result. Over cuBLAS's it does not."""
    needs_strided_matrices: bool = False
    """Whether it copies a matmul's operand that cuBLAS cannot read. See `layout_copies`."""
    expands_ragged_dots: bool = False
    """Whether it runs a ragged dot as a dense one. See `ragged_dots`."""
    has_ragged_kernel: bool = False
    """Whether `shard` leaves it a ragged dot, and writes no grouped matmul."""
    hides_latency: bool = True
    """Whether an accelerator computes while a collective runs."""
    overlaps_within: int | None = None
    """If it reorders ops to hide collectives, the device memory that it may fill. See `overlap`."""
    slop_factor: float = USUAL_SLOP_FACTOR / 100
    """The share that it then uses of the memory which the arguments and results leave."""
    pipelines_collectives: bool = False
    """Whether it moves a loop's collectives to other iterations. See `overlap.pipelining`."""
    has_latency_tables: bool = True
    """Whether it expects an op's duration from its size, and not just from its kind."""
    node_size: int = 8
    """The devices that it takes to share their fast links. See `overlap.xla_durations`."""
    known_options: tuple[str, ...] = ()
    """The prefixes of the options that these fields reflect, or that this compiler ignores."""

    def unmodelled(self, options: Iterable[str]) -> list[str]:
        """Returns the names of the options whose effect on a step this model does not know."""
        return [name for name in options if not name.startswith(self.known_options)]


CPU = CompilerModel(
    starts_early=True,
    merges_all_reduces=True,
    needs_row_major=True,
    known_options=("xla_gpu_", OPTIMIZATION_LEVEL),
)
"""It schedules for concurrency, and not for memory."""
TPU = CompilerModel(has_ragged_kernel=True, known_options=("xla_gpu_",))
"""No such compiler is at hand, so only what all of XLA does is assumed."""
AMD = CompilerModel(plain_scatters_only=True, needs_strided_matrices=True, expands_ragged_dots=True)
"""Nor is this one. It shares the passes that cause these costs with NVIDIA's."""
_NVIDIA = replace(
    AMD,
    hoists_invariants=False,
    repeats_fused_ops=True,
    reduces_in_place=True,
    adds_before_reducing=True,
    cancels_gathers=True,
    folds_all_reduces=True,
    sinks_all_reduces=True,
    narrows_collectives=True,
    merges_dots=True,
    slices_single_lookups=True,
    known_options=(LATENCY_HIDING, TRITON_GEMM, SLOP_FACTOR, OPTIMIZATION_LEVEL),
)


def nvidia_model(preset: str, options: CompilerOptions, node_size: int = 8) -> CompilerModel:
    is_o1 = int(options.get(OPTIMIZATION_LEVEL, 0)) >= O1
    # By default, XLA hides latency only from Hopper on, for which it has a model of NCCL.
    has_tables = not preset.startswith("a100")
    hides_latency = bool(options.get(LATENCY_HIDING, is_o1 or has_tables))
    uses_triton = options.get(TRITON_GEMM, True)
    return replace(
        _NVIDIA,
        fused_into_matmuls=_FUSED_BY_TRITON if uses_triton else frozenset(),
        overwrites_matmuls=bool(uses_triton),
        hides_latency=hides_latency,
        overlaps_within=DEVICE_MEMORY[preset] if hides_latency else None,
        slop_factor=float(options.get(SLOP_FACTOR, USUAL_SLOP_FACTOR)) / 100,
        pipelines_collectives=is_o1,
        has_latency_tables=has_tables,
        node_size=node_size,
    )
