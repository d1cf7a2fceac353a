"""Applying a plan's rewrites to a module, recording them in it, and undoing them.

`plan/rewrites.py` says what a rewrite is. One that was applied leaves its table on the module,
under its own name: `tenzr.microbatches = {args = "tokens", count = 8 : i32}`.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from tenzr_mlir.ir.bindings import ir
from tenzr_mlir.ir.op_index import OpIndex
from tenzr_mlir.ir.ops import attribute, entries, remove_attribute
from tenzr_mlir.model.expert_records import EXPERTS
from tenzr_mlir.model.tensors import Signature
from tenzr_mlir.plan.plan import Plan
from tenzr_mlir.plan.rewrites import REWRITES, ReversibleRewrite, Rewrite, rewrite_class
from tenzr_mlir.plan.tables import from_table, to_table
from tenzr_mlir.support.errors import TenzrError, located

Rewrites = Mapping[str, Rewrite]
"""Tables by their names."""


def apply_rewrites(module: ir.Operation, rewrites: Rewrites, signature: Signature) -> list[str]:
    """Applies and records the rewrites, in the order of `REWRITES`. Returns their warnings."""
    warnings, ordered = [], {name: rewrites[name] for name in REWRITES if name in rewrites}
    for name, rewrite in ordered.items():  # first, so that one rewrite can prepare for a later one
        if not rewrite.is_identity:
            with module.context:
                module.attributes[_record(name)] = _to_attribute(to_table(rewrite))
    for name, rewrite in ordered.items():
        with located(f"[{name}]"):
            warnings += [f"[{name}]: {text}" for text in rewrite.apply(module, signature) or ()]
    return warnings


def recorded_rewrites(module: ir.Operation) -> dict[str, Rewrite]:
    """Returns the rewrites that have been applied to the module."""
    found = {}
    for name in REWRITES:
        if (record := attribute(module, _record(name))) is not None:
            with located(_record(name)):
                found[name] = from_table(rewrite_class(name), _from_attribute(record))
    return found


def can_undo_rewrites(module: ir.Operation) -> bool:
    recorded = recorded_rewrites(module).values()
    is_reversible = all(isinstance(rewrite, ReversibleRewrite) for rewrite in recorded)
    return is_reversible and EXPERTS not in module.attributes


def undo_rewrites(op_index: OpIndex) -> dict[str, Rewrite]:
    """Undoes and returns the module's rewrites, the last first. Refuses one that has no undo."""
    if EXPERTS in op_index.module.attributes:
        raise TenzrError(
            "The module's mixture of experts was rewritten for its plan, which cannot be undone. "
            "For another plan, start from the source that it was made from."
        )
    recorded = recorded_rewrites(op_index.module)
    for name, rewrite in reversed(recorded.items()):
        if not isinstance(rewrite, ReversibleRewrite):
            raise TenzrError(
                f"The module was rewritten by a [{name}] table, which cannot be undone. "
                "For another plan, start from the source that it was made from."
            )
        rewrite.undo(op_index)
        remove_attribute(op_index.module, _record(name))
    return recorded


def undo_warnings(undone: Rewrites, plan: Plan) -> Iterator[str]:
    """Yields what a user should know who applies the plan to a module that had these rewrites."""
    for rewrite in undone.values():
        if isinstance(rewrite, ReversibleRewrite):
            yield from rewrite.undo_warnings(plan)


def _record(name: str) -> str:
    return f"tenzr.{name}"


def _to_attribute(value: Any) -> ir.Attribute:
    match value:
        case dict():
            return ir.DictAttr.get({key: _to_attribute(item) for key, item in value.items()})
        case list() | tuple():
            return ir.ArrayAttr.get([_to_attribute(item) for item in value])
        case bool():
            return ir.BoolAttr.get(value)
        case int():
            return ir.IntegerAttr.get(ir.IntegerType.get_signless(32), value)
    return ir.StringAttr.get(value)


def _from_attribute(stored: Any) -> Any:
    if isinstance(stored, ir.DictAttr):
        return {key: _from_attribute(item) for key, item in entries(stored).items()}
    if isinstance(stored, ir.ArrayAttr):
        return [_from_attribute(item) for item in stored]
    return getattr(stored, "value", None)
