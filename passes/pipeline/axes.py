"""The jobs that a mesh's axes have in a pipeline."""

from typing import NamedTuple

from tenzr_mlir.ir.bindings import ir
from tenzr_mlir.ir.ops import attribute, attribute_value
from tenzr_mlir.model.microbatch_records import DATA_AXES
from tenzr_mlir.model.shardings import PLAN_RECORD
from tenzr_mlir.passes.one_rule import find_mesh
from tenzr_mlir.plan.plan import Plan, physical_activations
from tenzr_mlir.sharding import Dim
from tenzr_mlir.sharding.hints import axis_hint
from tenzr_mlir.sharding.named import DeclaredMesh, ways
from tenzr_mlir.sharding.sub_axes import axis_name
from tenzr_mlir.support.errors import TenzrError, quote


class PipelineAxes(NamedTuple):
    mesh: DeclaredMesh
    stage: str
    data: list[str]
    """Those along which each replica runs microbatches of its own."""
    context: list[str]
    """Those that split only the sequence. Like all others, they stay automatic."""

    @classmethod
    def of(cls, module: ir.Operation, stage: str) -> "PipelineAxes":
        mesh = find_mesh(module, None)
        if not mesh.mesh.has_axis(stage):
            hint = axis_hint(stage, mesh.mesh.axis_names)
            raise TenzrError(f"The mesh has no axis {quote(stage)}. {hint}")
        data, context = [name.value for name in attribute(module, DATA_AXES) or ()], []
        text = attribute_value(module, PLAN_RECORD)
        if table := text and physical_activations(Plan.loads(text)):
            if stage in map(axis_name, sum(table.axes.values(), ())):
                raise TenzrError(
                    f"{quote(stage)} splits the layers, so [activations] cannot use it too."
                )
            taken = {*data, *map(axis_name, (*table.batch, *table.features, *table.experts))}
            context = [a for a in mesh.mesh.axis_names if a in table.sequence and a not in taken]
        return cls(mesh, stage, data, context)

    @property
    def manual(self) -> list[str]:
        return [self.stage, *self.data]

    def size(self, *axes: str) -> int:
        return ways(self.mesh.mesh, Dim(axes))
