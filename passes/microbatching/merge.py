"""Taking the loop over microbatches away again, which gives back the step with its calls inlined.

Each use of an added op goes back to the value that the op stands for. The step's own ops get their
types and their order back from the attributes in `model.microbatch_records`.
"""

from fractions import Fraction

from tenzr_mlir.graph.editing import defined_values, step_function
from tenzr_mlir.graph.op_table import Category, info_for
from tenzr_mlir.ir.bindings import SsaValue, ir
from tenzr_mlir.ir.op_index import OpIndex
from tenzr_mlir.ir.op_kinds import CONSTANT, MANUAL, WHILE
from tenzr_mlir.ir.ops import (
    attribute,
    attribute_value,
    blocks,
    call_target,
    loop_body,
    nested_ops,
    remove_attribute,
    terminator,
    top_level,
)
from tenzr_mlir.ir.serialization import verify
from tenzr_mlir.model.guards import remove_guards
from tenzr_mlir.model.microbatch_records import (
    BATCH_DIMS,
    COPIED_RESULTS,
    DATA_AXES,
    ELEMENT_TYPES,
    LOOP_COUNT,
    LOOP_OP,
    ORDER,
    REPLICAS,
    TAKES_INDEX,
)
from tenzr_mlir.passes.kernels.wrapper import unwrap_kernels
from tenzr_mlir.passes.microbatching.iteration_index import remove_index_argument
from tenzr_mlir.passes.microbatching.loop_ops import main_operand
from tenzr_mlir.passes.microbatching.replicas import run_on_one_replica
from tenzr_mlir.passes.microbatching.resize import scale_dim, set_element_types, update_attributes
from tenzr_mlir.support.errors import TenzrError

_EDITED = (
    "The module's loop over microbatches was edited, so it cannot be taken away. "
    "Start again from the unsplit model"
)


def merge_microbatches(op_index: OpIndex) -> None:
    """Makes a module that runs in microbatches run on its full batch.

    Its guards and the wrappers of its kernels are removed too, since they fit the smaller shapes.

    Raises:
        TenzrError: The loop is no longer as it was built.
    """
    module = op_index.module
    remove_guards(op_index)
    unwrap_kernels(op_index)
    op_index.forget()
    with module.context, ir.Location.unknown():
        _merge(module)
    verify(module, _EDITED)


def _merge(module: ir.Operation) -> None:
    body = next(blocks(step_function(module)))
    for op in _ops_of(body):
        if op.name == MANUAL and LOOP_OP in op.attributes:
            run_on_one_replica(op)
    remove_attribute(module, REPLICAS)
    remove_attribute(module, DATA_AXES)
    loops = [op for op in _ops_of(body) if LOOP_COUNT in op.attributes]
    _require(len(loops) == 1)
    ops = nested_ops(module)
    original = [op for op in ops if LOOP_OP not in op.attributes]
    top_level_ops = _in_source_order(body, loops[0])
    copied = _copied_values([*top_level_ops, *(op for op in ops if ORDER not in op.attributes)])
    for op in original:
        for position, operand in enumerate(op.operands):
            if _is_added(operand):
                op.operands[position] = _source_of(operand, copied)
    _restore_types(original, attribute_value(loops[0], LOOP_COUNT), top_level(module, "func.func"))
    end = terminator(body)
    for op in top_level_ops:
        if LOOP_OP not in op.attributes:
            op.move_before(end)
            remove_attribute(op, ORDER)
    for op in reversed(ops):  # so an op's users go before it does
        is_used = any(any(result.uses) for result in op.results)
        if TAKES_INDEX in op.attributes:
            remove_index_argument(op)
        elif LOOP_OP in op.attributes or (op.name == CONSTANT and not is_used):
            _require(not is_used)
            op.erase()


def _in_source_order(body: ir.Block, loop: ir.Operation) -> list[ir.Operation]:
    """Returns the ops around and in the loop. One with no number follows the op before it."""
    numbered, number = [], -1
    for outer in _ops_of(body)[:-1]:
        for op in _ops_of(loop_body(loop)) if outer == loop else [outer]:
            if ORDER in op.attributes:
                number = attribute_value(op, ORDER)
            numbered.append((number, op))
    return [op for _, op in sorted(numbered, key=lambda entry: entry[0])]


def _copied_values(ops: list[ir.Operation]) -> dict[SsaValue, SsaValue]:
    """Returns the value that each result of a copy stands for. A copy follows its original."""
    copied: dict[SsaValue, SsaValue] = {}
    latest: dict[str, ir.Operation] = {}  # by kind
    for op in ops:
        positions = attribute(op, COPIED_RESULTS)
        if positions is not None and op.results[0] not in copied:
            _require(op.name in latest)
            originals = [latest[op.name].results[position] for position in positions]
            copied.update(zip(op.results, originals, strict=True))
        elif LOOP_OP not in op.attributes:
            latest[op.name] = op
    return copied


def _source_of(value: SsaValue, copied: dict[SsaValue, SsaValue]) -> SsaValue:
    """Returns the value of the step that a result of an added op stands for."""
    while isinstance(value, ir.OpResult) and _is_added(value) and value not in copied:
        op = value.owner.operation
        _require(len(op.operands) > 0)
        if op.name == WHILE:
            value = terminator(loop_body(op)).operands[value.result_number]
        else:
            value = op.operands[main_operand(op.name)]
    return copied.get(value, value)


def _restore_types(ops: list[ir.Operation], count: int, functions: dict[str, ir.Operation]) -> None:
    changed = []
    for op in ops:
        dims, elements = attribute(op, BATCH_DIMS), attribute(op, ELEMENT_TYPES)
        if dims is None and elements is None:
            if _is_annotation(op):  # another pass may have added it since
                op.result.set_type(op.operands[0].type)
            continue
        changed.append(op)
        values = defined_values(op, functions)
        if TAKES_INDEX in op.attributes:
            values.pop()
        _require(all(len(record) == len(values) for record in (dims, elements) if record))
        for value, dim in zip(values, dims or (), strict=False):
            scale_dim(value, dim, Fraction(count))
        if elements is not None:
            set_element_types(op, values, [element.value for element in elements])
    for op in changed:
        dims = attribute(op, BATCH_DIMS)
        update_attributes(op, None if dims is None else dims[0], Fraction(count), functions)
        remove_attribute(op, BATCH_DIMS)
        remove_attribute(op, ELEMENT_TYPES)


def _is_annotation(op: ir.Operation) -> bool:
    info = info_for(op.name, call_target(op) or "")
    return info.category is Category.IDENTITY and op.name != MANUAL


def _is_added(value: SsaValue) -> bool:
    return isinstance(value, ir.OpResult) and LOOP_OP in value.owner.attributes


def _ops_of(block: ir.Block) -> list[ir.Operation]:
    return [view.operation for view in block]


def _require(is_as_built: bool) -> None:
    if not is_as_built:
        raise TenzrError(f"{_EDITED}.")
