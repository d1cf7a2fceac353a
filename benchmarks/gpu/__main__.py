import statistics
import sys

import jax
from reporting import header, row

import tenzr_mlir as tz
from gpu import stock
from gpu.cases import CASES

GIB = 2**30


def errors(report, counted):
    """Returns the relative errors of the peak, the wire bytes and the flops."""
    figures = report.memory.peak, report.wire_bytes, report.flops
    return [figure / truth - 1 for figure, truth in zip(figures, counted, strict=True)]


def percent(error):
    return f"{error:+.1%}" if abs(error) >= 0.0005 else "0.0%"


def measure(name, model):
    exported, sizes = model.export(), dict(model.mesh.shape)
    counted = stock.count(stock.compile_for_h100s(exported, sizes, stock.OPTIONS), model.mesh.size)
    program = tz.shard(exported, tz.Plan(sizes, compiler_options=stock.OPTIONS))
    compiled = errors(tz.explain(program, compiled=True, hardware="h100"), counted)
    estimate = tz.explain(program, hardware="h100")
    estimated = errors(estimate, counted)
    # If the margin covers the error, a limit just below the real peak is seen to be in doubt.
    just_short = tz.explain(program, hardware="h100", memory_limit=counted.peak - 1)
    is_covered = any(each.kind.endswith("memory-limit") for each in just_short.findings)
    row(
        name,
        f"{counted.peak / GIB:.1f} GiB",
        f"{counted.wire_bytes / GIB:.2f} GiB",
        " / ".join(map(percent, compiled)),
        *map(percent, estimated),
        f"{(counted.peak - estimate.memory.peak) / estimate.memory.temporaries:+.0%}",
        "yes" if is_covered else "NO",
    )
    return [abs(each) for each in estimated]


def main(words):
    jax.config.update("jax_platforms", "cpu")
    chosen = {name: each for name, each in CASES.items() if all(word in name for word in words)}
    header(
        *("Step", "Peak", "Wire bytes", "Compiled: peak / wire / flops"),
        *("Estimate: peak", "Wire", "Flops", "Missed / temporaries", "Within the margin"),
    )
    peaks, wires, _ = zip(*(measure(*each) for each in chosen.items()), strict=True)
    for label, found in (("peak", peaks), ("wire bytes", wires)):
        print(
            f"\nThe estimate's {label}: mean {statistics.mean(found):.1%}, worst {max(found):.1%}"
        )


main(sys.argv[1:])
