"""What is known of a value before the program runs: its integers, its bounds, or that it repeats.

JAX spells `x[order // 2]` with some twenty integer ops, which round the quotient down and wrap
negative indices. Once `order` is 0, 1, 2 and so on, evaluating those ops gives 0, 0, 1, 1, ...,
however they were spelled.
"""

import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from tenzr_mlir.graph.graph import Op, Value, before_copies
from tenzr_mlir.graph.op_table import Category, info_of, moved_operands
from tenzr_mlir.graph.ops.attributes import comparison_direction, integers, scalar_combiner
from tenzr_mlir.ir import op_kinds as kinds
from tenzr_mlir.ir.bindings import ir
from tenzr_mlir.ir.ops import attribute, attribute_value, body_of, terminator
from tenzr_mlir.ir.values import defining_op
from tenzr_mlir.structure.residuals.equivalence import head_of

Array = np.ndarray
"""It has the value's rank, and may have size 1 in a dimension along which the value repeats."""

_DTYPES = {"i1": "bool"} | {
    f"{prefix}i{bits}": f"{prefix}int{bits}" for prefix in ("", "u") for bits in (8, 16, 32, 64)
}
_MAX_DEPTH = 64  # of the ops behind an index. A random number's are many more.
_MAX_ELEMENTS = 2**27
_COMPARISONS: dict[str, Callable[..., Any]] = {
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
}
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "and": np.bitwise_and,
    "clamp": lambda least, value, most: np.minimum(np.maximum(value, least), most),
    "convert": lambda value: value,
    "divide": lambda a, b: (a - np.fmod(a, b)) // b if b.all() else None,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "multiply": np.multiply,
    "not": np.invert,
    "or": np.bitwise_or,
    "remainder": lambda a, b: np.fmod(a, b) if b.all() else None,
    "select": np.where,
    "shift_right_arithmetic": lambda a, b: a >> b if a.min() >= 0 <= b.min() else None,
    "shift_right_logical": lambda a, b: a >> b if a.min() >= 0 <= b.min() else None,
    "sign": np.sign,
    "subtract": np.subtract,
}


def maker_of(value: Value, *wanted: str) -> Op | None:
    """Returns the op that computes the value, behind any copies, if it is of one of these kinds."""
    op = before_copies(value).producer
    return op if op and op.kind in wanted else None


def is_integer(value: Value) -> bool:
    return value.dtype in _DTYPES


def widens(convert: Op) -> bool:
    """Returns whether the cast keeps every integer."""
    before, after = convert.operands[0], convert.results[0]
    return is_integer(before) and is_integer(after) and np.can_cast(_dtype(before), _dtype(after))


class Indices:
    """Answers for the values of one graph.

    Args:
        source_of: Gives the earliest value that is equal to one.
    """

    def __init__(self, source_of: Callable[[Value], Value]) -> None:
        self._source_of = source_of
        self._contents: dict[Value, Array | None] = {}
        self._evaluated: dict[Hashable, Array | None] = {}  # unrolled layers share these

    def contents(self, value: Value, depth: int = 0) -> Array | None:
        """Returns the integers that the value holds, or None if they depend on an argument."""
        value = self._source_of(value)
        op = value.producer
        if not is_integer(value) or op is None or len(op.results) > 1 or depth > _MAX_DEPTH:
            return None
        if value not in self._contents:
            self._contents[value] = self._evaluate(op, depth + 1)
        return self._contents[value]

    def flat(self, value: Value) -> Array | None:
        """Returns all of its integers, in row-major order."""
        found = self.contents(value) if math.prod(value.shape) <= _MAX_ELEMENTS else None
        return None if found is None else np.broadcast_to(found, value.shape).ravel()

    def fill(self, value: Value) -> int | None:
        """Returns the integer in every element, if there is one."""
        found = self.contents(value)
        is_filled = found is not None and found.size and found.min() == found.max()
        return int(found.flat[0]) if found is not None and is_filled else None

    def counts_up(self, value: Value) -> bool:
        """Returns whether its elements are 0, 1, 2 and so on."""
        found = self.flat(value)
        return found is not None and np.array_equal(found, np.arange(len(found)))

    def repeats_along(self, value: Value, dim: int, depth: int = 0) -> bool:
        """Returns whether the value is the same at every index of the dimension."""
        value = self._source_of(value)
        op = value.producer
        if value.shape[dim] == 1 or self.fill(value) is not None:
            return True
        if op is None or depth > _MAX_DEPTH:
            return False
        if op.kind == kinds.CONSTANT:
            return bool(getattr(attribute(op.node.op, "value"), "is_splat", False))
        if op.kind == kinds.IOTA:
            return bool(attribute_value(op.node.op, "iota_dimension") != dim)
        if op.kind == kinds.RESHAPE:
            (operand,) = op.operands
            dims = range(len(operand.shape))
            return all(self.repeats_along(operand, n, depth + 1) for n in dims)
        is_elementwise = info_of(op).category is Category.ELEMENTWISE
        if not is_elementwise and op.kind not in (kinds.BROADCAST, kinds.TRANSPOSE):
            return False
        return all(
            self.repeats_along(op.operands[position], operand_dim, depth + 1)
            for along in info_of(op).dimensions(op) or ()
            if along.results.get(0) == dim
            for position, operand_dim in along.operands.items()
        )

    def is_never_negative(self, value: Value, depth: int = 0) -> bool:
        """That holds for what a top-k, an argmax or an argsort picks, and for copies of it."""
        value = self._source_of(value)
        if value.dtype.startswith("ui") or value.dtype == "i1":
            return True
        if (known := self.contents(value)) is not None:
            return bool(known.min(initial=0) >= 0)
        op = value.producer
        if op is None or depth > _MAX_DEPTH:
            return False

        def holds_for(position: int) -> bool:
            return self.is_never_negative(op.operands[position], depth + 1)

        position = op.results.index(value)
        if op.kind == kinds.SORT or op.target == "ApproxTopK":
            return holds_for(position)
        if op.kind == kinds.REDUCE and _selects_an_argument(op, position):
            return holds_for(position) and holds_for(position + len(op.results))
        if op.kind == "stablehlo.maximum":
            return holds_for(0) or holds_for(1)
        if op.kind == "stablehlo.minimum":
            return holds_for(0) and holds_for(1)
        if op.kind == kinds.CONVERT:
            return widens(op) and holds_for(0)
        if op.kind == kinds.SELECT and (taken := self.fill(op.operands[0])) is not None:
            return holds_for(1 if taken else 2)
        return bool(moved_operands(op)) and all(map(holds_for, moved_operands(op)))

    def _evaluate(self, op: Op, depth: int) -> Array | None:
        operands = []
        for operand in op.operands:
            if (known := self.contents(operand, depth)) is None:
                return None
            operands.append(known)
        key = head_of(op), *map(id, operands)
        if key not in self._evaluated:
            found = _evaluate(op, operands)
            dtype = _dtype(op.results[0])
            self._evaluated[key] = None if found is None else np.asarray(found).astype(dtype)
        return self._evaluated[key]


def _dtype(value: Value) -> np.dtype:
    return np.dtype(_DTYPES[value.dtype])


def _selects_an_argument(reduce: Op, position: int) -> bool:
    """Returns whether a reduction picks one of the two elements, as an argmax does its index."""
    body = body_of(reduce.node.op)
    select = defining_op(terminator(body).operands[position], kinds.SELECT)
    pair = {body.arguments[position], body.arguments[position + len(reduce.results)]}
    return select is not None and {select.operands[1], select.operands[2]} == pair


def _evaluate(op: Op, operands: list[Array]) -> Any:
    mlir, shape, name = op.node.op, op.results[0].shape, op.kind.removeprefix("stablehlo.")
    if name in _ELEMENTWISE:
        return _ELEMENTWISE[name](*operands)
    if op.kind == kinds.DATA_FLOW_EDGE:
        return operands[0]
    if name == "compare":
        return _COMPARISONS[comparison_direction(mlir)](*operands)
    if name == "constant":
        return _constant(attribute(mlir, "value"), len(shape))
    if name == "iota":
        return np.indices(shape, sparse=True)[attribute_value(mlir, "iota_dimension")]
    if name == "transpose":
        return operands[0].transpose(integers(mlir, "permutation"))
    if name == "broadcast_in_dim":
        dims = integers(mlir, "broadcast_dimensions")
        added = [dim for dim in range(len(shape)) if dim not in dims]
        return np.expand_dims(operands[0].transpose(np.argsort(dims).tolist()), added)
    if any(math.prod(operand.shape) > _MAX_ELEMENTS for operand in op.operands):
        return None
    whole = [
        np.broadcast_to(known, v.shape) for known, v in zip(operands, op.operands, strict=True)
    ]
    if name == "reshape":
        return whole[0].reshape(shape)
    if name == "concatenate":
        return np.concatenate(whole, attribute_value(mlir, "dimension"))
    if name == "reduce" and scalar_combiner(mlir) == "stablehlo.and":
        return np.bitwise_and.reduce(whole[0], tuple(integers(mlir, "dimensions"))) & whole[1]
    return None


def _constant(data: Any, rank: int) -> Array | None:
    if not isinstance(data, ir.DenseElementsAttr):
        return None
    return np.full((1,) * rank, data[0]) if data.is_splat else np.asarray(data)  # type: ignore[index]
