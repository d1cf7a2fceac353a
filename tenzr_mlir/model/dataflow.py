"""Following a value backward to its sources and forward to its users.

Some ops only forward values: calls, loops, branches, constraints and barriers. They are the
`CONDUITS`, and what Shardy calls data-flow edges run through them. `VIEWS` change only a value's
type or layout, or take a part of it. A value is followed together with its call path, as a `Flow`,
so that it leaves a callee by the call that it came in through.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from tenzr_mlir.ir.bindings import SsaValue, ir
from tenzr_mlir.ir.op_kinds import (
    BARRIER,
    BRANCHES,
    CALL,
    CONSTANT,
    CONSTRAINT,
    CONSTRAINTS,
    CUSTOM_CALLS,
    NESTED_COMPUTATIONS,
    TERMINATORS,
    WHILE,
)
from tenzr_mlir.ir.ops import blocks, call_target, loop_body, terminator
from tenzr_mlir.ir.signatures import stored_attributes
from tenzr_mlir.ir.values import defining_op
from tenzr_mlir.model.call_graph import Frame, Site
from tenzr_mlir.model.shardings import BRANCH_END, USE_RECORD
from tenzr_mlir.support.reachable import reachable

# The ops whose result i is their operand i, unchanged.
_IDENTITIES = frozenset((*CONSTRAINTS, "sdy.propagation_barrier", BARRIER))
CONDUITS = _IDENTITIES | {CALL, WHILE, *BRANCHES, *NESTED_COMPUTATIONS}
# The ops whose result is all or part of operand 0, in another type or layout.
VIEWS = frozenset(
    f"stablehlo.{name}"
    for name in (
        "bitcast_convert",
        "broadcast_in_dim",
        "convert",
        "dynamic_broadcast_in_dim",
        "dynamic_reshape",
        "dynamic_slice",
        "real_dynamic_slice",
        "reduce_precision",
        "reshape",
        "slice",
        "transpose",
    )
)
# The ops that a search for arguments may look through. Of custom calls, only annotations qualify.
_TRANSPARENT = CONDUITS | VIEWS | {*CUSTOM_CALLS}
_ANNOTATIONS = ("Sharding", "LayoutConstraint")
# A shape has one element for each dimension, so a larger tensor is data.
_MAX_SHAPE_ELEMENTS = 64


class Flow(NamedTuple):
    """A value on one call path."""

    frame: Frame
    value: SsaValue


def readers(values: list[Flow]) -> set[Site]:
    """Returns the ops that read one of the values, also through views."""
    found: set[Site] = set()
    pending, seen = list(values), set(values)
    while pending:
        for user, operand in uses(pending.pop()):
            onward = set(targets(user, operand))
            op, kind = user.node.op, user.node.kind
            if kind not in CONDUITS:
                found.add(user)
            if operand == 0 and (kind in VIEWS or call_target(op) in _ANNOTATIONS):
                onward.add(Flow(user.frame, op.results[0]))
            pending += onward - seen
            seen |= onward
    return found


def origins(values: list[Flow], also_through: frozenset[str] = frozenset()) -> Iterator[Flow]:
    """Yields the entry's arguments and the computed values that these are copies or views of.

    The ops of the kinds in `also_through` are looked through as well, to all their operands.
    """

    def step(flow: Flow) -> Iterable[Flow]:
        op = defining_op(flow.value, *also_through)
        if op is None:
            return _sources(*flow)
        # x * x is positive for any x, so its use says nothing about x.
        is_square = len(op.operands) > 1 and len(set(op.operands)) == 1
        return () if is_square else [Flow(flow.frame, operand) for operand in op.operands]

    for frame, value in reachable(values, step):
        if isinstance(value, ir.OpResult):
            if value.owner.name not in _TRANSPARENT and value.owner.name not in also_through:
                yield Flow(frame, value)
        elif frame.caller is None and value.owner == frame.function.body:
            yield Flow(frame, ir.BlockArgument(value))


def constraints_on(site: Site, result: int) -> Iterator[Site]:
    """Yields the constraints directly on a result, also across calls and returns.

    Constraints that a plan put on a single use are left out.
    """
    pending = [Flow(site.frame, site.node.op.results[result])]
    while pending:
        for user, operand in uses(pending.pop()):
            kind = user.node.kind
            is_on_one_use = USE_RECORD in user.node.op.attributes
            if kind in (CONSTRAINT, CALL, "func.return") and not is_on_one_use:
                pending += targets(user, operand)
                if kind == CONSTRAINT:
                    yield user


def constraints_on_use(site: Site, operand: int) -> Iterator[Site]:
    """Yields the constraints that an earlier plan put on only this operand of the op."""
    value = site.node.op.operands[operand]
    while op := defining_op(value, CONSTRAINT):
        if USE_RECORD not in op.attributes and BRANCH_END not in op.attributes:
            return
        yield _defining_site(site.frame, value)
        value = op.operands[0]


def producer(constraint: Site) -> tuple[Site, int] | None:
    """Returns the op and result number that a constraint is on, looking across calls.

    Returns None if it is on an argument of the entry function or of a region.
    """
    frame, value = constraint.frame, constraint.node.op.operands[0]
    while True:
        if isinstance(value, ir.OpResult):
            site = _defining_site(frame, value)
            if site.node.kind != CALL:
                return site, value.result_number
        elif frame.caller is None or value.owner != frame.function.body:
            return None
        frame, value = next(_sources(frame, value))


def shape_computations(frame: Frame, inherited: set[SsaValue]) -> set[SsaValue]:
    """Returns the frame's small integer values that depend only on shapes and constants.

    `inherited` is what this returned for the caller's frame.
    """
    body = frame.function.body
    known: set[SsaValue] = set()
    if frame.caller is None:
        for position, attributes in enumerate(stored_attributes(frame.function.op, "arg_attrs")):
            if "jax.global_constant" in attributes:
                known.add(body.arguments[position])
    else:
        passed = zip(frame.caller.node.op.operands, body.arguments, strict=True)
        known.update(argument for operand, argument in passed if operand in inherited)
    for node in frame.function.nodes:
        operands = list(node.op.operands)
        is_source = node.kind in (CONSTANT, "stablehlo.get_dimension_size")
        if is_source or (operands and known.issuperset(operands)):
            known.update(filter(_could_hold_sizes, node.op.results))
    return known


def _could_hold_sizes(value: SsaValue) -> bool:
    type = value.type
    return (
        isinstance(type, ir.RankedTensorType)
        and isinstance(type.element_type, ir.IntegerType | ir.IndexType)
        and type.has_static_shape
        and math.prod(type.shape) <= _MAX_SHAPE_ELEMENTS
    )


def uses(flow: Flow) -> Iterator[tuple[Site, int]]:
    """Yields each user of the value with its operand's position, in regions that are entered."""
    for use in flow.value.uses:
        if (user := flow.frame.site(use.owner)) is not None:
            yield user, use.operand_number


def targets(user: Site, operand: int) -> Iterator[Flow]:
    """Yields the values that an operand is forwarded to. An op that computes yields none."""
    frame, node = user
    if node.kind in _IDENTITIES:
        yield Flow(frame, node.op.results[operand])
    elif node.kind == CALL:
        callee = frame.enter(node)
        yield Flow(callee, callee.function.body.arguments[operand])
    elif node.kind == WHILE or node.kind in NESTED_COMPUTATIONS:
        yield from (Flow(frame, block.arguments[operand]) for block in blocks(node.op))
    elif node.kind in TERMINATORS and node.parent is not None:
        owner = node.parent
        if owner.kind == WHILE and node.op != terminator(loop_body(owner.op)):
            return  # the loop's condition
        yield Flow(frame, owner.op.results[operand])
        if owner.kind == WHILE:
            yield from targets(Site(frame, owner), operand)
    elif node.kind in TERMINATORS and frame.caller is not None:
        yield Flow(frame.caller.frame, frame.caller.node.op.results[operand])


def _sources(frame: Frame, value: SsaValue) -> Iterator[Flow]:
    """Yields the values that this one is a copy or a view of."""
    if isinstance(value, ir.BlockArgument):
        position, block = value.arg_number, value.owner
        if block != frame.function.body:
            owner = block.owner.operation
            yield Flow(frame, owner.operands[position])
            if owner.name == WHILE:
                yield Flow(frame, owner.results[position])
        elif frame.caller is not None:
            yield Flow(frame.caller.frame, frame.caller.node.op.operands[position])
        return
    assert isinstance(value, ir.OpResult)
    op, position = value.owner.operation, value.result_number
    kind = op.name
    if kind in _IDENTITIES or kind in VIEWS or call_target(op) in _ANNOTATIONS:
        yield Flow(frame, op.operands[position])
    elif kind == CALL:
        callee = frame.enter(_defining_site(frame, value).node)
        yield Flow(callee, callee.function.returned[position])
    elif kind in CONDUITS:
        for block in list(blocks(op))[1 if kind == WHILE else 0 :]:
            yield Flow(frame, terminator(block).operands[position])


def _defining_site(frame: Frame, result: Any) -> Site:
    site = frame.site(result.owner)
    assert site is not None  # a value of a region that is not entered is never seen outside it
    return site
