"""The commands' arguments and options, each declared once."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

_MODEL_FORMATS = ".jaxexport, .mlir, .mlirbc or .bc."
_PLAN = Option("--plan", metavar="PLAN", help="A plan in TOML.")


def _output(metavar: str, help: str) -> Any:
    return Option("-o", "--output", metavar=metavar, help=help)


def _mesh(help: str) -> Any:
    return Option("--mesh", metavar="AXIS=SIZE,...", help=help)


ModelFile = Annotated[
    Path,
    Argument(
        metavar="MODEL",
        help="A serialized Exported, or StableHLO as text, bytecode or a portable artifact.",
    ),
]
Plan = Annotated[Path | None, _PLAN]
RequiredPlan = Annotated[Path, _PLAN]
MeshSizes = Annotated[str | None, _mesh("Other sizes for the plan's axes.")]
Output = Annotated[
    Path | None, _output("OUT", f"{_MODEL_FORMATS} Without it, text goes to standard output.")
]
PlanOutput = Annotated[Path | None, _output("PLAN", "TOML. Without it, standard output.")]
Json = Annotated[bool, Option("--json", help="Everything, unfolded, as JSON.")]
Everything = Annotated[bool, Option("--all", help="Leave no row out.")]
Imports = Annotated[
    list[str] | None,
    Option(
        "--import",
        metavar="MODULE",
        help="Import this first, to register the pytree types that the file needs. Repeatable.",
    ),
]
InputFiles = Annotated[
    list[str] | None,
    Option(
        "--inputs",
        metavar="[PREFIX=]PATH",
        help=".npz or safetensors, keyed by path; or a checkpoint's folder or index. Repeatable.",
    ),
]
Ignore = Annotated[
    list[str] | None,
    Option(
        "--ignore",
        metavar="PATTERN",
        help="Tensors of the inputs that the model does not take, to leave out. Repeatable.",
    ),
]
Force = Annotated[bool, Option("--force", help="Overwrite even what cannot be made again.")]
Dims = Annotated[
    list[str] | None,
    Option("--dim", metavar="NAME=SIZE", help="A symbolic size. Repeatable."),
]
Seed = Annotated[int, Option("--seed", min=0, metavar="N", help="For inputs that are not given.")]

# check
Sharded = Annotated[
    Path | None, Option("--against", metavar="SHARDED", help="The file that will ship.")
]
Tolerance = Annotated[
    float | None,
    Option("--tolerance", min=0, metavar="ERROR", help="By default it follows the dtype."),
]

# run
TensorOutput = Annotated[
    Path | None, _output("FILE", ".npz or .safetensors. Without it, each result's mean is printed.")
]
Repeat = Annotated[
    int | None, Option("--repeat", min=1, metavar="N", help="Time N steps, and the compile.")
]
Coordinator = Annotated[
    str | None, Option("--coordinator", metavar="HOST:PORT", help="Where process 0 listens.")
]
Processes = Annotated[
    int | None,
    Option("--processes", "--num-processes", min=1, metavar="N", help="How many there are."),
]
ProcessId = Annotated[
    int | None, Option("--process-id", min=0, metavar="N", help="Which of them this is.")
]
DetectCluster = Annotated[bool, Option("--detect-cluster", help="Let JAX find those three itself.")]
Timeout = Annotated[
    int, Option("--timeout", min=1, metavar="SECONDS", help="Until a silent process is dead.")
]

# explain and auto
MemoryLimit = Annotated[
    str | None,
    Option("--memory-limit", metavar="SIZE", help="Of one device's peak, such as 16GiB, or none."),
]
Preset = Annotated[
    str | None,
    Option("--hardware", metavar="NAME", help="Such as h100 or tpu-v5p, or a cluster's TOML file."),
]
Flops = Annotated[
    float | None, Option("--flops", metavar="RATE", help="Of one device, per second.")
]
Bandwidth = Annotated[
    str | None,
    Option("--bandwidth", metavar="RATE", help="Bytes a second: 1e11, or data=2.5e10,model=4e11."),
]
Latency = Annotated[
    float | None, Option("--latency", metavar="SECONDS", help="Of each collective.")
]
Compiled = Annotated[bool, Option("--compiled", help="Ask XLA itself, in place of the estimate.")]
Compiler = Annotated[
    Literal["gpu", "cpu", "none"] | None,
    Option("--compiler", help="Which of XLA's compilers counts. With none, the estimate does."),
]
Hlo = Annotated[
    Path | None, Option("--hlo", metavar="FILE", help="Compile, and keep the compiled module.")
]
Html = Annotated[Path | None, Option("--html", metavar="FILE", help="Also write a page.")]
Baseline = Annotated[
    Path | None,
    Option(
        "--against",
        metavar="FILE",
        help="Show only what differs from another plan (.toml), or from a saved --json report.",
    ),
]
WireLimit = Annotated[
    str | None,
    Option("--wire-limit", metavar="SIZE", help="Of one device's wire bytes, such as 2GB."),
]
ReplicatedLimit = Annotated[
    str | None,
    Option("--replicated-limit", metavar="SHARE", help="Of the weights' bytes, such as 10%."),
]
RedundancyLimit = Annotated[
    str | None,
    Option("--redundancy-limit", metavar="RATIO", help="Of the weights' copies, such as 1.1."),
]
WeightsPattern = Annotated[
    str | None, Option("--weights", metavar="PATTERN", help="The arguments that count as weights.")
]
MeshToPlan = Annotated[str | None, _mesh("The mesh; or a number of devices, to choose its shape.")]
Pinned = Annotated[Path | None, Option("--plan", metavar="PINNED", help="Rules to plan around.")]
ArgsFrom = Annotated[
    Path | None,
    Option("--args-from", metavar="PLAN", help="Pin those of its argument rules that apply here."),
]
ArgumentsOnly = Annotated[bool, Option("--arguments-only", help="Find a plan with no value rules.")]
MicrobatchCount = Annotated[
    int | None,
    Option("--microbatches", min=1, metavar="N", help="By default the fewest that are of use."),
]
BatchArgs = Annotated[
    str | None,
    Option("--batch-args", metavar="PATTERN", help="What microbatches split. Inferred by default."),
]

# lift
RequiredOutput = Annotated[Path, _output("OUT", _MODEL_FORMATS)]
WeightsFile = Annotated[
    Path, Option("--weights", metavar="FILE", help="The values, as safetensors or .npz.")
]
MinBytes = Annotated[str, Option("--min-bytes", metavar="SIZE", help="Smaller constants stay.")]

# convert
Annotations = Annotated[Literal["shardy", "gspmd"], Option("--to", help="Which annotations.")]
MeshForShardy = Annotated[str | None, _mesh("The mesh for Shardy. Inferred by default.")]
