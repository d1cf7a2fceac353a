"""Keeping context parallelism's gradient reductions out of the pipeline's ticks.

The axes that split the sequence stay automatic, so XLA would all-reduce each layer's gradient at
every tick. Instead, a matmul that sums over the tokens gets a batch dimension for those devices,
and so does its accumulator:

    dw += einsum("btd,btf->df", x, dy)    ->    dw += einsum("bctd,bctf->cdf", x, dy)
"""

from tenzr_mlir.ir.bindings import SsaValue, ir, stablehlo
from tenzr_mlir.ir.op_kinds import BROADCAST, CONSTRAINT, CONVERT, RESHAPE, TRANSPOSE
from tenzr_mlir.ir.ops import attribute
from tenzr_mlir.ir.values import defining_op, element_type, shape_of
from tenzr_mlir.passes.microbatching.local_sums import DOT, DOT_NUMBERS, keep_shards_apart
from tenzr_mlir.passes.pipeline.axes import PipelineAxes
from tenzr_mlir.sharding import Dim, PartitionSpec
from tenzr_mlir.sharding.named import DeclaredMesh

_LISTS_OF_DIMS = {TRANSPOSE: "permutation", BROADCAST: "broadcast_dimensions"}


def sum_on_each_device(part: SsaValue, axes: PipelineAxes) -> bool:
    """Gives a microbatch's part of a sum the devices' dimension, if it is a view of a matmul."""
    first, views, value = Dim(tuple(axes.context)), [], part
    while view := defining_op(value, CONVERT, CONSTRAINT, RESHAPE, TRANSPOSE, BROADCAST):
        views.append(view)
        value = view.operands[0]
    dot, shards = defining_op(value, DOT), axes.size(*axes.context)
    if dot is None or any(len(list(op.result.uses)) > 1 for op in (dot, *views)):
        return False
    numbers = stablehlo.DotDimensionNumbers(attribute(dot, DOT_NUMBERS))
    pairs = zip(numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions, strict=True)
    # The sequence comes after the batch. Any other choice would be right too, but slower.
    pair = max(pairs, default=None)
    if pair is None or shape_of(dot.operands[0])[pair[0]] % shards:
        return False
    keep_shards_apart(dot, {pair: shards})
    for view in reversed(views):
        _add_first_dimension(view, shards, first, axes.mesh)
    return True


def _add_first_dimension(view: ir.Operation, size: int, dim: Dim, mesh: DeclaredMesh) -> None:
    shape = shape_of(view.result)
    view.result.set_type(ir.RankedTensorType.get([size, *shape], element_type(view.result)))
    if name := _LISTS_OF_DIMS.get(view.name):
        view.attributes[name] = ir.DenseI64ArrayAttr.get(
            [0, *(n + 1 for n in attribute(view, name))]
        )
    elif view.name == CONSTRAINT:  # it may have split the weight along these very axes
        view.attributes["sharding"] = mesh.sharding(
            PartitionSpec(dim, *[Dim(open=True)] * len(shape))
        )
