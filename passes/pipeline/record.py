"""What a pipeline's manual computation says of itself, for reports."""

from typing import NamedTuple

from tenzr_mlir.ir.bindings import ir
from tenzr_mlir.ir.ops import dictionary_attribute
from tenzr_mlir.passes.pipeline.schedule import Schedule

_RECORD = "tenzr.schedule"


class PipelineRecord(NamedTuple):
    schedule: Schedule
    trains: bool
    """Whether it has a backward pass."""


def record_pipeline(manual: ir.Operation, schedule: Schedule, trains: bool) -> None:
    i32 = ir.IntegerType.get_signless(32)
    sizes = {name: ir.IntegerAttr.get(i32, size) for name, size in schedule._asdict().items()}
    manual.attributes[_RECORD] = ir.DictAttr.get({**sizes, "trains": ir.BoolAttr.get(trains)})


def recorded_pipeline(op: ir.Operation) -> PipelineRecord | None:
    """Returns None for any op but a pipeline's manual computation."""
    fields = {name: field.value for name, field in dictionary_attribute(op, _RECORD).items()}
    if fields.keys() != {*Schedule._fields, "trains"}:
        return None
    trains = fields.pop("trains")
    return PipelineRecord(Schedule(**fields), trains)
