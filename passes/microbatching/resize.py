"""Changing the size of the batch in one op: its types, and the attributes that repeat them."""

from collections.abc import Sequence
from fractions import Fraction

from tenzr_mlir.factors.sharding_rule import RULE_ATTRIBUTE, rule_from_attribute, rule_to_attribute
from tenzr_mlir.ir.bindings import ir, stablehlo
from tenzr_mlir.ir.ops import attribute, attribute_value, blocks, nested_ops, update_signature
from tenzr_mlir.kernels.kernel import shape_of
from tenzr_mlir.kernels.lookup import update_sizes
from tenzr_mlir.passes.microbatching.op_kinds import GATHER
from tenzr_mlir.passes.microbatching.op_tree import COMPOSITE, Node

# These attributes have an entry for each dimension of the result.
_SIZES = {
    "stablehlo.slice": ("start_indices", "limit_indices"),
    "stablehlo.dynamic_slice": ("slice_sizes",),
    "stablehlo.pad": ("edge_padding_low", "edge_padding_high"),
}


def resize_values(node: Node, dims: Sequence[int], scale: Fraction) -> None:
    """Scales one dimension of each value that the op defines, or none where `dims` has -1."""
    for value, dim in zip(node.defined, dims, strict=True):
        if dim >= 0:
            shape = _scaled(value.shape, dim, scale)
            value.ssa.set_type(ir.RankedTensorType.get(shape, value.element))
    for name in _SIZES.get(node.kind, ()):
        sizes = _scaled(list(attribute(node.op, name)), dims[0], scale)
        node.op.attributes[name] = ir.DenseI64ArrayAttr.get(sizes)


def update_attributes(node: Node) -> None:
    """Makes the other attributes agree with the op's types, once all of those are final."""
    op = node.op
    if node.kind == COMPOSITE:
        if attribute_value(op, "name") == "chlo.scan":
            _update_scan_body(op)
        update_signature(node.blocks[0].owner)
    elif node.kind == GATHER:
        _update_slice_sizes(op)
    elif node.kind == "stablehlo.convolution":
        _update_groups(op)
    elif node.kind.startswith("@"):
        update_sizes(op)
    if node.kind.startswith("@") and RULE_ATTRIBUTE in op.attributes:
        _update_rule(op)


def _scaled(sizes: Sequence[int], dim: int, scale: Fraction) -> list[int]:
    return [int(size * scale) if n == dim else size for n, size in enumerate(sizes)]


def _update_slice_sizes(gather: ir.Operation) -> None:
    dims = stablehlo.GatherDimensionNumbers(attribute(gather, "dimension_numbers"))
    sizes, result = list(attribute(gather, "slice_sizes")), shape_of(gather.result)
    dropped = (*dims.collapsed_slice_dims, *dims.operand_batching_dims)
    sliced = [dim for dim in range(len(sizes)) if dim not in dropped]
    for dim, offset in zip(sliced, dims.offset_dims, strict=True):
        sizes[dim] = result[offset]
    gather.attributes["slice_sizes"] = ir.DenseI64ArrayAttr.get(sizes)


def _update_scan_body(scan: ir.Operation) -> None:
    """The body of a cumulative op is elementwise, on tensors that have the shape of its carry."""
    shape = list(shape_of(scan.results[len(scan.results) - 1]))
    arguments = [each for block in blocks(scan) for each in block.arguments]
    for value in (*arguments, *(each for op in nested_ops(scan)[1:] for each in op.results)):
        if shape_of(value):
            element = ir.RankedTensorType(value.type).element_type
            value.set_type(ir.RankedTensorType.get(shape, element))


def _update_groups(convolution: ir.Operation) -> None:
    dims = stablehlo.ConvDimensionNumbers(attribute(convolution, "dimension_numbers"))
    inputs, kernel, outputs = map(shape_of, (*convolution.operands, convolution.result))
    ratios = {
        "batch_group_count": (
            inputs[dims.input_batch_dimension],
            outputs[dims.output_batch_dimension],
        ),
        "feature_group_count": (
            inputs[dims.input_feature_dimension],
            kernel[dims.kernel_input_feature_dimension],
        ),
    }
    for name, (whole, group) in ratios.items():
        if group:
            i64 = attribute(convolution, name).type
            convolution.attributes[name] = ir.IntegerAttr.get(i64, whole // group)


def _update_rule(call: ir.Operation) -> None:
    rule = rule_from_attribute(attribute(call, RULE_ATTRIBUTE))
    sizes = list(rule.factor_sizes)
    tensors = zip((*rule.operands, *rule.results), (*call.operands, *call.results), strict=True)
    for mapping, value in tensors:
        for factors, size in zip(mapping, shape_of(value), strict=True):
            if len(factors) == 1:
                sizes[factors[0]] = size
    if (resized := (*sizes,)) != rule.factor_sizes:
        rule = rule.updated(factor_sizes=resized)
        call.attributes[RULE_ATTRIBUTE] = rule_to_attribute(rule, call.context)
