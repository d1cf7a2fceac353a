"""XLA's latency-hiding scheduler, on tasks that only have durations and inputs.

Like `DefaultSchedulerCore::ScheduleComputation`, it goes *backwards* in time, so a task is ready
once all its users have their places. Like `ReadySetLt`, it prefers among the ready tasks:

1. one that takes no time;
2. the end of a collective, unless one is running already, since they all share one stream;
3. the start of the running collective, if the work placed since its end is enough to hide it;
4. the kernel with the greatest *depth*, which is the most seconds of collectives on a path to it
   (`HloScheduleGraph::InitializeGraphAnalysis`).

A loop with collectives needs their stream for itself, so it is not ready while one is running
(`AsyncTracker::GetResourcesFromInstruction`).

XLA has finer rules for ties, which are left out. Here the source's order decides those.
"""

from collections import Counter
from collections.abc import Set
from heapq import heapify, heappop, heappush
from typing import NamedTuple

from tenzr_mlir.cost.overlap.tasks import Task, in_dependency_order
from tenzr_mlir.graph.graph import Loop
from tenzr_mlir.spmd.collective import ALL_TO_ALL


class Placed(NamedTuple):
    """One place in a schedule. A collective has two: where it starts, and where it ends."""

    task: Task
    is_end: bool = False


_Ready = list[tuple[float, int, Task]]
"""A heap of tasks, the deepest first and then the latest in the source."""


def hide_latency(
    tasks: list[Task], communicating: Set[Loop] = frozenset(), early: Set[Task] = frozenset()
) -> list[Placed]:
    """Returns the tasks in the order that they run. A collective that takes no time has no end.

    `communicating` has the loops that contain a collective, and `early` the tasks that work for
    the next iteration.
    """
    depths: dict[Task, float] = {}
    for task in in_dependency_order(tasks):
        deepest_input = max(map(depths.__getitem__, task.inputs), default=0)
        depths[task] = deepest_input + (task.seconds if task.is_collective else 0)
    unplaced_users = Counter(needed for task in tasks for needed in task.inputs)
    instant: _Ready = []
    collectives: _Ready = []
    kernels: _Ready = []
    loops: _Ready = []

    def make_ready(task: Task) -> None:
        timed = collectives if task.is_collective else kernels
        ready = loops if task.loop in communicating else timed if task.seconds else instant
        heappush(ready, (-depths[task], -task.rank, task))

    def next_collective() -> Task:
        """XLA's schedules put an early gather behind a collective that holds up all other work.

        Around the all-to-alls of context parallelism they do so too seldom to count on.
        """
        own = (ready for ready in collectives if ready[-1] not in early) if early else ()
        blocking = [ready for ready in own if not _has_all_to_all(ready[-1])]
        if not blocking or any(ready[-1] not in early for ready in kernels):
            return heappop(collectives)[-1]
        collectives.remove(first := min(blocking))
        heapify(collectives)
        return first[-1]

    def starts_now(collective: Task, exposed_seconds: float) -> bool:
        """A hidden collective starts earlier still if none waits and deeper kernels are ready."""
        if not kernels:
            return True
        is_deeper = depths[collective] - collective.seconds > depths[kernels[0][-1]]
        return exposed_seconds <= 0 and (is_deeper or bool(collectives))

    for task in tasks:
        if not unplaced_users[task]:
            make_ready(task)
    backwards: list[Placed] = []
    running, exposed_seconds = None, 0.0
    while instant or collectives or kernels or loops or running:
        if instant:
            task = heappop(instant)[-1]
        elif collectives and not running:
            running = next_collective()
            exposed_seconds = running.seconds
            backwards.append(Placed(running, is_end=True))
            continue
        elif loops and not running and not (kernels and kernels[0] < loops[0]):
            task = heappop(loops)[-1]
        elif running and starts_now(running, exposed_seconds):
            task, running = running, None
        else:
            task = heappop(kernels)[-1]
            exposed_seconds -= task.seconds
        backwards.append(Placed(task))
        for needed in task.inputs:
            unplaced_users[needed] -= 1
            if not unplaced_users[needed]:
                make_ready(needed)
    return backwards[::-1]


def _has_all_to_all(task: Task) -> bool:
    return any(counted.collective.kind == ALL_TO_ALL for counted in task.collectives)
