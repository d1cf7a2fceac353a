"""Putting a strategy's degrees on the axes of a mesh.

For a number of devices, each degree gets an axis of its own name. The last axis has the closest
devices, so `JOBS` puts tensor parallelism inside a node, and stages or data parallelism across the
slowest links:

    fsdp=8, tensor=4   on 32 devices   the mesh fsdp=8,tensor=4

A mesh that the user gives keeps its axes. The degrees are dealt out along them, in each order of
the axes, and one axis may get several jobs:

    fsdp=4, context=8  on x=32         the batch along x:(1)4, and the sequence along x:(4)8
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import permutations, product

from tenzr_mlir.factors.axes import Axes, all_axes, axis_names, num_shards, prime_axes, to_spec
from tenzr_mlir.passes.pipeline.cost import useful_interleaves
from tenzr_mlir.passes.pipeline.schedule import Schedule
from tenzr_mlir.plan.activations import Activations
from tenzr_mlir.plan.layout import Layout
from tenzr_mlir.plan.tables import from_table
from tenzr_mlir.planner.degrees import StepSizes
from tenzr_mlir.planner.strategy import JOBS, Strategy
from tenzr_mlir.sharding import Mesh
from tenzr_mlir.sharding.mesh import as_mesh
from tenzr_mlir.sharding.sub_axes import Axis

_QUERY_GROUP = "group"
_JOBS_OF_NAME = {job: (job,) for job in JOBS} | {"data": ("data", "fsdp"), "model": ("tensor",)}
_JOBS_OF_NAME |= dict.fromkeys(("stage", "pipeline"), ("stages",))
# Where the experts' weights outweigh their tokens, it is the tokens that should cross the network.
_EXPERTS_FIRST = ("spare", "stages", "data", "experts", "fsdp", "context", "tensor")
# With the major part of an axis, tensor parallelism has the slower links, if they differ. But FSDP
# then gathers the weights along the minor part, and needs no collective permute before that.
_TENSOR_FIRST = ("spare", "stages", "data", "tensor", "fsdp", "experts", "context")


class Placement:
    """A strategy on a mesh.

    Attributes:
        axes: Those of each job.
        weight_axes: The axes that split the weights only to store them, as FSDP does.
        optimizer_axes: The same for the optimizer's state.
    """

    def __init__(
        self, strategy: Strategy, mesh: Mesh, axes: Mapping[str, Axes], sizes: StepSizes
    ) -> None:
        self.strategy, self.mesh, self.axes, self._sizes = strategy, mesh, axes, sizes
        # A train step has the work to hide the gathers behind, and needs the memory.
        splits_weights = strategy.fsdp > 1 or sizes.trains
        self.weight_axes = self._of("fsdp", "experts", "context") if splits_weights else ()
        self.optimizer_axes = self.weight_axes + (axes["data"] if strategy.zero else ())

    @cached_property
    def table(self) -> Activations | None:
        """The plan's [activations], or None if nothing is split."""
        strategy, tensor = self.strategy, self.axes["tensor"]
        is_ulysses = strategy.context > 1 and self._sizes.attends
        table = {
            "batch": self._of("data", "fsdp", "experts"),
            "sequence": self.axes["context"] + (tensor if strategy.sequence_parallel else ()),
            "features": tensor,
            "heads": tensor + self._context_on_heads() if is_ulysses else (),
            "experts": self.axes["experts"],
        }
        named = {key: self._merged(axes) for key, axes in table.items() if axes}
        return from_table(Activations, named) if named else None

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.table, self.mesh, self.weight_axes, self.strategy.stages)

    @property
    def needs_table(self) -> bool:
        """If only the batch is split, there is no other axis that could propagate."""
        return self.strategy.zero or bool(
            self.strategy.degrees.keys() - {"spare", "stages", "data"}
        )

    @cached_property
    def least_share(self) -> float:
        """The share of the layers' time that is left with the stages, under the least bubble."""
        stages, layers = self.strategy.stages, self._sizes.layers
        if stages == 1:
            return 1
        microbatches = self._sizes.batch // self.strategy.batch_shards
        schedules = (
            Schedule(stages, microbatches, n, layers) for n in useful_interleaves(layers, stages)
        )
        return 1 / (stages * (1 - min(schedule.bubble for schedule in schedules)))

    @property
    def shared_axes(self) -> set[str]:
        """The axes that have several jobs."""
        of_jobs = [axis_names(axes) for axes in self.axes.values()]
        return {name for name in self.mesh.axis_names if sum(name in job for job in of_jobs) > 1}

    @property
    def misnamed_axes(self) -> set[str]:
        """The axes that the user has named for one job, and that do another."""
        pairs = ((job, axis.name) for job, axes in self.axes.items() for axis in axes)
        return {name for job, name in pairs if job not in _JOBS_OF_NAME.get(name, JOBS)}

    @property
    def attention_repeats(self) -> int:
        """How many devices compute the same heads, because there are too few."""
        if not self._sizes.has_attention_kernel:
            return 1
        return self.strategy.context // num_shards(self._context_on_heads())

    def _of(self, *jobs: str) -> Axes:
        return all_axes(self.axes[job] for job in jobs)

    def _context_on_heads(self) -> Axes:
        """An all-to-all can take only the minor axes of the sequence."""
        axes = self.axes["context"]
        heads = max(self._sizes.heads // self.strategy.tensor, 1)
        while heads % num_shards(axes):
            axes = axes[1:]
        return axes

    def _merged(self, axes: Axes) -> tuple[Axis, ...]:
        return to_spec(self.mesh, (axes,)).dims[0].axes


def on_new_mesh(strategy: Strategy, sizes: StepSizes) -> Iterator[Placement]:
    yield _with_axes_in_order(JOBS, strategy, sizes)
    if strategy.fsdp > 1 and strategy.experts > 1:
        yield _with_axes_in_order(_EXPERTS_FIRST, strategy, sizes)


def _with_axes_in_order(jobs: Sequence[str], strategy: Strategy, sizes: StepSizes) -> Placement:
    degrees = strategy.degrees
    shape = {job: degrees[job] for job in jobs if job in degrees} or {"data": 1}
    names = {job: [job] if job in shape else [] for job in JOBS}
    # A cache is an argument, so it cannot be split along a part of an axis.
    group, rest = divmod(strategy.tensor, sizes.kv_heads)
    if sizes.has_cache and sizes.kv_heads > 1 and group > 1 and not rest:
        shape |= {"tensor": sizes.kv_heads, _QUERY_GROUP: group}
        names["tensor"].append(_QUERY_GROUP)
    mesh = as_mesh(shape)
    return Placement(strategy, mesh, {job: prime_axes(mesh, names[job]) for job in JOBS}, sizes)


def on_given_mesh(strategy: Strategy, sizes: StepSizes, mesh: Mesh) -> Iterator[Placement]:
    """Yields each way to deal the degrees out along the axes that a signature can express."""
    names = [name for name in mesh.axis_names if mesh.axis_size(name) > 1]
    seen = set()
    for jobs, order in product((JOBS, _EXPERTS_FIRST, _TENSOR_FIRST), permutations(names)):
        axes = _dealt(strategy, jobs, prime_axes(mesh, order))
        if axes is None or (key := tuple(frozenset(axes[job]) for job in JOBS)) in seen:
            continue
        seen.add(key)
        placement = Placement(strategy, mesh, axes, sizes)
        if _is_storable(placement) and _has_whole_manual_axes(placement):
            yield placement


def _dealt(strategy: Strategy, jobs: Sequence[str], primes: Axes) -> dict[str, Axes] | None:
    axes, start = {}, 0
    for job in jobs:
        end = start
        while num_shards(primes[start:end]) < getattr(strategy, job) and end < len(primes):
            end += 1
        if num_shards(primes[start:end]) != getattr(strategy, job):
            return None
        axes[job], start = primes[start:end], end
    return axes


def _is_storable(placement: Placement) -> bool:
    """A signature holds no sub-axis, so all of an axis must split the state, or none of it."""
    of_model = placement.axes["tensor"] + placement.axes["experts"]
    for axes in (placement.weight_axes, placement.optimizer_axes):
        splitting = {*axes, *of_model}
        if splitting != set(prime_axes(placement.mesh, axis_names(splitting))):
            return False
    return True


def _has_whole_manual_axes(placement: Placement) -> bool:
    """A pipeline is a manual computation over one axis of stages, and those of its replicas."""
    stages, replicas = placement.axes["stages"], placement.axes["data"] + placement.axes["fsdp"]
    if not stages:
        return True
    return len(axis_names(stages)) == 1 and placement.shared_axes.isdisjoint(
        axis_names(stages + replicas)
    )
