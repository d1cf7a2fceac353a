"""A step's work and memory, summed over all that is alike, before anything is split.

Thirty-two unrolled layers have 16,000 ops, but only some 30 different matmuls and 60 different
tensors. `quick_cost` prices a strategy by splitting each of those once.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from functools import cache
from typing import NamedTuple

import numpy as np

from tenzr_mlir.cost.compiler_model import CompilerModel
from tenzr_mlir.cost.donation import aliased_results
from tenzr_mlir.cost.fusion import Fusions
from tenzr_mlir.cost.liveness import TICKS, Liveness, LiveRange
from tenzr_mlir.cost.memory_traffic import KernelShape, kernels_of
from tenzr_mlir.factors.axes import Shape, Sharding, replicated
from tenzr_mlir.graph.graph import Op, Value, executions_in
from tenzr_mlir.graph.ops.grouped_dots import sides_of
from tenzr_mlir.ir.op_kinds import ADD, CONVERT, DATA_FLOW_EDGE, EXPERT_DOT, RESHAPE, TRANSPOSE
from tenzr_mlir.passes.read_structure import StepGraph
from tenzr_mlir.plan.layout import Zone
from tenzr_mlir.planner.expert_work import Routed, choices_per_token, shared_rows
from tenzr_mlir.planner.memory_parts import MemoryParts
from tenzr_mlir.planner.signature_layout import SignatureLayout, Tensor
from tenzr_mlir.structure.boundaries import Crossing, attention_ops
from tenzr_mlir.structure.dataflow import is_view
from tenzr_mlir.structure.kinds import Kind, KindedShape, has_kind
from tenzr_mlir.structure.phases import Phase
from tenzr_mlir.structure.roles import Role
from tenzr_mlir.structure.weights import WeightRead
from tenzr_mlir.support.grouping import grouped

_TOTAL_BYTES = 4  # gradients are added up in f32
_NOTHING = Tensor((), ())
_BEFORE_A_SCATTER = (Crossing.LAYER, Crossing.LOOKED_UP, Crossing.GRADIENT)


class Matmul(NamedTuple):
    kernel: KernelShape
    factors: KindedShape
    zone: Zone


class Moved(NamedTuple):
    """An activation that some strategies reshard."""

    shape: Shape
    kinds: KindedShape
    element_bytes: float


class Crossed(NamedTuple):
    """An activation at a boundary."""

    crossing: Crossing
    moved: Moved


class Summed(NamedTuple):
    """The result of a layer that sums over features."""

    moved: Moved


class Shared(NamedTuple):
    """The tokens that go to a dropless mixture's experts, or the sum of what comes back."""

    moved: Moved
    is_sum: bool


class Pinned(NamedTuple):
    """A value whose sharding the model states, as at the edge of a shard_map."""

    moved: Moved
    sharding: Sharding


class Launch(NamedTuple):
    """The start of a kernel that has no flops."""


Task = Matmul | Routed | Tensor | Launch | Crossed | Summed | Shared | Pinned
"""A piece of work on the batch. A tensor stands for one byte of it that a light kernel moves."""


class WeightUse(NamedTuple):
    """The part of a weight that one op reads, such as one layer of a stack, cast to bf16."""

    weight: Tensor
    nbytes: int


class Buffer(NamedTuple):
    tensor: Tensor
    is_gathered: bool = False
    """Whether it is the copy that matmuls read or make, which FSDP or sequence parallelism need."""
    part: str = "activations"
    """The field of `Moment` that it counts in."""
    routed: Routed | None = None
    """If given, it stands for that dot's padded rows or, if `is_gathered`, its further weights."""


class Workload:
    """Counts are of executions in a step, and bytes are those of all devices.

    Attributes:
        tasks: The work on the batch.
        weight_bytes: What the model's light kernels read and write of the weights.
        update_bytes: What the optimizer's kernels read and write, by their largest tensor.
        gathers: The reads of weights, less those that share a gathered copy with an earlier one.
        shared_gathers: Those of them whose copy serves the backward pass too.
        gradients: Those of the reads that have a gradient.
        gradient_totals: The bytes of those gradients, as the optimizer takes them.
        resident: The bytes of the arguments and results.
        buffers: The kinds of temporary.
        live_bytes: For each op, the bytes of each of those that are live while it runs.
    """

    def __init__(self, step: StepGraph, layout: SignatureLayout, compiler: CompilerModel) -> None:
        self._step, self._stored, self._tensor = step, layout.stored, cache(layout.tensor)
        self.weight_bytes, self.update_bytes = Counter[Tensor](), Counter[Tensor]()
        self._tasks: dict[Op, Counter[Task]] = defaultdict(Counter)
        self._add_kernels(compiler)
        self._add_collectives()
        self.tasks_of, self.tensors_of = cache(self._tasks_of), cache(self._tensors_of)
        self.tasks = self._tasks_of(self._tasks)
        matmul_reads = [read for read in step.structure.weight_reads.values() if read.op.flops]
        copies = list(grouped(matmul_reads, _copy_of).values())
        self.gathers = self._count(copies)
        self.shared_gathers = self._count(filter(self._spans_both_passes, copies))
        self.gradients, self.gradient_totals = Counter[WeightUse](), Counter[Tensor]()
        self._add_gradients()
        self.resident = self._find_resident()
        self.buffers, self.live_bytes = self._find_buffers(compiler, copies)

    def _count(self, copies: Iterable[list[WeightRead]]) -> Counter[WeightUse]:
        uses = Counter[WeightUse]()
        for first, *_ in copies:
            uses[self._use_of(first)] += executions_in(first.op.loop)
        return uses

    def _tasks_of(self, ops: Iterable[Op]) -> Counter[Task]:
        tasks = Counter[Task]()
        for op in ops:
            tasks.update(self._tasks.get(op, ()))
        return tasks

    def _tensors_of(self, values: Iterable[Value]) -> Counter[Tensor]:
        """Returns the values' bytes."""
        tensors = Counter[Tensor]()
        for value in values:
            tensors[self._of(value)] += value.nbytes
        return tensors

    def _add_kernels(self, compiler: CompilerModel) -> None:
        structure, kinds = self._step.structure, self._step.kinds
        in_attention = attention_ops(structure)
        for op, kernel in kernels_of(self._step.graph, compiler).items():
            count = executions_in(op.loop)
            if _is_grouped(op, compiler):
                self._tasks[op][Routed.of(op, kinds)] += count
                continue
            if op.flops:
                zone = Zone.ATTENTION if op in in_attention else Zone.GATHERED
                factors = () if op.manual_axes else kinds.of_factors(op)  # its shapes are local
                self._tasks[op][Matmul(kernel, factors, zone)] += count
                continue
            tensor, nbytes = self._largest_tensor(op), count * sum(kernel.nbytes)
            if structure.phases[op] is Phase.UPDATE:
                self.update_bytes[tensor._replace(is_optimizers=True)] += nbytes
                continue
            self._tasks[op][Launch()] += count
            if tensor.is_state:
                self.weight_bytes[tensor] += nbytes
            else:
                self._tasks[op][tensor] += nbytes

    def _add_collectives(self) -> None:
        def add(task: Task, value: Value) -> None:
            op = value.producers[-1] if value.producers else value.uses[0].op
            self._tasks[op][task] += _executions(value)

        dots = [op for op in self._step.graph.ops if op.target == EXPERT_DOT]
        at_experts = {rows for dot in dots for rows in sides_of(dot)}
        for shared, value in self._shared_tokens(dots):
            add(shared, value)
        for crossing, value, _ in self._step.boundaries:
            if crossing is not Crossing.TABLE and not (
                self._of(value).is_state or value in at_experts
            ):
                add(Crossed(crossing, self._moved(value)), value)
        for value in self._sums():
            if value not in at_experts:
                add(Summed(self._moved(value)), value)
        for op in self._step.graph.ops:
            for value in op.results:
                if value.spec is not None and not self._of(value).is_state:
                    task = Pinned(self._moved(value), value.sharding)
                    self._tasks[op][task] += executions_in(op.loop)

    def _shared_tokens(self, dots: list[Op]) -> Iterable[tuple[Shared, Value]]:
        """Each token moves once, however many experts it goes to."""
        found = {}
        for group in grouped(dots, lambda dot: dot.operands[0].shape[0]).values():
            choices = max(map(choices_per_token, group))
            for dot in group:
                for rows in shared_rows(dot, self._step.kinds):
                    is_sum, (count, width) = rows is dot.results[0], rows.shape
                    moved = self._moved(rows)._replace(shape=(count // choices, width))
                    found[_total_of(rows) if is_sum else rows] = Shared(moved, is_sum), rows
        return found.values()

    def _largest_tensor(self, op: Op) -> Tensor:
        """A lookup reads only a little of its table, so activations come before state."""
        values = [value for value in (*op.operands, *op.results) if value.shape] or op.results
        if op.manual_axes:
            return _NOTHING
        return self._of(max(values, key=lambda v: (not self._of(v).is_state, v.nbytes)))

    def _sums(self) -> Iterable[Value]:
        """The gradients of the query's, the key's and the value's inputs are reduced as one."""
        kinds, totals = self._step.kinds, {}
        for op in kinds.layers:
            result, weight = op.results[0], self._step.structure.weight_reads[op].view
            has_features = [has_kind(kinds.of(value), Kind.FEATURE) for value in (weight, result)]
            if has_features == [True, False]:
                totals[_total_of(result)] = result
        return totals.values()

    def _add_gradients(self) -> None:
        structure = self._step.structure
        reads = structure.weight_reads.values() if structure.backward else ()
        for argument, (first, *_) in grouped(reads, lambda read: read.argument).items():
            if structure.roles.of_arguments.get(argument) is Role.WEIGHT:
                use = self._use_of(first)
                pieces = use.weight.elements // (math.prod(first.view.shape) or 1)
                self.gradients[use] += max(pieces, executions_in(first.op.loop))
                total = use.weight._replace(is_optimizers=True)
                self.gradient_totals[total] += _TOTAL_BYTES * total.elements

    def _find_resident(self) -> Counter[Tensor]:
        graph, resident = self._step.graph, Counter[Tensor]()
        aliased = aliased_results(graph, self._step.prepared.signature, lambda value: value.nbytes)
        for value in (*graph.arguments, *graph.results):
            if value not in aliased and not value.is_on_host:
                resident[self._stored[value]] += value.nbytes
        return resident

    def _find_buffers(
        self, compiler: CompilerModel, copies: list[list[WeightRead]]
    ) -> tuple[list[Buffer], np.ndarray]:
        graph = self._step.graph
        liveness = Liveness(graph, Fusions(graph, compiler))
        part_of = MemoryParts(self._step.structure, liveness).part_of
        live = []

        def add(value: Value, during: LiveRange, is_gathered: bool = False) -> None:
            tensor = self._of(value)
            part = part_of(value, during, tensor.is_state)
            live.append((Buffer(tensor, is_gathered, part), value.nbytes, during))

        for value, during in liveness.temporaries():
            add(value, during)
        for reads in copies:
            weight, nbytes = self._use_of(reads[0])
            times = [liveness.time[read.op] for read in reads]
            part = "saved_weights" if self._spans_both_passes(reads) else "others"
            live.append((Buffer(weight, True, part), nbytes, LiveRange(min(times), max(times))))
        last_read = {reads[0].op: reads[-1].op for reads in copies}
        for op in filter(lambda op: _is_grouped(op, compiler), graph.ops):
            routed, now = Routed.of(op, self._step.kinds), liveness.time[op]
            live.append((Buffer(_NOTHING, routed=routed), 1, LiveRange(now, now)))
            if routed.is_gradient or op in last_read:
                during = LiveRange(now, liveness.time[last_read.get(op, op)])
                live.append((Buffer(_NOTHING, True, "others", routed), 1, during))
        for crossing, value, uses in self._step.boundaries:
            if crossing is Crossing.GATHER:
                times = [liveness.time[use.op] for use in uses or value.uses]
            elif crossing in _BEFORE_A_SCATTER:
                times = [liveness.time[value.producers[0]]]
            else:
                continue
            add(value, LiveRange(min(times), max(times)), is_gathered=True)
        columns: dict[Buffer, int] = {}
        for buffer, _, _ in live:
            columns.setdefault(buffer, len(columns))
        changes = np.zeros((len(graph.ops) + 1, len(columns)))
        for buffer, nbytes, (start, end) in live:
            changes[start // TICKS, columns[buffer]] += nbytes
            changes[end // TICKS + 1, columns[buffer]] -= nbytes
        levels = changes.cumsum(axis=0)
        return list(columns), levels[(changes > 0).any(axis=1)]  # a peak follows a rise

    def _spans_both_passes(self, reads: list[WeightRead]) -> bool:
        """Whether the forward pass of an unrolled layer keeps its gathered copy of a weight."""
        structure, first = self._step.structure, reads[0].op
        regions = (region for region in structure.residuals if not region.forward)
        return structure.phases[reads[-1].op] is Phase.BACKWARD and any(
            primal.layer is not None and primal.value is first.results[0]
            for region in regions
            for primal in region.primals_of(first.results)
        )

    def _of(self, value: Value) -> Tensor:
        return self._stored.get(value) or self._tensor(value)

    def _use_of(self, read: WeightRead) -> WeightUse:
        shape = read.argument.shape
        baked_in = Tensor(shape, self._step.kinds.of(read.argument), pinned=replicated(len(shape)))
        return WeightUse(self._stored.get(read.argument, baked_in), read.view.nbytes)

    def _moved(self, value: Value) -> Moved:
        return Moved(value.shape, self._step.kinds.of(value), value.element_bytes)


def _is_grouped(op: Op, compiler: CompilerModel) -> bool:
    return op.target == EXPERT_DOT and not compiler.has_ragged_kernel


def _executions(value: Value) -> int:
    return executions_in(value.producers[-1].loop) if value.producers else 1


def _copy_of(read: WeightRead) -> Hashable:
    """Reads share a gathered copy unless a loop or remat's barrier lies between them."""
    value = read.view
    while value.producer and is_view(value.producer) and value.producer.kind != DATA_FLOW_EDGE:
        if math.prod(value.shape) != math.prod(value.producer.operands[0].shape):
            break
        value = value.producer.operands[0]
    return value, read.op.loop


def _total_of(term: Value) -> Value:
    while len(term.uses) == 1 and term.uses[0].op.kind in (ADD, CONVERT, RESHAPE, TRANSPOSE):
        term = term.uses[0].op.results[0]
    return term
