"""`autoshard(measure=N)`. Most cases run in this process, as they do for a caller with GPUs."""

import re
import signal

import jax
import jax.numpy as jnp
import pytest
from support import normal
from tiny_training import SLOW, training_step

import tenzr_mlir as tz
from tenzr_mlir.analysis.plan_records import FailedRun, Measurement
from tenzr_mlir.api import measure, step_timer
from tenzr_mlir.api.program import artifact_of
from tenzr_mlir.support.worker_process import WorkerCrash


@pytest.fixture
def here(monkeypatch):
    monkeypatch.setattr(measure, "_holds_accelerators", lambda: True)
    monkeypatch.setattr(step_timer, "_ENOUGH_SECONDS", 0)


def measured(count, **options):
    said = []
    options = {"hardware": SLOW, "remat": False, "progress": said.append, **options}
    return tz.autoshard(training_step(), 2, measure=count, **options), said


def test_the_command_runs_a_plan_in_a_process_of_its_own(command, tmp_path):
    training_step().save(model := tmp_path / "m.jaxexport")
    # This process has eight devices, so the plan could not have run in it.
    done = command("auto --mesh 16 --flops 1e9 --strategy data=8,tensor=2 --measure 1", model)
    comment = tz.Plan.loads(done.stdout).comment
    assert "Measured on 16 virtual CPU devices" in comment
    assert re.search(r"\(this plan\) ran in [\d.]+ .s, with a peak of .*iB. Predicted: ", comment)
    assert re.search("Predicted +Measured +Predicted peak +Measured peak", done.stderr)


def test_the_fastest_run_wins_over_the_prediction(here, monkeypatch):
    meshes, seconds = [], iter([3.0, 2.0, 1.0])

    def time_step(program, dims):
        meshes.append(program.mesh)
        return step_timer.time_step(program, dims)._replace(seconds=next(seconds))

    monkeypatch.setattr(measure, "time_step", time_step)
    plan, said = measured(3)
    assert plan.mesh == meshes[2] != meshes[0]
    assert re.findall(r"ran in (\d) s", plan.comment) == ["1", "2", "3"]
    assert "ran 3.0x slower" in said[-1] or "ran 3.0x slower" in said[-2]


def test_a_plan_that_runs_out_of_memory_loses(here, monkeypatch, tmp_path):
    room = iter([1, 2**40])
    monkeypatch.setattr(step_timer, "_host_memory", lambda: next(room))
    plan, _ = measured(2, html=tmp_path / "plans.html")
    first, second = (line for line in plan.comment.splitlines() if line.startswith("- "))
    assert "(this plan) ran in" in first and "ran out of memory. The devices need" in second
    assert "It ran out of memory." in (tmp_path / "plans.html").read_text()


def test_an_observed_peak_over_the_limit_loses_and_no_plan_at_all_is_an_error(here, monkeypatch):
    monkeypatch.setattr(measure, "time_step", lambda *_: Measurement(1.0, 3, 2**31, True))
    with pytest.raises(tz.TenzrError, match=r"(?s)No plan that was .*2.0 GiB is over the limit"):
        measured(1, memory_limit="1GiB", compiler="none")


@pytest.mark.parametrize(
    ("status", "stderr", "is_out_of_memory"),
    [(-signal.SIGKILL, "", True), (-signal.SIGABRT, "std::bad_alloc", True), (1, "Boom", False)],
)
def test_a_process_that_dies_is_a_failed_run(here, monkeypatch, status, stderr, is_out_of_memory):
    def die(*_):
        raise WorkerCrash(status, stderr)

    bench = measure.Bench(artifact_of(training_step()), tz.Mesh([2], ["x"]))
    monkeypatch.setattr(bench, "_runs_here", False)
    monkeypatch.setattr(measure, "ask_worker", die)
    run = bench.measure(training_step(), {})
    assert isinstance(run, FailedRun) and run.is_out_of_memory == is_out_of_memory


def test_other_devices_are_a_warning_and_an_export_that_they_cannot_run_an_error(here):
    with pytest.warns(tz.TenzrWarning, match="for h100, but are measured on 2 virtual CPU"):
        measured(1, hardware="h100", compiler="none", strategy={"data": 2})
    for_gpus = jax.export.export(jax.jit(jnp.dot), platforms=["cuda"])(normal(8, 8), normal(8, 8))
    said = []
    with pytest.raises(tz.TenzrError, match="--measure: The export is for cuda"):
        tz.autoshard(for_gpus, 2, measure=1, progress=said.append)
    assert not said  # it is refused before the search
    for count in (0, 1.5, True):
        with pytest.raises(tz.TenzrError, match="measure is how many plans"):
            tz.autoshard(for_gpus, 2, measure=count)


def test_an_allocators_peak_counts_only_if_the_runs_raised_it():
    def stats(in_use, peak):
        return {"bytes_in_use": in_use, "peak_bytes_in_use": peak}

    readings = [(stats(10, 50), stats(60, 110)), (stats(0, 0), stats(40, 70))]
    assert step_timer.observed_peak(readings) == 100
    assert step_timer.observed_peak([(stats(10, 500), stats(60, 500)), (None, None)]) is None
