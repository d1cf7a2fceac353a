"""The passes, each with its module. `__init__.py` reads this file to load them lazily."""

from .align_branches import AlignBranches as AlignBranches
from .annotate_signature import AnnotateSignature as AnnotateSignature
from .base import Pass as Pass
from .experts.rewrite import RouteExperts as RouteExperts
from .gspmd.export_gspmd import ExportGspmd as ExportGspmd
from .gspmd.import_gspmd import ImportGspmd as ImportGspmd
from .guards.guard_xla_faults import GuardXlaFaults as GuardXlaFaults
from .head.rewrite import ChunkHead as ChunkHead
from .inject_constraints import InjectConstraints as InjectConstraints
from .kernels.split_kernels import SplitKernels as SplitKernels
from .lift_constants import LiftConstants as LiftConstants
from .meshes.declare_mesh import DeclareMesh as DeclareMesh
from .microbatching.rewrite import Microbatch as Microbatch
from .normalize import Normalize as Normalize
from .offload.offload import Offload as Offload
from .pipeline.rewrite import RunInStages as RunInStages
from .remat.rewrite import Rematerialize as Rematerialize
from .shard import Shard as Shard

__all__: list[str]
