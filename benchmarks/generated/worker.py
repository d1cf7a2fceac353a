"""Running cases in a child process, since XLA aborts on some of its faults."""

import multiprocessing
import os
import tempfile
from functools import lru_cache
from pathlib import Path

from libraries import library_step

from generated.cases import generate
from generated.compare import difference, unsharded_result
from generated.estimates import estimate_errors
from generated.microbatches import outcome
from generated.training import properties, random_model
from generated.training.stages import staged_model, stages

UNSHARDED = "unsharded"
TRAINING_STEPS = {"training": random_model, "libraries": library_step, "pipelines": staged_model}
_TIMEOUT_SECONDS = 120
_RUNS_PER_PROCESS = 1000  # JAX keeps every executable, and each holds memory mappings


class Worker:
    """A child process that is started again whenever it dies."""

    def __init__(self, ops, runs_per_process=_RUNS_PER_PROCESS):
        self._ops, self._runs_per_process = ops, runs_per_process
        self._process, self._runs = None, 0

    def __enter__(self):
        self._log = tempfile.NamedTemporaryFile()
        return self

    def __exit__(self, *_):
        self._stop()
        self._log.close()

    def run(self, seed, plan_name):
        """Describes how one run of a case fails, or returns None if it gives the right numbers."""
        return self._ask("numbers", seed, plan_name)

    def estimate(self, seed, plan_name):
        """Returns the `Errors` of a case's estimate, or describes why it has none."""
        return self._ask("estimate", seed, plan_name)

    def split(self, seed, kind):
        """Returns the `outcome` of a program in microbatches."""
        return self._ask("microbatches", seed, kind)

    def rewrite(self, kind, seed, name):
        """Returns the verdict and the reason if one of `TRAINING_STEPS` lacks a property."""
        answer = self._ask(kind, seed, name)
        return (properties.FAILURE, answer) if isinstance(answer, str) else answer

    def _ask(self, *request):
        if self._process is None:
            self._start()
        self._runs += 1
        self._pipe.send(request)
        if not self._pipe.poll(_TIMEOUT_SECONDS):
            self._stop()
            return f"no answer in {_TIMEOUT_SECONDS} s"
        try:
            answer = self._pipe.recv()
        except EOFError:
            status, lines = self._stop(), Path(self._log.name).read_text(errors="replace")
            fatal = [line for line in lines.splitlines() if line.startswith(("F", "LLVM"))]
            return f"the process died with status {status}: {' '.join(fatal[-1:])}"
        if self._runs % self._runs_per_process == 0:
            self._stop()
        return answer

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self._ops, self._log.name))
        self._process.start()
        theirs.close()

    def _stop(self):
        process, self._process = self._process, None
        if process is None:
            return None
        self._pipe.close()
        process.join(5)
        process.kill()
        process.join()
        return process.exitcode


def _serve(pipe, ops, log):
    os.dup2(os.open(log, os.O_WRONLY | os.O_TRUNC), 2)

    @lru_cache(maxsize=1)
    def prepared(seed):
        case = generate(seed, ops)
        return case, unsharded_result(case)

    def answer(task, seed, plan_name):
        if task == "microbatches":
            return outcome(seed, plan_name, ops)
        if task in TRAINING_STEPS:
            holds = stages if task == "pipelines" else properties.PROPERTIES[plan_name]
            return properties.outcome(TRAINING_STEPS[task], seed, holds)
        case, expected = prepared(seed)
        if task == "estimate":
            return estimate_errors(case, plan_name)
        return None if plan_name == UNSHARDED else difference(case, plan_name, expected)

    while True:
        try:
            request = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send(answer(*request))
        except Exception as error:  # every failure is a finding, for the parent to report
            pipe.send(f"{type(error).__name__}: {' '.join(str(error).split())[:400]}")
