"""How a product multiplies its operands, which decides its rate as much as their dtype does."""

from typing import NamedTuple

from tenzr_mlir.ir.bindings import ir, stablehlo
from tenzr_mlir.ir.ops import attribute
from tenzr_mlir.opgraph.graph import Op

DEFAULT, HIGH, HIGHEST = LEVELS = ("default", "high", "highest")


class Precision(NamedTuple):
    level: str = DEFAULT
    """It matters only for operands of 32 bits or more."""
    passes: int = 1
    """The narrow products that a dot algorithm adds up, such as 3 for BF16_BF16_F32_X3."""


def precision_of(product: Op) -> tuple[float, Precision]:
    """Also returns the bytes of an operand's element, or of what a dot algorithm rounds it to."""
    op, operands = product.node.op, product.operands[:2]
    if (stated := attribute(op, "algorithm")) is not None:
        algorithm = stablehlo.DotAlgorithm(stated)
        element, passes = algorithm.lhs_precision_type, algorithm.num_primitive_operations
        if isinstance(element, ir.FloatTF32Type):
            return 4, Precision(DEFAULT, passes)
        return ir.FloatType(element).width / 8, Precision(HIGHEST, passes)
    configured = attribute(op, "precision_config") or ()
    levels = [stablehlo.PrecisionAttr(each).value.lower() for each in configured]
    levels += [HIGHEST for each in operands if "f64" in each.dtype]
    width = max((each.element_bytes for each in operands), default=0)
    return width, Precision(max(levels, key=LEVELS.index, default=DEFAULT))
