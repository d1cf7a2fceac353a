"""Shard a model after it has been exported.

Names load on first use, so importing the package imports neither jax nor jaxlib.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tenzr_mlir import passes, sharding, testing
    from tenzr_mlir.analysis.schema import (
        Collective,
        FinalSharding,
        Finding,
        HostMemory,
        KernelCall,
        ScopeMemory,
        ScopeTime,
        ValueLayout,
    )
    from tenzr_mlir.api.autoshard import autoshard
    from tenzr_mlir.api.check import CheckReport, ResultCheck, check
    from tenzr_mlir.api.explain import Report, explain
    from tenzr_mlir.api.export import export
    from tenzr_mlir.api.extract_plan import extract_plan
    from tenzr_mlir.api.jit import ShardedFunction, jit
    from tenzr_mlir.api.lift_constants import lift_constants
    from tenzr_mlir.api.load import load, loads
    from tenzr_mlir.api.program import Program
    from tenzr_mlir.api.shard import resolve, shard
    from tenzr_mlir.cost.hardware import Hardware
    from tenzr_mlir.cost.memory import Memory
    from tenzr_mlir.model.model import Value
    from tenzr_mlir.model.tensors import Tensor
    from tenzr_mlir.plan.kernel_rule import KernelRule
    from tenzr_mlir.plan.microbatches import Microbatches
    from tenzr_mlir.plan.plan import Plan
    from tenzr_mlir.plan.resolution import Constraint, Placement, Resolution, RuleMatch
    from tenzr_mlir.plan.rules import PathRule, Rule
    from tenzr_mlir.report.diff import Change
    from tenzr_mlir.sharding import (
        UNCONSTRAINED,
        Dim,
        Mesh,
        NamedSharding,
        P,
        PartitionSpec,
        ShardingAnalysis,
        SubAxis,
        analyze_sharding,
        format_shardy_module_header,
    )
    from tenzr_mlir.support.errors import TenzrError, TenzrWarning

__version__ = "0.1.0"

__all__ = [
    "UNCONSTRAINED",
    "Change",
    "CheckReport",
    "Collective",
    "Constraint",
    "Dim",
    "FinalSharding",
    "Finding",
    "Hardware",
    "HostMemory",
    "KernelCall",
    "KernelRule",
    "Memory",
    "Mesh",
    "Microbatches",
    "NamedSharding",
    "P",
    "PartitionSpec",
    "PathRule",
    "Placement",
    "Plan",
    "Program",
    "Report",
    "Resolution",
    "ResultCheck",
    "Rule",
    "RuleMatch",
    "ScopeMemory",
    "ScopeTime",
    "ShardedFunction",
    "ShardingAnalysis",
    "SubAxis",
    "Tensor",
    "TenzrError",
    "TenzrWarning",
    "Value",
    "ValueLayout",
    "analyze_sharding",
    "autoshard",
    "check",
    "explain",
    "export",
    "extract_plan",
    "format_shardy_module_header",
    "jit",
    "lift_constants",
    "load",
    "loads",
    "passes",
    "resolve",
    "shard",
    "sharding",
    "testing",
]

# Where to look for a name, the cheapest import first.
_HOMES = (
    "support.errors",
    "cost.hardware",
    "sharding",
    "model.tensors",
    "model.model",
    "plan.rules",
    "plan.plan",
    "plan.resolution",
    "analysis.schema",
    "report.diff",
    "api.load",
    "api.shard",
    "api.extract_plan",
    "api.lift_constants",
    "api.explain",
    "api.autoshard",
    "api.check",
    "api.export",
    "api.jit",
)


def __getattr__(name: str) -> Any:
    if name in ("passes", "sharding", "testing"):
        return import_module(f"{__name__}.{name}")
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    homes = (vars(import_module(f"{__name__}.{home}")) for home in _HOMES)
    globals()[name] = next(home[name] for home in homes if name in home)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
