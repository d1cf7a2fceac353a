"""Deciding the constraints on values inside the module."""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from tenzr_mlir.errors import TenzrError, quote
from tenzr_mlir.model.graph import MANUAL, Site
from tenzr_mlir.model.model import Model, describe_value
from tenzr_mlir.model.scopes import Scope, Stack
from tenzr_mlir.model.shardings import manual_axes
from tenzr_mlir.model.types import Shape, describe_type
from tenzr_mlir.plan.conditions import Candidate, op_fits, phase_fits, short_op, value_fits
from tenzr_mlir.plan.patterns import PatternIndex, pattern
from tenzr_mlir.plan.placing import fit
from tenzr_mlir.plan.plan import Plan, physical
from tenzr_mlir.plan.resolution import Constraint
from tenzr_mlir.plan.rules import describe_conditions
from tenzr_mlir.sharding import PartitionSpec
from tenzr_mlir.sharding.spec import describe_spec, named_axes


class Win(NamedTuple):
    value: Candidate
    rule: int  # from 1
    spec: PartitionSpec

    def constraint(self) -> Constraint:
        _, site, result, type = self.value
        return Constraint(
            **vars(describe_value(site, result, type)), spec=self.spec, rule=self.rule
        )


def wins(model: Model, plan: Plan) -> list[Win]:
    """Each value that a rule matches, with the first such rule."""

    @cache
    def fitted(number: int, shape: Shape) -> PartitionSpec:
        return fit(physical(plan, plan.values[number - 1].spec), shape)

    matches = list(_matches(model, plan))
    for value, number in matches:
        if plan.values[number - 1].spec.rank > len(value.type.shape):
            raise _too_long(plan, number, value, [each for each, n in matches if n == number])
    won = [Win(value, number, fitted(number, value.type.shape)) for value, number in matches]
    for win in won:
        _check_manual_axes(plan, win)
    return won


def _matches(model: Model, plan: Plan) -> Iterator[tuple[Candidate, int]]:
    rules = plan.values
    scopes = PatternIndex(pattern("**" if rule.scope is None else rule.scope) for rule in rules)

    @cache
    def naming(scope: Scope) -> list[int]:
        around = [index for index in naming(scope[:-1]) if rules[index].at] if scope else []
        return sorted({*scopes.matching("/".join(scope)), *around})

    @cache
    def shortlist(stack: Stack, kind: str) -> list[int]:
        return [
            index
            for index in naming(stack.scope)
            if phase_fits(rules[index], stack.stage) and op_fits(rules[index], kind)
        ]

    for site in model.sites() if rules else ():
        if not (indices := shortlist(site.stack, site.node.kind)):
            continue
        for result, type in model.results(site):
            value = Candidate(model, site, result, type)
            index = next((i for i in indices if value_fits(rules[i], value)), None)
            if index is not None:
                yield value, index + 1


def rule_label(plan: Plan, number: int) -> str:
    return f"[[values]] rule {number} ({describe_conditions(plan.values[number - 1])})"


def value_label(value: Candidate) -> str:
    type = describe_type(value.type.shape, value.type.dtype)
    return f"{short_op(value.site.node.kind)} {type}{_in_scope(value.site)}"


def _in_scope(site: Site) -> str:
    return f" in {'/'.join(site.stack.scope)}" if site.stack.scope else ""


def _too_long(plan: Plan, number: int, value: Candidate, matched: list[Candidate]) -> TenzrError:
    spec = plan.values[number - 1].spec
    largest = max(
        matched, key=lambda each: (len(each.type.shape) >= spec.rank, each.type.nbytes or 0)
    )
    example = ["*"] * max(len(largest.type.shape), spec.rank)
    return TenzrError(
        f"{rule_label(plan, number)}: the spec {describe_spec(spec)} is longer than the rank, "
        f"{len(value.type.shape)}, of {value_label(value)}.\n  Narrow the rule with `op` or "
        f"`shape`, such as shape = {quote(example)}."
    )


def _check_manual_axes(plan: Plan, win: Win) -> None:
    for computation in win.value.site.around(MANUAL):
        for axis in manual_axes(computation.node.op):
            if axis in named_axes(win.spec):
                raise TenzrError(
                    f"{rule_label(plan, win.rule)}: {value_label(win.value)} lies inside a "
                    f"shard_map (sdy.manual_computation), where the axis {quote(axis)} is manual "
                    "and cannot be constrained.\n  Narrow the rule, or leave that axis out."
                )
