"""Finding a plan. The docstring of the `planner` package says how that is done."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

from tenzr_mlir.api.measured_choice import MeasuredChoice
from tenzr_mlir.api.model_to_plan import ModelToPlan, Target
from tenzr_mlir.api.plan_comparison import compare
from tenzr_mlir.api.plan_refusal import refusal
from tenzr_mlir.api.plan_summary import describe_idle_axes, finished_plan
from tenzr_mlir.cost.hardware import Hardware
from tenzr_mlir.plan.plan import Plan
from tenzr_mlir.report.plans import comparison_text, measured_lines
from tenzr_mlir.sharding.coercion import is_integer
from tenzr_mlir.support.errors import TenzrError, quote, warn
from tenzr_mlir.support.files import PathLike, check_writable, write_file
from tenzr_mlir.xla.platforms import Compiler


def autoshard(
    source: Any,
    mesh: Any,
    memory_limit: int | str | None = None,
    hardware: Hardware | str | None = None,
    pinned: Plan | None = None,
    *,
    dims: Mapping[str, int] | None = None,
    progress: Callable[[str], None] | None = None,
    compiler: Compiler | None = None,
    arguments_only: bool = False,
    args_from: Plan | None = None,
    microbatches: int | None = None,
    batch_args: str | None = None,
    strategy: Mapping[str, int] | Literal["search"] | None = None,
    remat: bool = True,
    offload: bool = True,
    measure: int | None = None,
    html: PathLike | None = None,
) -> Plan:
    """Finds a fast, short and lean plan by the model of time. The same input gives the same plan.

    The plan has ordinary rules, and the compiler options under which its figures hold. Its comment
    gives its step time, and whatever was guessed. If none is within the limit, the error says why.

    Args:
        source: Anything that `shard` takes.
        mesh: A mesh, or a number of devices, for which the axes are chosen and named too.
        memory_limit: The bytes of a device that the peak must be within, such as "16GiB", or
            "none". By default, the hardware's memory.
        hardware: The machine to plan for: a Hardware, a preset's name, or a cluster's file.
        pinned: A plan whose rules stay. The rest is planned around them.
        dims: A size for each symbolic dimension.
        progress: A function that is given a line of text at each stage, and at last a table of the
            plans that were scored.
        compiler: Who counts the peak: XLA's "gpu" or "cpu" compiler, or with "none" the estimate.
            By default it is the GPU's for an NVIDIA preset if that is installed, the estimate for
            any other preset, and the CPU's without a preset. The estimate keeps a margin.
        arguments_only: Find a plan with no value rules, whose specs `jax.jit` can take as they are.
        args_from: The plan of a program with the same weights. Its argument rules are pinned, less
            those that do not apply here.
        microbatches: How many the step runs in. By default it is one, unless more are needed to
            meet the limit, or let a faster plan meet it.
        batch_args: A pattern for the arguments whose first dimension is the batch, which data
            parallelism and microbatches split. By default they are found from the dataflow.
        strategy: Degrees to pin, such as `dict(fsdp=2, tensor=4)`, of `data`, `fsdp`, `tensor`,
            `context`, `experts`, `stages` and `spare`; a pipeline's `interleave`; and the switches
            `sequence_parallel` and `zero`. The
            others are searched. With "search", the solver's plans compete too, as they always do
            for a program that has no layers.
        remat: Whether to choose what the layers save for the backward pass, and in how many pieces
            the head runs. With False, both stay as the source or a pinned plan has them.
        offload: Whether optimizer state may go to host memory if no other plan fits.
        measure: Run so many of the best plans on the devices at hand, with seeded inputs, and take
            the fastest. One that runs out of memory loses. The comment then has the measured times.
        html: A file for a page that shows the winner beside the alternatives, and why each lost.
    """
    say = progress or (lambda _: None)
    target = Target.of(hardware, memory_limit, compiler)
    if measure is not None and not (is_integer(measure) and measure > 0):
        raise TenzrError(f"measure is how many plans to run, such as 3; not {quote(measure)}.")
    if html is not None:
        check_writable(html)
    model = ModelToPlan(
        source, pinned, args_from, dims, arguments_only, microbatches, batch_args, remat, offload
    )
    problem = model.problem(mesh, target, strategy, say)
    measured_choice = MeasuredChoice(problem, measure, say) if measure else None
    outcome, runs = problem.solve(say), None
    if not outcome.fits:
        raise refusal(outcome)
    if measured_choice:
        outcome, runs = measured_choice.choose(outcome)

    comparison = compare(model.name, outcome, runs, estimates_recipes=html is not None)
    say(comparison_text(comparison))
    if idle := describe_idle_axes(outcome.chosen):
        say(idle)
    for caveat in (caveats := model.caveats(outcome)):
        warn(caveat)
    plan = finished_plan(outcome, model.pins, [*measured_lines(comparison), *caveats])
    if html is not None:
        from tenzr_mlir.report.html.plans import plans_page  # it imports Jinja

        write_file(html, plans_page(comparison, plan).encode())
    return plan
