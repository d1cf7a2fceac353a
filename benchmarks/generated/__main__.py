"""Check generated programs: PYTHONPATH=benchmarks python -m generated COMMAND --seeds 0..99"""

import argparse
import os
import sys
from collections import Counter
from itertools import product

import jax

from generated.cases import generate
from generated.compare import PLANS, unguarded_fault
from generated.coverage import reached, stablehlo_ops
from generated.estimates import TOLERANCE, Errors
from generated.microbatches import KINDS, REFUSED, SKIPPED
from generated.steps import OPS
from generated.training.properties import FAILURE, PROPERTIES
from generated.worker import TRAINING_STEPS, UNSHARDED, Worker


def numbers(options):
    """Run each program unsharded and under each kind of plan, and compare the results."""
    counts = Counter()
    with Worker(options.ops) as worker:
        for seed in options.seeds:
            if failure := worker.run(seed, UNSHARDED):
                print(f"seed {seed} is skipped, as it fails unsharded: {failure}", flush=True)
                continue
            counts["programs"] += 1
            for name in options.plans:
                counts["runs"] += 1
                if failure := worker.run(seed, name):
                    known = unguarded_fault(failure)
                    counts["known faults" if known else "failures"] += 1
                    print(f"seed {seed}, {name} plan: {known or failure}", flush=True)
    nouns = ("programs", "runs", "known faults", "failures")
    totals = ", ".join(f"{counts[noun]} {noun}" for noun in nouns)
    print(f"jax {jax.__version__}: {totals}")
    return bool(counts["failures"])


def estimates(options):
    """Count the programs whose estimated wire bytes or peak are far from the compile's."""
    with Worker(options.ops) as worker:
        for name in options.plans:
            compared = []
            for seed in options.seeds:
                answer = worker.estimate(seed, name)
                if not isinstance(answer, Errors):
                    print(f"seed {seed}, {name} plan is skipped: {answer}", flush=True)
                    continue
                compared.append(answer)
                if any(answer):
                    print(f"seed {seed}, {name} plan: {answer}", flush=True)
            wire, peak = (sum(off) / len(compared) for off in zip(*compared, strict=True))
            print(
                f"jax {jax.__version__}, {name} plan, {len(compared)} programs: more than "
                f"{TOLERANCE:.0%} off are {wire:.1%} in wire bytes and {peak:.1%} in the peak"
            )


def microbatches(options):
    """Run programs in microbatches, and compare the results with the unsplit ones."""
    failures = 0
    with Worker(options.ops) as worker:
        for kind in options.kinds:
            counts = Counter()
            for seed in options.seeds:
                if (answer := worker.split(seed, kind) or "") == SKIPPED:
                    continue
                known = unguarded_fault(answer)
                verdict = "known faults" if known else "failures" if answer else "right"
                verdict = "refused" if answer.startswith(REFUSED) else verdict
                counts[verdict] += 1
                if answer and (kind, verdict) != ("arbitrary", "refused"):
                    print(f"seed {seed}, {kind}: {known or answer}", flush=True)
            nouns = ("right", "refused", "known faults", "failures")
            totals = ", ".join(f"{counts[noun]} {noun}" for noun in nouns)
            print(f"jax {jax.__version__}, {kind} programs: {totals}")
            failures += counts["failures"]
    return bool(failures)


def training(options):
    """Give generated training steps remat, a chunked head and offload, and check the outcome."""
    counts = {name: Counter() for name in options.properties}
    with Worker(None, runs_per_process=30) as worker:
        for seed, name in product(options.seeds, options.properties):
            verdict, reason = worker.rewrite(options.command, seed, name) or ("right", "")
            verdict = "known faults" if unguarded_fault(reason) else verdict
            counts[name][verdict] += 1
            if reason:
                model = TRAINING_STEPS[options.command](seed)
                print(f"seed {seed}, {name}, {verdict}: {reason}\n  {model}", flush=True)
    for name, verdicts in counts.items():
        totals = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())
        print(f"jax {jax.__version__}, {name}: {totals}")
    return any(verdicts[FAILURE] for verdicts in counts.values())


def libraries(options):
    """Do the same to the models of Flax, Equinox and tunix. Each has every 13th seed."""
    return training(options)


def pipelines(options):
    """Run generated training steps in stages, and compare the results with the unsplit ones."""
    options.properties = ["stages"]
    return training(options)


def coverage(options):
    """Count the programs that hold each StableHLO op, and list the ops that none holds."""
    counts = reached(generate(seed, options.ops) for seed in options.seeds)
    for kind, count in counts.most_common():
        print(f"{count:6} {kind}")
    print("Not reached:", *sorted(stablehlo_ops() - counts.keys()))


def show(options):
    """Print each program's steps and its random plan."""
    for seed in options.seeds:
        case = generate(seed, options.ops)
        print(f"# seed {seed}\n{case.description}\n\n{case.plan.dumps()}")


def seeds(text):
    first, _, last = text.partition("..")
    return range(int(first), int(last or first) + 1)


def main():
    functions = numbers, estimates, microbatches, training, libraries, pipelines, coverage, show
    commands = {each.__name__: each for each in functions}
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="\n".join(f"{name}: {each.__doc__}" for name, each in commands.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=commands)
    parser.add_argument("--seeds", type=seeds, default="0..99", help="N, or FIRST..LAST")
    parser.add_argument("--ops", nargs="+", choices=OPS, help="draw one step, from these ops")
    parser.add_argument("--plans", nargs="+", choices=PLANS, default=list(PLANS))
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--properties", nargs="+", choices=PROPERTIES, default=list(PROPERTIES))
    parser.add_argument("--optimize", action="store_true", help="let LLVM optimize; it is slower")
    options = parser.parse_args()
    # The worker process inherits these.
    os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="8")
    if not options.optimize:
        flags = os.environ.get("XLA_FLAGS", "")
        os.environ["XLA_FLAGS"] = f"{flags} --xla_backend_optimization_level=0"
    sys.exit(commands[options.command](options))


if __name__ == "__main__":
    main()
