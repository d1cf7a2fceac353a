"""Running a script as both processes of one `jax.distributed` job, on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import jax


def run_on_two_processes(script):
    """Returns what each process printed. The script must call `join` before it uses a device."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    options = {"stdout": subprocess.PIPE, "text": True, "env": os.environ | {"PYTHONPATH": path}}
    children = [subprocess.Popen([sys.executable, script, address, n], **options) for n in "01"]
    try:
        printed = [child.communicate(timeout=200)[0] for child in children]
    finally:
        for child in children:
            child.kill()
    assert [child.returncode for child in children] == [0, 0]
    return printed


def join(devices):
    """Joins the job with that many CPU devices, and returns this process's index."""
    address, index = sys.argv[1], int(sys.argv[2])
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    jax.distributed.initialize(
        address, 2, index, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    return index
