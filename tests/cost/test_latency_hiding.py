"""The order in which the estimate expects XLA to run collectives."""

from types import SimpleNamespace

import pytest

from tenzr_mlir.cost.overlap.latency_hiding import hide_latency
from tenzr_mlir.cost.overlap.tasks import Task


@pytest.mark.parametrize(("kind", "is_hidden"), [("all-reduce", True), ("all-to-all", False)])
def test_the_next_layers_gather_overlaps_the_kernel_before_a_blocking_collective(kind, is_hidden):
    counted = SimpleNamespace(collective=SimpleNamespace(kind=kind))
    kernel = Task(0, seconds=5)
    blocking = Task(1, seconds=1, is_collective=True, inputs={kernel}, collectives=[counted])
    gather = Task(2, seconds=5, is_collective=True)
    order = [placed.task for placed in hide_latency([kernel, blocking, gather], early={gather})]
    assert (order[:3] == [gather, kernel, gather]) is is_hidden
