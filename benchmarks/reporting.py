"""What the benchmarks share: arguments, Markdown tables, CPU time, and peaks of memory on Linux."""

import os
import resource
from pathlib import Path


def parse_cases(parser, cases):
    """Returns the arguments, and the names of the cases that their words choose."""
    parser.add_argument("words", nargs="*", help="run only the cases whose names have all of these")
    args = parser.parse_args()
    names = [name for name in cases if all(word in name for word in args.words)]
    if not names:
        parser.error("No case's name has all of these words.")
    return args, names


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def header(*cells):
    row(*cells)
    row(*["---"] * len(cells))


def table(columns, rows):
    header(*columns)
    for cells in rows:
        row(*cells)
    print()


def cpu_seconds():
    """Includes the subprocesses that have ended."""
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system


def own_peak_bytes():
    # getrusage would give the peak of the process that started this one.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024


def child_peak_bytes():
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
