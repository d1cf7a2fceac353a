"""What a pipeline's ops say of themselves, for reports."""

from typing import NamedTuple

from tenzr_mlir.ir.bindings import SsaValue, ir
from tenzr_mlir.ir.ops import dictionary_attribute
from tenzr_mlir.passes.pipeline.schedule import Schedule

_SCHEDULE = "tenzr.schedule"
RESIDUALS, GRADIENTS = "tenzr.residual_ring", "tenzr.accumulator"
"""On each op that updates such a buffer: the buffer's number."""


class PipelineRecord(NamedTuple):
    """It is on the pipeline's manual computation."""

    schedule: Schedule
    axis: str
    trains: bool
    """Whether it has a backward pass."""
    stacks: int
    """How many of the first operands have a row for each layer."""

    def write(self, manual: ir.Operation) -> None:
        i32, sizes = ir.IntegerType.get_signless(32), self.schedule._asdict()
        fields: dict[str, ir.Attribute] = {n: ir.IntegerAttr.get(i32, sizes[n]) for n in sizes}
        fields["axis"], fields["trains"] = (
            ir.StringAttr.get(self.axis),
            ir.BoolAttr.get(self.trains),
        )
        fields["stacks"] = ir.IntegerAttr.get(i32, self.stacks)
        manual.attributes[_SCHEDULE] = ir.DictAttr.get(fields)


def recorded_pipeline(op: ir.Operation) -> PipelineRecord | None:
    """Returns None for any op but a pipeline's manual computation."""
    fields = {name: field.value for name, field in dictionary_attribute(op, _SCHEDULE).items()}
    if fields.keys() != {*Schedule._fields, *PipelineRecord._fields[1:]}:
        return None
    schedule = Schedule(*map(fields.pop, Schedule._fields))
    return PipelineRecord(schedule, **fields)


def mark_buffer(updated: SsaValue, kind: str, number: int) -> None:
    i32 = ir.IntegerType.get_signless(32)
    ir.OpResult(updated).owner.attributes[kind] = ir.IntegerAttr.get(i32, number)
