"""Warnings about what a plan's microbatches allow, but may not be what was meant."""

from collections.abc import Iterator, Sequence

from tenzr_mlir.model.call_graph import CALL
from tenzr_mlir.model.tensors import Slot
from tenzr_mlir.plan.match.conditions import op_fits
from tenzr_mlir.plan.match.value_rules import rule_label
from tenzr_mlir.plan.microbatches import LABEL, Microbatches, batch_notes, batch_slots
from tenzr_mlir.plan.plan import Plan
from tenzr_mlir.plan.resolution import Resolution
from tenzr_mlir.sharding.named import ways
from tenzr_mlir.support.errors import plural


def microbatch_warnings(
    plan: Plan,
    table: Microbatches | None,
    earlier: Microbatches | None,
    arguments: Sequence[Slot],
    resolution: Resolution,
) -> Iterator[str]:
    """Yields the warnings for a plan that was just applied.

    Args:
        plan: The plan.
        table: What the module is now split by.
        earlier: What it was split by before.
        arguments: Its arguments.
        resolution: Their shardings.
    """
    if earlier is not None:
        yield from _rules_for_calls(plan)
    if table is not None:
        yield from batch_notes(arguments, table)
        yield from _uneven_shards(table, arguments, resolution)
    elif earlier is not None:
        yield (
            f'The module ran in {earlier.count} microbatches. With existing = "replace" and no '
            f"{LABEL}, it now runs on its whole batch."
        )


def _rules_for_calls(plan: Plan) -> Iterator[str]:
    for number, rule in enumerate(plan.values, start=1):
        if op_fits(rule, CALL) or (rule.nth is not None and op_fits(rule, "func.return")):
            yield (
                f"{rule_label(plan, number)}: the module's calls were inlined for microbatches, "
                "so the rule may match other values than it does in the unsplit model."
            )


def _uneven_shards(
    table: Microbatches, arguments: Sequence[Slot], resolution: Resolution
) -> Iterator[str]:
    for slot in batch_slots(arguments, table) if table.count > 1 else ():
        spec, rows = resolution.arguments[slot.number].spec, int(slot.type.shape[0]) // table.count
        shards = ways(resolution.mesh, spec.dims[0]) if spec is not None and spec.dims else 1
        if rows % shards:
            yield (
                f"{LABEL}: A microbatch has {plural(rows, 'row')} of {slot.path}, which its "
                f"{shards} shards do not divide. So rows move between devices, and some devices "
                "idle or repeat work. Use fewer microbatches."
            )
