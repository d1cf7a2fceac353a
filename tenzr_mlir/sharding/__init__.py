"""Meshes, partition specs and shardings that build real `sdy` attributes."""

from tenzr_mlir.sharding.analysis import (
    ShardingAnalysis,
    analyze_sharding,
    format_shardy_module_header,
)
from tenzr_mlir.sharding.mesh import Mesh
from tenzr_mlir.sharding.named import NamedSharding
from tenzr_mlir.sharding.spec import UNCONSTRAINED, P, PartitionSpec

__all__ = [
    "UNCONSTRAINED",
    "Mesh",
    "NamedSharding",
    "P",
    "PartitionSpec",
    "ShardingAnalysis",
    "analyze_sharding",
    "format_shardy_module_header",
]
