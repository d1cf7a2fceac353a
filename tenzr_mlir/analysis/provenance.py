"""Which of a plan's rules each sharding comes from, and so which are to blame for a collective.

Some values are *annotated*: a rule or the model's source states their sharding. Every other value
got its axes by propagation. Shardy does not say from where, so that is reconstructed for one mesh
axis at a time. Each annotated value that has the axis passes its rule on

1. forward, to each result that has the axis on the same factor as an operand does;
2. then in any direction along shared factors, which reaches upstream and around loops;
3. and last to any neighbour that has the axis.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from functools import cache, partial
from typing import Literal, NamedTuple

from tenzr_mlir.cost.estimate import CountedCollective
from tenzr_mlir.factors.axes import Sharding, all_axes, axis_names
from tenzr_mlir.factors.op_strategy import project
from tenzr_mlir.factors.sharding_rule import ShardingRule, TensorMapping
from tenzr_mlir.graph.graph import Op, OpGraph, Value
from tenzr_mlir.graph.like_xla.before_shardy import CAPTURE_MARK, SIGNATURE_MARK
from tenzr_mlir.graph.prepare import PreparedModule
from tenzr_mlir.ir.op_kinds import RESHARD
from tenzr_mlir.ir.ops import attribute_value
from tenzr_mlir.model.guards import GUARD
from tenzr_mlir.model.shardings import BRANCH_END, PLAN_RECORD, RULE_RECORD
from tenzr_mlir.model.tensors import Signature, Slot
from tenzr_mlir.plan.activations import LABEL, RULE_NUMBER
from tenzr_mlir.plan.labels import SEARCHED, STRATEGY, path_rule_label
from tenzr_mlir.plan.match.signature_rules import Placer
from tenzr_mlir.plan.match.value_rules import rule_label
from tenzr_mlir.plan.plan import Plan
from tenzr_mlir.plan.resolution import Placement, Resolution
from tenzr_mlir.sharding.spec import axes_of, is_open
from tenzr_mlir.support.errors import TenzrError, some, warn

# Constraints with these marks were added for XLA's sake, and say nothing about any rule.
_NOT_ANNOTATIONS = (BRANCH_END, CAPTURE_MARK, GUARD)

_RuleLabels = dict[Value, str | None]
"""The label of each value's rule, or None where the model's source is the cause."""


class Origin(NamedTuple):
    """What chose the sharding of an argument or a result."""

    kind: Literal["rule", "propagation", "source"]
    rule: str | None = None


class Provenance:
    def __init__(
        self, prepared: PreparedModule, graph: OpGraph, resolution: Resolution | None
    ) -> None:
        """Without a `resolution`, the plan that the module records is matched again."""
        text = attribute_value(prepared.module.operation, PLAN_RECORD)
        self.plan = plan = Plan.loads(text) if isinstance(text, str) else None
        self.arguments, self.results = _signature_origins(prepared.signature, plan, resolution)
        self.has_table = plan is not None and plan.activations is not None
        self.is_searched = plan is not None and f"{STRATEGY}{SEARCHED}" in (plan.comment or "")
        self._ops = graph.ops
        sides = (
            (prepared.signature.arguments, self.arguments, graph.arguments),
            (prepared.signature.results, self.results, graph.results),
        )
        self._annotated: _RuleLabels = {
            values[slot.position]: origin.rule
            for slots, origins, values in sides
            for slot, origin in zip(slots, origins, strict=True)
            if slot.position is not None and origin.kind != "propagation"
        }
        self._add_constraints(plan)
        self._along = cache(self._spread_along)

    def rule_on(self, value: Value) -> str | None:
        """Returns the rule that states the value's own sharding, if one does."""
        return self._annotated.get(value)

    def rules_behind(self, counted: CountedCollective) -> tuple[str, ...]:
        """Returns the rules that put the collective's axes on what it moves, and on the result."""
        op, value, axes = counted.op, counted.value, counted.collective.axes
        if op is None:
            return self._rules_along([value] if value else [], axes)
        tensors = (*op.operands, *op.results)
        present = axis_names(axis for tensor in tensors for axis in all_axes(tensor.sharding))
        if op.rule and axes.isdisjoint(present):
            # XLA borrowed an idle axis to settle a conflict between the others.
            axes = frozenset(present)
        moved = [value] if value and value in op.operands else op.operands
        on_results = [*map(self.rule_on, op.results), *self._rules_along(op.results, axes)]
        # If no rule explains the results, the conflict is between the operands.
        on_others = () if any(on_results) else self._rules_along(op.operands, axes)
        return distinct_rules((*self._rules_along(moved, axes), *on_results, *on_others))

    def _rules_along(self, values: Iterable[Value], axes: Iterable[str]) -> tuple[str, ...]:
        return distinct_rules(self._along(a).get(value) for value in values for a in sorted(axes))

    def _add_constraints(self, plan: Plan | None) -> None:
        """Marks the result of each sharding constraint as annotated."""
        annotated = self._annotated
        labels = {n: rule_label(plan, n) for n, _ in enumerate(plan.values, 1)} if plan else {}
        labels[RULE_NUMBER] = LABEL
        for op in self._ops:
            if op.kind != RESHARD:
                continue
            attributes = op.node.op.attributes
            if any(mark in attributes for mark in _NOT_ANNOTATIONS):
                continue
            (before,), (after,) = op.operands, op.results
            if SIGNATURE_MARK in attributes:  # it repeats an argument's or a result's sharding
                is_argument = not before.producers and before.sharding == after.sharding
                tensor = before if is_argument else after.uses[0].op.results[0]
                if tensor not in annotated:
                    continue
                annotated[after] = annotated[tensor]
            else:
                annotated[after] = labels.get(attribute_value(op.node.op, RULE_RECORD))
            # Shardy moves a constraint onto the op that makes the value, if it is the only use.
            is_computed = before.producers and before.producers[0].kind != RESHARD
            if is_computed and before.sharding == after.sharding and len(before.uses) == 1:
                annotated[before] = annotated[after]

    def _spread_along(self, axis: str) -> _RuleLabels:
        """Returns the rule that each value has this axis from, by the three stages above.

        A value is queued only when it gets its rule, which happens once, so the search ends.
        """
        has_axis = cache(lambda sharding: axis in axis_names(all_axes(sharding)))
        rules = {v: rule for v, rule in self._annotated.items() if has_axis(v.sharding)}

        def lacks_rule(value: Value) -> bool:
            return value not in rules and has_axis(value.sharding)

        @cache
        def factors_split(rule: ShardingRule, mapping: TensorMapping, by: Sharding) -> set[int]:
            return {f for f, axes in project(rule, mapping, by).items() if axis in axis_names(axes)}

        def neighbours(op: Op, _: Value) -> Sequence[Value]:
            return (*op.operands, *op.results)

        def on_same_factor(op: Op, value: Value) -> Sequence[Value]:
            rule = op.rule
            if rule is None:
                return neighbours(op, value)
            tensors = zip((*rule.operands, *rule.results), neighbours(op, value), strict=True)
            split = {v: factors_split(rule, mapping, v.sharding) for mapping, v in tensors}
            return [other for other in split if split[other] & split[value]]

        for op in self._ops:
            for value in filter(lacks_rule, op.results):
                sources = [other for other in on_same_factor(op, value) if other in rules]
                if sources:
                    rules[value] = rules[sources[0]]
        unfinished = {op for op in self._ops if any(map(lacks_rule, (*op.operands, *op.results)))}
        for related in (on_same_factor, neighbours):
            queue = deque(rules)
            while queue:
                value = queue.popleft()
                ops = (*value.producers, *(use.op for use in value.uses))
                others = (other for op in ops if op in unfinished for other in related(op, value))
                for other in filter(lacks_rule, others):
                    rules[other] = rules[value]
                    queue.append(other)
        return rules


def op_to_blame(op: Op) -> Op:
    """Returns the op itself, or for a guard against a fault of XLA, the op that it guards."""
    while GUARD in op.node.op.attributes and op.results[0].uses:
        op = op.results[0].uses[0].op
    return op


def distinct_rules(labels: Iterable[str | None]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, labels)))


def _signature_origins(
    signature: Signature, plan: Plan | None, resolution: Resolution | None
) -> tuple[list[Origin], list[Origin]]:
    placed_arguments, placed_results = _placements(signature, plan, resolution)
    policy = plan.unmatched if plan and resolution is None else None
    arguments = list(map(partial(_origin, "args", policy), signature.arguments, placed_arguments))
    results = list(map(partial(_origin, "results", policy), signature.results, placed_results))
    # Of a donated argument and its result, one that has no rule takes its sharding from the other.
    numbers = {slot.position: slot.number for slot in signature.results}
    for slot in signature.arguments:
        number = numbers.get(slot.donated_to)
        if number is None:
            continue
        argument, result = arguments[slot.number], results[number]
        placement = placed_results[number]
        is_by_donation = placement is not None and placement.origin == "donation"
        if result.rule and argument.rule is None:
            arguments[slot.number] = result
        elif result.rule is None and (argument.rule or is_by_donation):
            results[number] = argument
    return arguments, results


def _placements(
    signature: Signature, plan: Plan | None, resolution: Resolution | None
) -> Sequence[Sequence[Placement | None]]:
    """Returns what the plan decided for each argument, and for each result."""
    if resolution is not None:
        return resolution.arguments, resolution.results
    unknown = [(None,) * len(slots) for slots in signature]
    if plan is None:
        return unknown
    try:
        arguments, results = Placer(signature, plan).settle()
    except TenzrError as error:
        _warn_of_stale_plan(str(error))
        return unknown
    sides = (("args", plan.args, arguments), ("results", plan.results, results))
    unmatched = [
        path_rule_label(table, key)
        for table, rules, placements in sides
        for key in sorted(rules.keys() - {placed.rule for placed in placements})
        if not rules[key].optional
    ]
    if unmatched:
        _warn_of_stale_plan(f"Nothing matches {some(unmatched)}.")
    return arguments, results


def _warn_of_stale_plan(cause: str) -> None:
    warn(
        "The plan that this module records no longer fits its arguments and results, so some of "
        "their shardings are shown as the source's own. The module may have been edited, or saved "
        f"without its names. {cause}"
    )


def _origin(table: str, policy: str | None, slot: Slot, placement: Placement | None) -> Origin:
    """`policy` is a stored plan's `unmatched`, whose shardings now look like the source's own."""
    spec = slot.sharding.spec if slot.sharding else None
    if spec is None or (is_open(spec) and not axes_of(spec)):
        return Origin("propagation")
    if placement is None:
        return Origin("source")
    if placement.rule is not None:
        return Origin("rule", path_rule_label(table, placement.rule))
    chosen_by = policy if policy and placement.origin == "source" else placement.origin
    if chosen_by == "replicate" and table == "args" and not axes_of(spec):
        return Origin("rule", 'unmatched = "replicate"')
    return Origin("propagation" if chosen_by == "propagate" else "source")
