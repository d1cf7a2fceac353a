"""The options that several commands share. Each takes its name from its parameter."""

from typing import Any

from typer import Argument, Option


def option(metavar: str, help: str, *names: str, default: Any = None, **limits: Any) -> Any:
    """Declares an option that takes a value. With the default `...`, it is required."""
    return Option(default, *names, metavar=metavar, help=help, **limits)


def repeatable(metavar: str, help: str, *names: str) -> Any:
    return option(metavar, f"{help} Repeatable.", *names, default=[])


MODEL = Argument(
    metavar="MODEL",
    help="A serialized Exported, or StableHLO as text, bytecode or a portable artifact.",
)
PLAN = option("PLAN", "A plan in TOML.", "--plan")
MESH = option("AXIS=SIZE,...", "Other sizes for the plan's axes.")
DIMS = repeatable("NAME=SIZE", "A symbolic size.", "--dim")
IMPORTS = repeatable(
    "MODULE", "Import this first, to register the pytree types that the file needs.", "--import"
)
BATCH = option("PATTERN", "The arguments that hold the batch. Found by default.")

OUT = ("-o", "--output")
MODEL_OUTPUT = option(
    "OUT", ".jaxexport, .mlir, .mlirbc or .bc. Without it, text goes to standard output.", *OUT
)
PLAN_OUTPUT = option("PLAN", "TOML. Without it, standard output.", *OUT)
FORCE = Option(False, "--force", help="Overwrite even what cannot be made again.")
JSON = Option(False, "--json", help="Everything, unfolded, as JSON.")
ALL = Option(False, "--all", help="Leave no row out.")

INPUTS = repeatable(
    "[PREFIX=]PATH", ".npz or safetensors, keyed by path; or a checkpoint's folder or index."
)
IGNORE = repeatable("PATTERN", "Tensors of the inputs that the model does not take, to leave out.")
SEED = option("N", "For inputs that are not given.", default=0, min=0)

STRATEGY = option(
    "DEGREE=N,...", "Pin degrees, as fsdp=2,tensor=4; or `search`, to add the solver's plans."
)
MICROBATCHES = option("N", "By default the fastest number that fits.", min=1)
NO_REMAT = Option(False, "--no-remat", help="Keep the model's own remat and head.")
NO_OFFLOAD = Option(False, "--no-offload", help="Never put state in host memory.")

MEMORY_LIMIT = option("SIZE", "Of one device's peak, such as 16GiB, or none.")
COMPILER = Option(None, help="Which of XLA's compilers to ask. With none, the estimate is used.")
HARDWARE = option("NAME", "Such as h100 or tpu-v5p, or a cluster's TOML file.")
FLOPS = option("RATE", "Of one device, per second.")
BANDWIDTH = option("RATE", "Bytes a second: 1e11, or data=2.5e10,model=4e11.")
LATENCY = option("SECONDS", "Of each collective.")
