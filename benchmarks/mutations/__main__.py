"""Count the right plans that `tz.check` passes and the faults that it catches.

PYTHONPATH=benchmarks python -m mutations [--only mlp/adam/bf16] [--seeds 0 1 2]
"""

import argparse
import sys
from collections import Counter
from fnmatch import fnmatch
from functools import partial
from itertools import cycle, product

import jax
from reporting import table

from mutations.models import MODELS
from mutations.subjects import OPTIMIZERS, PRECISIONS, decoding, training, trials


def subjects():
    """Yields the name and the maker of each. Only the MLP meets every optimizer."""
    others = [model for model in MODELS if model != "mlp"]
    chosen = [
        *product(["mlp"], OPTIMIZERS, PRECISIONS),
        *product(others, ["adamw"], ["f32", "mixed"]),
    ]
    chosen += zip(others, ["momentum", "adam", "adafactor", "sgd"], cycle(["bf16"]))
    for model, optimizer, precision in chosen:
        yield f"{model}/{optimizer}/{precision}", partial(training, model, optimizer, precision)
    for steps, precision in product((1, 8), ("f32", "bf16")):
        yield f"decode/{steps}/{precision}", partial(decoding, steps, precision)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=["*"], help="patterns of subjects' names")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 8)
    right, total = Counter(), Counter()
    for name, make in subjects():
        if not any(fnmatch(name, pattern) for pattern in options.only):
            continue
        subject = make(seed=options.seeds[0])
        for change, inputs, report in trials(subject, options.seeds):
            key = (change, "seeded" if inputs == "seeded" else "real")
            total[key] += 1
            if report.ok == (change in subject.plans):
                right[key] += 1
            else:
                worst = max(report.results, key=lambda result: (not result.ok, result.error))
                verdict = "passes" if report.ok else "fails"
                figures = f"{worst.path}: {worst.error:.1e} against {worst.tolerance:.1e}"
                print(f"{name}, {inputs}: {change} {verdict}; {figures}", flush=True)
        print(f"{name} is done.", file=sys.stderr)
        jax.clear_caches()
    rows = (
        (
            change,
            *(f"{right[change, kind]} of {total[change, kind]}" for kind in ("seeded", "real")),
        )
        for change in dict.fromkeys(change for change, _ in total)
    )
    print(f"\nRight verdicts, on jax {jax.__version__}:\n")
    table(("Plan or fault", "Seeded inputs", "Real inputs"), rows)
    return right != total


sys.exit(main())
