import csv
import os
import statistics
import sys
from pathlib import Path

from gpu.stock import OPTIONS
from reporting import header, row

import tenzr_mlir as tz
from published.transformer import Run


def predict(published):
    run = Run(published)
    # The GPU runs overlapped their collectives, and multiplied with cuBLAS.
    as_run = tz.shard(run.export(), tz.Plan(run.mesh, compiler_options=OPTIONS))
    report = tz.explain(as_run, hardware=published["preset"])
    measured = float(published["step_time_s"])
    error = report.step_seconds / measured - 1
    row(
        published["id"],
        published["source_repo"],
        f"{measured * 1e3:,.1f}",
        f"{report.step_seconds * 1e3:,.1f}",
        f"{error:+.0%}",
    )
    return abs(error)


def main(words):
    table = Path(os.environ["TENZR_PUBLIC_FILES"], "measured", "rows.csv")
    runs = csv.DictReader(table.read_text().splitlines())
    header("Run", "Published by", "Measured, ms", "Estimate, ms", "Error")
    errors = [predict(each) for each in runs if all(word in each["id"] for word in words)]
    print(f"\nThe mean error is {statistics.mean(errors):.1%}, and the worst {max(errors):.0%}.")


main(sys.argv[1:])
