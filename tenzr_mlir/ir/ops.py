"""Small accessors for ops, their attributes and their regions."""

from collections.abc import Iterable, Iterator
from itertools import chain, count
from typing import Any

from tenzr_mlir.ir.bindings import SsaValue, ir
from tenzr_mlir.ir.op_kinds import CUSTOM_CALLS


def attribute(op: ir.Operation, name: str) -> Any:
    """Returns the op's attribute of that name, or None."""
    return op.attributes.get(name)


def attribute_value(op: ir.Operation, name: str) -> Any:
    """Returns the Python value of a string, number or symbol attribute, or None."""
    return getattr(op.attributes.get(name), "value", None)


def remove_attribute(op: ir.Operation, name: str) -> None:
    if name in op.attributes:
        del op.attributes[name]


def entries(dictionary: Any) -> dict[str, Any]:
    """Returns a dictionary attribute as a dict. None gives an empty one."""
    found = {}
    # Indexing is far faster than iterating, which ends in a C++ exception.
    for index in range(0 if dictionary is None else len(dictionary)):
        entry = dictionary[index]
        found[entry.name] = entry.attr
    return found


def dictionary_attribute(op: ir.Operation, name: str) -> dict[str, Any]:
    """Returns the entries of that attribute, or none if it is missing or is no dictionary."""
    found = attribute(op, name)
    return entries(found) if isinstance(found, ir.DictAttr) else {}


def call_target(op: ir.Operation) -> Any:
    """Returns the name that a custom call calls, or None for any other op."""
    return attribute_value(op, "call_target_name") if op.name in CUSTOM_CALLS else None


def body_of(op: ir.Operation) -> ir.Block:
    body: ir.Block = op.regions[0].blocks[0]
    return body


def loop_body(loop: ir.Operation) -> ir.Block:
    """A `while` has its condition first."""
    body: ir.Block = loop.regions[1].blocks[0]
    return body


def children(op: ir.Operation) -> list[ir.Operation]:
    return [view.operation for view in body_of(op)]


def top_level(module: ir.Operation, kind: str) -> dict[str, ir.Operation]:
    """Returns the module's top-level ops of one kind, by symbol name."""
    return {attribute_value(op, "sym_name"): op for op in children(module) if op.name == kind}


def symbol_names(module: ir.Operation) -> set[str]:
    return {attribute_value(op, "sym_name") for op in children(module)}


def claim_symbol(taken: set[str], name: str) -> str:
    """Returns the first of name, name_1, name_2, ... that is not in `taken`, and adds it."""
    candidates = chain([name], (f"{name}_{number}" for number in count(1)))
    free = next(candidate for candidate in candidates if candidate not in taken)
    taken.add(free)
    return free


def nested_ops(root: ir.Operation) -> list[ir.Operation]:
    """Returns `root` and every op inside it, in pre-order."""
    found: list[ir.Operation] = []
    advance = ir.WalkResult.ADVANCE

    def collect(op: ir.Operation) -> ir.WalkResult:
        found.append(op)
        return advance

    root.walk(collect, ir.WalkOrder.PRE_ORDER)
    return found


def blocks(op: ir.Operation) -> Iterator[ir.Block]:
    for region in op.regions:
        yield from region.blocks


def terminator(block: ir.Block) -> ir.Operation:
    return block.operations[-1].operation


def bypass(op: ir.Operation, values: Iterable[SsaValue] | None = None) -> None:
    """Erases the op, and gives its users these values, or by default its operands."""
    for result, value in zip(op.results, op.operands if values is None else values, strict=True):
        result.replace_all_uses_with(value)
    op.erase()
