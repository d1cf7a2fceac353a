import sys
import warnings
from typing import NamedTuple

import pytest

from tenzr_mlir.cli import device_fallback
from tenzr_mlir.cli.commands import run_command
from tenzr_mlir.runtime.devices import Provided


class Finished(NamedTuple):
    status: int
    stdout: str
    stderr: str


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs a command line of `tenzr` in this process, which spares it the start of JAX."""
    # The tests have their devices. Making new ones would take them from all later tests.
    monkeypatch.setattr(device_fallback, "provide_devices", lambda *_: Provided("Running."))

    def run(line):
        monkeypatch.setattr(sys, "argv", ["tenzr", *line.split()])
        monkeypatch.setattr(sys, "path", list(sys.path))
        with warnings.catch_warnings():
            try:
                status = run_command()
            except SystemExit as ending:
                status = ending.code
        return Finished(status, *capsys.readouterr())

    return run
