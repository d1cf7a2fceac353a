"""The schedule that XLA is expected to choose for a whole graph."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from tenzr_mlir.cost.estimate import Estimate
from tenzr_mlir.cost.overlap.combining import combine_gathers, combine_reductions, merge_dots
from tenzr_mlir.cost.overlap.latency_hiding import Placed, hide_latency
from tenzr_mlir.cost.overlap.pipelining import Pipelined, find_pipelined, in_steady_state
from tenzr_mlir.cost.overlap.tasks import Task, TaskBuilder
from tenzr_mlir.cost.overlap.xla_durations import expected_by_kind, expected_seconds
from tenzr_mlir.graph.graph import Loop, Op, OpGraph, Use, enclosing_loops
from tenzr_mlir.support.weak_cache import weakly_cached


class Body(NamedTuple):
    """The schedule of one loop's body, or of the entry function."""

    order: list[Placed]
    pipelined: Pipelined
    """Nothing, unless the compiler pipelines collectives."""


Schedule = dict[Loop | None, Body]
"""The entry function is under None."""


def schedule_tasks(
    costs: Estimate, seconds_of: Callable[[Task, Estimate], float], is_steady_state: bool = False
) -> Schedule:
    """Orders each body by these durations.

    With `is_steady_state`, a body has the pipelined collectives of its neighbouring iterations in
    place of its own. That is the order that runs, but it is no order of the graph's ops.
    """
    builder = TaskBuilder(costs)
    innermost = {counted.op.loop for counted in costs.collectives if counted.op}
    communicating = {outer for loop in innermost for outer in enclosing_loops(loop)}
    schedule: Schedule = {}

    def add_body(loop: Loop | None, ops: list[Op]) -> None:
        tasks, pipelined = builder.tasks_of(ops, loop), Pipelined()
        for task in tasks:
            if task.loop:
                add_body(task.loop, task.ops)
        if costs.compiler.merges_dots:
            tasks = merge_dots(tasks, costs.optimized)
        if loop and costs.compiler.pipelines_collectives:
            rebuilt = {done for done, body in schedule.items() if done and body.pipelined.gathers}
            pipelined = find_pipelined(tasks, loop, rebuilt)
            if is_steady_state:
                tasks = in_steady_state(tasks, pipelined)
        tasks = combine_gathers(combine_reductions(tasks))
        for task in tasks:
            task.seconds = 0 if task.loop else seconds_of(task, costs)
        early = pipelined.early if is_steady_state else frozenset()
        schedule[loop] = Body(hide_latency(tasks, communicating, early), pipelined)

    add_body(None, costs.graph.ops)
    return schedule


@weakly_cached  # the estimates of memory and of time both need it
def xla_schedule(costs: Estimate) -> Schedule:
    """Returns the order that the durations give which XLA expects of an NVIDIA GPU."""
    return schedule_tasks(costs, expected_seconds)


@weakly_cached
def running_schedule(costs: Estimate) -> Schedule:
    """Returns the order that decides the time: `xla_schedule`, with loops in their steady state."""
    # These durations give an A100's time better, but the tables' give its peak better.
    if not costs.compiler.has_latency_tables:
        return schedule_tasks(costs, expected_by_kind, is_steady_state=True)
    if any(body.pipelined.tasks for body in xla_schedule(costs).values()):
        return schedule_tasks(costs, expected_seconds, is_steady_state=True)
    return xla_schedule(costs)


class Timing(NamedTuple):
    """When the collectives run that overlap other ops."""

    starts: dict[Use, Op]
    """The op before which the reshard for a use starts."""
    ends: dict[Op, Op]
    """The op before which the reduction of an op's result ends."""


def order_for_memory(costs: Estimate) -> tuple[OpGraph, Timing]:
    """Returns the graph in the order that XLA's own durations give, which decides its memory."""
    schedule = xla_schedule(costs)

    def last_to_first(loop: Loop | None) -> Iterator[Placed]:
        for placed in reversed(schedule[loop].order):
            yield from last_to_first(placed.task.loop) if placed.task.loop else [placed]

    later_ops: list[Op] = []
    timing = Timing({}, {})
    for task, is_end in last_to_first(None):
        if task.ops:
            later_ops += reversed(task.ops)
        elif later_ops and is_end:
            timing.ends.update((value.producers[0], later_ops[-1]) for value in task.results)
        elif later_ops:
            timing.starts.update(dict.fromkeys(task.uses, later_ops[-1]))
    return costs.graph._replace(ops=later_ops[::-1]), timing
