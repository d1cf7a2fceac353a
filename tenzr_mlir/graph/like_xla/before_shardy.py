"""What JAX and XLA do to a whole module before they run Shardy."""

from collections.abc import Mapping

from tenzr_mlir.graph import inliner
from tenzr_mlir.graph.op_ids import with_id_of_call
from tenzr_mlir.graph.op_table import Category, kinds_in
from tenzr_mlir.ir.bindings import SsaValue, ir, sdy
from tenzr_mlir.ir.builders import add_constraint
from tenzr_mlir.ir.calls import entry_function
from tenzr_mlir.ir.op_kinds import BRANCHES, CONSTRAINT, NESTED_COMPUTATIONS, WHILE
from tenzr_mlir.ir.ops import attribute, attribute_value, blocks, nested_ops, terminator, top_level
from tenzr_mlir.ir.signatures import signature_attributes
from tenzr_mlir.model.shardings import SHARDING

# These have effects, or may hold ops that have.
_KEPT = kinds_in(Category.EFFECT) | {WHILE, *BRANCHES, *NESTED_COMPUTATIONS}
SIGNATURE_MARK = "tenzr.of_signature"
"""The attribute that tells these constraints from the user's."""
_CONTROL_FLOW = (WHILE, *BRANCHES, *NESTED_COMPUTATIONS)
CAPTURE_MARK = "tenzr.of_loop"
"""The attribute that tells the open constraints added here from the user's."""


def inline_calls(module: ir.Operation) -> None:
    """Inlines every call into @main, and extends each inlined op's id to its path of calls."""
    for name, function in top_level(module, "func.func").items():
        visibility = "public" if name == "main" else "private"
        function.attributes["sym_visibility"] = ir.StringAttr.get(visibility, module.context)
    inliner.inline_calls(module, "main", with_id_of_call)


def drop_dead_code(module: ir.Operation) -> None:
    """Erases the ops that nothing uses.

    Dead code costs nothing, but Shardy would propagate through it. A constraint on a sort's unused
    result, for one, would decide the sharding of that result.
    """
    # Going backwards, each op comes after its users and after the ops in its regions.
    for op in reversed(nested_ops(module)):
        is_unused = bool(op.results) and not any(any(value.uses) for value in op.results)
        if is_unused and op.name not in _KEPT and not attribute_value(op, "has_side_effect"):
            op.erase()


def constrain_signature(module: ir.Operation) -> None:
    """Restates the shardings of the entry function's signature as constraints in its body.

    `Exported.call` does this, and it is how a sharded program is run. It matters because a
    constraint steers Shardy's propagation more strongly than an attribute on an argument or a
    result does.
    """
    entry = entry_function(module)
    body = next(blocks(entry))
    end = terminator(body)

    def constrain(value: SsaValue, sharding: ir.Attribute, at: ir.InsertionPoint) -> ir.Operation:
        op = add_constraint(value, sharding, value.location, at)
        op.attributes[SIGNATURE_MARK] = ir.UnitAttr.get(module.context)
        return op

    start = ir.InsertionPoint.at_block_begin(body)
    arguments = zip(body.arguments, signature_attributes(entry, "arg_attrs"), strict=True)
    for argument, attributes in arguments:
        if SHARDING in attributes:
            op = constrain(argument, attributes[SHARDING], start)
            argument.replace_all_uses_except(op.result, op)
    for position, attributes in enumerate(signature_attributes(entry, "res_attrs")):
        if SHARDING in attributes:
            op = constrain(end.operands[position], attributes[SHARDING], ir.InsertionPoint(end))
            end.operands[position] = op.result


def post_order(module: ir.Operation) -> None:
    """Puts each block's ops in depth-first post-order.

    Shardy visits ops in their order, so where shardings conflict, the order decides which one wins.
    """
    _sort_block(next(blocks(entry_function(module))))


def _sort_block(block: ir.Block) -> None:
    ops = [view.operation for view in block]
    # Ops are known by their indices here, since hashing and comparing them is slow.
    producers: dict[SsaValue, int] = {
        value: index for index, op in enumerate(ops) for value in op.results
    }
    inputs = [_inputs_among(producers, op) for op in ops]
    used = set().union(*inputs)
    # The search starts from each op that nothing uses: the terminator, and ops with side effects.
    stack = [(index, False) for index in reversed(range(len(ops))) if index not in used]
    placed, last = set(), len(ops) - 1
    while stack:
        index, has_its_operands = stack.pop()
        if index in placed:
            continue
        if has_its_operands:
            placed.add(index)
            if index != last:
                ops[index].move_before(ops[last])
        else:
            stack += [(index, True), *((producer, False) for producer in reversed(inputs[index]))]
    for op in ops:
        for body in blocks(op) if op.name in _CONTROL_FLOW else ():
            _sort_block(body)


def _inputs_among(producers: Mapping[SsaValue, int], op: ir.Operation) -> list[int]:
    # Any region, even a reduction's, may read a value from outside it.
    readers = nested_ops(op) if op.regions else [op]
    found = (producers.get(value) for reader in readers for value in reader.operands)
    return [index for index in found if index is not None]


def capture_invariants(module: ir.Operation) -> None:
    """Makes a loop read what it never changes from outside.

    JAX passes a scan's weights in as carries that the body returns untouched. XLA replaces each use
    of such a carry by the value outside the loop. Where shardings conflict, that changes which one
    wins. The carries themselves stay, as dead code.
    """
    for loop in [op for op in nested_ops(module) if op.name == WHILE]:
        if SHARDING in loop.attributes:
            continue
        condition, body = blocks(loop)
        end, captured = terminator(body), dict[SsaValue, SsaValue]()
        places = (loop.operands, condition.arguments, body.arguments, end.operands, loop.results)
        for initial, in_condition, in_body, yielded, result in list(zip(*places, strict=True)):
            if yielded in (in_body, initial):
                if initial not in captured:
                    captured[initial] = _reopened(initial, loop)
                result.replace_all_uses_with(initial)
                in_condition.replace_all_uses_with(captured[initial])
                in_body.replace_all_uses_except(captured[initial], end)


def _reopened(value: SsaValue, loop: ir.Operation) -> SsaValue:
    """Puts a fully open constraint after a constrained value, and leaves any other as it is.

    XLA does the same, so that a loop can reshard the value once and not in every iteration.
    """
    producer = value.owner.operation if isinstance(value, ir.OpResult) else None
    if producer is None or producer.name != CONSTRAINT:
        return value
    stated, context = sdy.TensorShardingAttr(attribute(producer, "sharding")), loop.context
    open_dim = sdy.DimensionShardingAttr.get(axes=[], is_closed=False, context=context)
    sharding = sdy.TensorShardingAttr.get(
        mesh_or_ref=stated.mesh_or_ref,
        dimension_shardings=[open_dim] * len(stated.dimension_shardings),
        context=context,
    )
    op = add_constraint(value, sharding, loop.location, ir.InsertionPoint(loop))
    op.attributes[CAPTURE_MARK] = ir.UnitAttr.get(context)
    return op.result
