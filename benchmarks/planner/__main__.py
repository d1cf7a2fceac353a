"""Compare the planner with published recipes. Times are modelled from XLA's HLO, not measured.

PYTHONPATH=benchmarks python -m planner [--recipes] [WORD ...]

The score is flops over a fixed rate, plus each collective's wire bytes over its bandwidth, plus
latency. Each case is held to the fastest recipe that fits. "No credit" is the ratio of their times
where no all-reduce counts as a reduce-scatter. All cases take about an hour.

The `sdy` cases are modules of Tenstorrent's tt-mlir (https://github.com/tenstorrent/tt-mlir), with
their authors' shardings, which were made for other hardware. They need TENZR_PUBLIC_FILES.
"""

import argparse
import statistics
import sys

import jax
from reporting import header, row

import tenzr_mlir as tz
from planner.baselines import best, measure_recipes, memory_limit
from planner.cases import DEVICES, HEADROOM, cases
from planner.planned import plan_case


def with_recipes(chosen, cache):
    """Each case, with its recipes' measurements and its limit."""
    measured = {}
    for case in chosen:
        if case.setting not in measured:
            measured[case.setting] = measure_recipes(case, cache)
        recipes = measured[case.setting]
        yield case, recipes, memory_limit(recipes, HEADROOM) if case.is_limited else None


def print_recipes(entries):
    header("Case", "Recipe", "ms", "No credit", "Flops, ms", "Collectives", "Peak, MB", "")
    for case, recipes, limit in entries:
        fastest, _ = best(recipes, case.hardware, limit)
        leanest = min(recipes, key=lambda name: recipes[name].peak)
        for name, each in recipes.items():
            notes = {
                "best": name == fastest,
                "leanest": name == leanest,
                "over the limit": limit and each.peak > limit,
            }
            row(
                case.name,
                name,
                *(f"{each.time(case.hardware, credit) * 1e3:.3f}" for credit in (True, False)),
                f"{each.flops / case.hardware.flops * 1e3:.3f}",
                each.count,
                f"{each.peak / 1e6:.0f}",
                ", ".join(note for note, holds in notes.items() if holds),
            )


def compare(entries):
    """Print a row a case and a summary. Returns the cases that have no valid plan."""
    header(
        *("Case", "Best recipe", "Its ms", "Planner ms", "Ratio", "No credit"),
        *("Peak / limit", "Planning / compile, s", "Rules"),
    )
    credited, uncredited, failures = {}, {}, []
    for case, recipes, limit in entries:
        name, seconds = best(recipes, case.hardware, limit)
        start = (case.name, name, f"{seconds * 1e3:.3f}")
        try:
            planned = plan_case(case, limit)
        except tz.TenzrError as error:
            row(*start, "refused", *[""] * 5)
            failures.append(f"{case.name}: {error}")
            continue
        found = planned.measurement
        # Without the credit, another recipe can be the best.
        for ratios, credit in ((credited, True), (uncredited, False)):
            _, baseline = best(recipes, case.hardware, limit, credit)
            ratios[case.name] = found.time(case.hardware, credit) / baseline
        planning, compiling = planned.planning_seconds, planned.compile_seconds
        row(
            *start,
            f"{found.time(case.hardware) * 1e3:.3f}",
            f"{credited[case.name]:.3f}",
            f"{uncredited[case.name]:.3f}",
            f"{found.peak / limit:.3f}" if limit else "",
            f"{planning:.1f} / {compiling:.1f} = {planning / compiling:.1f}",
            planned.rules,
        )
        if limit and found.peak > limit:
            failures.append(f"{case.name}: a peak of {found.peak:,} bytes is over {limit:,}.")
        if not planned.keeps_layout:
            failures.append(f"{case.name}: the state leaves in another layout than it came in.")
        jax.clear_caches()
    print()
    for label, ratios in (("With the credit", credited), ("Without it", uncredited)):
        if ratios:
            worst = max(ratios, key=ratios.get)
            mean = statistics.geometric_mean(ratios.values())
            print(
                f"{label}: worst ratio {ratios[worst]:.3f} ({worst}), "
                f"geometric mean {mean:.3f} over {len(ratios)} cases."
            )
    return failures


def main():
    parser = argparse.ArgumentParser(prog="python -m planner", description=__doc__)
    parser.add_argument("filter", nargs="*", help="run the cases whose name contains one of these")
    parser.add_argument("--recipes", action="store_true", help="only print each recipe's figures")
    parser.add_argument("--cache", metavar="DIR", help="keep the recipes' measurements here")
    options = parser.parse_args()
    chosen = [each for each in cases() if any(part in each.name for part in options.filter or [""])]
    if not chosen:
        parser.error("no such case; there are " + " ".join(each.name for each in cases()))
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    print(f"jax {jax.__version__}. Times are a model, from XLA's compiled HLO.\n")
    entries = with_recipes(chosen, options.cache)
    if options.recipes:
        print_recipes(entries)
    elif failures := compare(entries):
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
