"""The plan for an export's VJP."""

from collections.abc import Sequence
from dataclasses import replace

from tenzr_mlir.plan.plan import Plan, revised
from tenzr_mlir.sharding import PartitionSpec

Specs = Sequence[PartitionSpec | None]


def vjp_plan(plan: Plan, arguments: Specs = (), results: Specs = ()) -> Plan:
    """A VJP takes the arguments, then a cotangent for each result, and gives one per argument.

    Value rules carry over, but were already judged by what they won in the primal.
    """
    return revised(
        plan,
        args=_by_position([*arguments, *results]),
        results=_by_position(arguments),
        values=[replace(rule, count=None, optional=True) for rule in plan.values],
        unmatched="open",
    )


def _by_position(specs: Specs) -> dict[str, PartitionSpec]:
    return {f"#{number}": spec for number, spec in enumerate(specs) if spec is not None}
