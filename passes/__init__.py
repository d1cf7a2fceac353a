"""Passes that rewrite an `ir.Module` in place, alone or in an MLIR PassManager."""

from tenzr_mlir.passes.align_branches import AlignBranches
from tenzr_mlir.passes.annotate_signature import AnnotateSignature
from tenzr_mlir.passes.base import Pass
from tenzr_mlir.passes.declare_mesh import DeclareMesh
from tenzr_mlir.passes.export_gspmd import ExportGspmd
from tenzr_mlir.passes.guard_xla_faults import GuardXlaFaults
from tenzr_mlir.passes.import_gspmd import ImportGspmd
from tenzr_mlir.passes.inject_constraints import InjectConstraints
from tenzr_mlir.passes.lift_constants import LiftConstants
from tenzr_mlir.passes.microbatch import Microbatch
from tenzr_mlir.passes.normalize import Normalize
from tenzr_mlir.passes.shard import Shard
from tenzr_mlir.passes.split_kernels import SplitKernels

__all__ = [
    "AlignBranches",
    "AnnotateSignature",
    "DeclareMesh",
    "ExportGspmd",
    "GuardXlaFaults",
    "ImportGspmd",
    "InjectConstraints",
    "LiftConstants",
    "Microbatch",
    "Normalize",
    "Pass",
    "Shard",
    "SplitKernels",
]
