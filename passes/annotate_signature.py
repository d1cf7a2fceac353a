"""Writing the shardings of arguments and results."""

from functools import cache
from typing import Any

from tenzr_mlir.ir.bindings import ir
from tenzr_mlir.ir.calls import entry_function
from tenzr_mlir.ir.ops import (
    SIDES,
    set_signature_attributes,
    signature_attributes,
    signature_types,
)
from tenzr_mlir.model.shardings import SHARDING
from tenzr_mlir.model.signature import Signature
from tenzr_mlir.plan.resolution import Resolution
from tenzr_mlir.sharding import PartitionSpec
from tenzr_mlir.sharding.named import sharding_attribute
from tenzr_mlir.sharding.spec import padded


def annotate_signature(
    module: ir.Operation, signature: Signature, resolution: Resolution, mesh_symbol: str
) -> None:
    """Set `sdy.sharding` on the entry function. What the source said, and is kept, stays as is."""

    @cache
    def sharding(spec: PartitionSpec, rank: int) -> Any:
        return sharding_attribute(padded(spec, rank), mesh_symbol, module.context)

    entry = entry_function(module)
    placed = (resolution.arguments, resolution.results)
    for side, slots, placements in zip(SIDES, signature, placed, strict=True):
        attributes, types = signature_attributes(entry, side), signature_types(entry, side)
        for slot, placement in zip(slots, placements, strict=True):
            if slot.position is None or placement.origin == "source":
                continue
            if placement.spec is None:
                attributes[slot.position].pop(SHARDING, None)
            else:
                # In the module, a PRNG key has one more dimension than its shape says.
                rank = ir.RankedTensorType(types[slot.position]).rank
                attributes[slot.position][SHARDING] = sharding(placement.spec, rank)
        set_signature_attributes(entry, side, attributes)
