"""Runs one of this package's modules in a process of its own, which may crash or be killed.

The module gets a folder as its argument. There it finds a pickled request, and leaves an answer.
"""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

_REQUEST, _ANSWER = "request.pickle", "answer.pickle"


class WorkerCrash(Exception):
    """The process ended without an answer. `status` is negative for a signal."""

    def __init__(self, status: int, stderr: str) -> None:
        lines = stderr.strip().splitlines() or ["it left no message"]
        self.status = status
        self.ending = f"status {status}" if status > 0 else signal.strsignal(-status)
        # The log line of a failed CHECK starts with F, for fatal.
        self.cause = next((line for line in lines if line.startswith("F")), lines[-1])


def ask_worker(module: str, request: object, folder: Path, environment: Mapping[str, str]) -> Any:
    (folder / _REQUEST).write_bytes(pickle.dumps(request))
    finished = subprocess.run(
        [sys.executable, "-P", "-m", module, str(folder)],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    if finished.returncode:
        raise WorkerCrash(finished.returncode, finished.stderr)
    return pickle.loads((folder / _ANSWER).read_bytes())


def serve(answer: Callable[[Any, Path], object]) -> None:
    """Is a worker's main function. `answer` takes the request and the folder."""
    folder = Path(sys.argv[1])
    request = pickle.loads((folder / _REQUEST).read_bytes())
    (folder / _ANSWER).write_bytes(pickle.dumps(answer(request, folder)))
