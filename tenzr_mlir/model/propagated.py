"""What Shardy chooses for the arguments and results that are open."""

from tenzr_mlir.ir.bindings import ir
from tenzr_mlir.ir.calls import entry_function
from tenzr_mlir.ir.ops import signature_types
from tenzr_mlir.ir.propagation import propagated
from tenzr_mlir.model.signature import Outline, Signature, read_signature

_SMALLEST_SAMPLE = 128


def propagated_signature(module: ir.Operation, outline: Outline | None, devices: int) -> Signature:
    # A symbolic size stands in as one that every axis divides.
    size = -(-_SMALLEST_SAMPLE // devices) * devices
    types = signature_types(entry_function(module), "arg_attrs")
    shapes = {}
    for slot in read_signature(module, outline).arguments:
        if slot.position is not None and slot.type.nbytes is None:
            physical = ir.RankedTensorType(types[slot.position]).shape
            sample = outline.arguments[slot.number].sample if outline else None
            known = sample(size) if sample else []
            shapes[slot.position] = [
                *known,
                *(n if n >= 0 else size for n in physical[len(known) :]),
            ]
    answer = propagated(module, shapes)
    return read_signature(answer.operation, outline)
