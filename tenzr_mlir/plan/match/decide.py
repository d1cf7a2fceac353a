"""Resolves a plan against a model, so that every decision is made before any IR is rewritten.

`decide` matches [args] and [results] (`signature_rules`) and [[values]] (`value_rules`). It then
checks that each rule won what it had to (`verdicts`), and settles the signature's shardings.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tenzr_mlir.ir.op_kinds import CONSTANT, CONSTRAINT
from tenzr_mlir.ir.xla_limits import PLAIN_AXIS_NAMES, is_portable_axis_name
from tenzr_mlir.model.call_graph import Site
from tenzr_mlir.model.constants import LARGE, weights
from tenzr_mlir.model.dataflow import constraints_on, constraints_on_use
from tenzr_mlir.model.model import Model
from tenzr_mlir.model.signature import unlisted_tuples
from tenzr_mlir.model.types import describe_bytes
from tenzr_mlir.plan.match.conditions import Candidate, Place, place_of
from tenzr_mlir.plan.match.signature_rules import Placer
from tenzr_mlir.plan.match.value_rules import describe_wins, rule_label, wins
from tenzr_mlir.plan.match.verdicts import RuleChecker
from tenzr_mlir.plan.plan import Plan
from tenzr_mlir.plan.resolution import Resolution
from tenzr_mlir.plan.rules import Specs
from tenzr_mlir.sharding.dims import splits_size_one
from tenzr_mlir.support.errors import plural, quote

if TYPE_CHECKING:
    from tenzr_mlir.plan.match.activations import Anchor


class Assignment(NamedTuple):
    """The constraints to insert on one value or use."""

    specs: Specs
    rule: int | None  # the rule's number in the recorded plan, from 1


class Decisions(NamedTuple):
    """All that the sharding pass needs to rewrite the module."""

    resolution: Resolution
    assignments: dict[Place, Assignment]
    overridden: set[Place]  # the source's constraints on those places, which are to be removed
    splits_size_one: bool  # whether a new constraint splits a dimension of size 1


class Surroundings(NamedTuple):
    """What a caller knows about the model that its module does not say."""

    name: str | None = None  # its file, for messages
    wins_in_vjp: Callable[[], Sequence[int]] | None = None  # the count of each value rule there
    bytecode: bytes | None = None  # what it was just parsed from; a search there can spare a walk
    platforms: Sequence[str] = ()  # those that it was exported for
    anchors: "Sequence[Anchor] | None" = None  # those of [activations], if they have been found
    keeps_experts: bool = False  # whether to leave its mixtures of experts as they were written


def decide(model: Model, plan: Plan, around: Surroundings) -> Decisions:
    """Matches the plan against the model, and refuses it if a rule does not fit."""
    placer = Placer(model.signature, plan)
    won = wins(model, plan)
    checker = RuleChecker(model, plan, around.name, around.wins_in_vjp)
    rules = checker.check(placer, won)
    arguments, results = placer.settle()
    table_notes: list[str] = []
    if plan.activations is not None:
        from tenzr_mlir.plan.match.activations import match_activations  # it loads `structure`

        taken = {win.value.place for win in won}
        anchors = around.anchors or ()
        by_table, rule, table_notes = match_activations(model, plan, anchors, taken, arguments)
        won, rules = [*won, *by_table], (*rules, rule)
    notes = (
        *placer.notes,
        *checker.notes,
        *table_notes,
        *_constant_notes(model, plan),
        *_xla_notes(plan),
        *unlisted_tuples(model.entry, model.signature),
    )
    return Decisions(
        Resolution(plan.mesh, arguments, results, tuple(describe_wins(model, won)), rules, notes),
        {win.value.place: Assignment(win.specs, win.rule) for win in won},
        {place_of(site) for win in won for site in _overridden(win.value)},
        any(splits_size_one(win.value.type.shape, s.dims) for win in won for s in win.specs),
    )


def _constant_notes(model: Model, plan: Plan) -> Iterator[str]:
    """Yields a note if the module has large constants, which every device will hold."""
    functions = model.call_tree.functions.values()
    ops = [op for function in functions for op in function.of_kind({CONSTANT})]
    sizes = [type.nbytes or 0 for _, type in weights(ops, LARGE)]
    if sizes and plan.mesh.size > 1:
        yield (
            f"Each device holds a whole copy of {plural(len(sizes), 'large constant')} "
            f"({describe_bytes(sum(sizes))}): constants stay replicated. `tenzr lift`, or "
            "`lift_constants`, turns them into arguments that a plan can shard."
        )


def _xla_notes(plan: Plan) -> Iterator[str]:
    """Yields notes on what a plan may say but XLA may get wrong or reject."""
    for number, rule in enumerate(plan.values, start=1):
        if any(spec.unreduced for spec in rule.specs):
            yield (
                f"{rule_label(plan, number)}: XLA will add the value up along its unreduced axes, "
                "so it must really be a partial sum. Only `to_exported` checks that."
            )
    for name in plan.mesh.axis_names:
        if not is_portable_axis_name(name):
            yield f"Not every XLA can compile the axis name {quote(name)}. {PLAIN_AXIS_NAMES}"


def _overridden(value: Candidate) -> Iterable[Site]:
    if CONSTRAINT not in value.model.call_tree.every_kind:
        return ()
    return (constraints_on_use if value.is_operand else constraints_on)(value.site, value.position)
