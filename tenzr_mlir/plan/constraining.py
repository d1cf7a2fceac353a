"""Deciding the constraints on values inside the module."""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from tenzr_mlir.errors import TenzrError, quote
from tenzr_mlir.model.graph import Site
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
from tenzr_mlir.sharding.spec import axes_of, describe_spec


class Win(NamedTuple):
    value: Candidate
    rule: int  # from 1
    spec: PartitionSpec

    def constraint(self) -> Constraint:
        _, site, result, type = self.value
        return Constraint(
            **vars(describe_value(site, result, type)), spec=self.spec, rule=self.rule
        )


def wins(model: Model, plan: Plan) -> Iterator[Win]:
    """Each value that a rule matches, with the first such rule."""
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

    @cache
    def fitted(index: int, shape: Shape) -> PartitionSpec:
        return fit(physical(plan, rules[index].spec), shape)

    for site in model.sites() if rules else ():
        if not (indices := shortlist(site.stack, site.node.kind)):
            continue
        for result, type in model.results(site):
            value = Candidate(model, site, result, type)
            index = next((i for i in indices if value_fits(rules[i], value)), None)
            if index is not None:
                _check_rank(plan, index + 1, value)
                win = Win(value, index + 1, fitted(index, type.shape))
                _check_manual_axes(plan, win)
                yield win


def rule_label(plan: Plan, number: int) -> str:
    return f"[[values]] rule {number} ({describe_conditions(plan.values[number - 1])})"


def value_label(value: Candidate) -> str:
    type = describe_type(value.type.shape, value.type.dtype)
    return f"{short_op(value.site.node.kind)} {type}{_in_scope(value.site)}"


def _in_scope(site: Site) -> str:
    return f" in {'/'.join(site.stack.scope)}" if site.stack.scope else ""


def _check_rank(plan: Plan, number: int, value: Candidate) -> None:
    spec, rank = plan.values[number - 1].spec, len(value.type.shape)
    if spec.rank > rank:
        raise TenzrError(
            f"{rule_label(plan, number)}: the spec {describe_spec(spec)} is longer than the rank, "
            f"{rank}, of {value_label(value)}.\n  Narrow the rule with `op` or `shape`, "
            f"such as shape = {quote(['*'] * spec.rank)}."
        )


def _check_manual_axes(plan: Plan, win: Win) -> None:
    for computation in win.value.site.manual_computations():
        for axis in manual_axes(computation):
            if axis in axes_of(win.spec):
                raise TenzrError(
                    f"{rule_label(plan, win.rule)}: {value_label(win.value)} lies inside a "
                    f"shard_map (sdy.manual_computation), where the axis {quote(axis)} is manual "
                    "and cannot be constrained.\n  Narrow the rule, or leave that axis out."
                )
