"""Makes a module's 16-bit sums accumulate in 32 bits, to show how far off they are.

In bf16, 256 + 1 is 256. So the gradient of a frequent token's embedding comes out too small, and
less so under a plan that adds it up in eight parts. Moving the inputs does not show such a bias.
"""

from tenzr_mlir.ir.bindings import SsaValue, ir
from tenzr_mlir.ir.ops import blocks, nested_ops

_REDUCTIONS = ("stablehlo.reduce", "stablehlo.reduce_window", "stablehlo.scatter")


def widen_sums(module: ir.Operation) -> bool:
    """Rewrites the module in place, and returns whether it had such a sum."""
    sums = list(filter(_is_narrow_sum, nested_ops(module)))
    f32 = ir.F32Type.get(module.context)
    for op in sums:
        narrow = ir.ShapedType(op.result.type).element_type
        for number, operand in enumerate(op.operands):
            if ir.ShapedType(operand.type).element_type == narrow:
                op.operands[number] = _convert(operand, f32, ir.InsertionPoint(op)).result
        body = next(blocks(op))
        for value in (op.result, *body.arguments, body.operations[0].result):
            value.set_type(_retyped(value, f32))
        back = _convert(op.result, narrow, ir.InsertionPoint.after(op))
        op.result.replace_all_uses_except(back.result, back)
    return bool(sums)


def _is_narrow_sum(op: ir.Operation) -> bool:
    if op.name not in _REDUCTIONS or len(op.results) != 1:
        return False
    element = ir.ShapedType(op.result.type).element_type
    kinds = [inner.name for inner in nested_ops(op)[1:]]
    is_narrow = isinstance(element, ir.FloatType) and element.width < 32
    return is_narrow and kinds == ["stablehlo.add", "stablehlo.return"]


def _convert(value: SsaValue, element: ir.Type, at: ir.InsertionPoint) -> ir.Operation:
    type = _retyped(value, element)
    return ir.Operation.create("stablehlo.convert", [type], [value], loc=value.location, ip=at)


def _retyped(value: SsaValue, element: ir.Type) -> ir.Type:
    shape = ir.RankedTensorType(value.type).shape
    return ir.RankedTensorType.get(shape, element, loc=value.location)
