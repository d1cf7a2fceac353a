"""Passes that rewrite an `ir.Module` in place, alone or in an MLIR PassManager."""

from tenzr_mlir.passes.base import Pass
from tenzr_mlir.passes.export_gspmd import ExportGspmd
from tenzr_mlir.passes.import_gspmd import ImportGspmd
from tenzr_mlir.passes.shard import Shard

__all__ = ["ExportGspmd", "ImportGspmd", "Pass", "Shard"]
