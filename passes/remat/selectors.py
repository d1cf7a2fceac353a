"""The selectors of a [remat] table, which name values as the conditions of a [[values]] rule do."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from tenzr_mlir.graph.graph import Op, Value
from tenzr_mlir.graph.ops.grouped_dots import DotForm
from tenzr_mlir.ir.op_kinds import CUSTOM_CALL, DATA_FLOW_EDGE, EXPERT_DOT, RAGGED_DOT
from tenzr_mlir.ir.ops import call_target
from tenzr_mlir.model.call_graph import Site
from tenzr_mlir.model.model import Model
from tenzr_mlir.model.scopes import Scope, Stage
from tenzr_mlir.model.signature import WRAPPED_MAIN
from tenzr_mlir.plan.indices import picked
from tenzr_mlir.plan.match.conditions import Candidate, candidates, short_op, value_tests
from tenzr_mlir.plan.match.shortlists import shortlisted
from tenzr_mlir.plan.rules import Rule, describe_conditions, rule_table
from tenzr_mlir.support.errors import TenzrError, plural, quote, suggest
from tenzr_mlir.support.grouping import grouped

Selector = Mapping[str, Any]
_OF_SHARDING = {"spec", "then", "replicated", "unreduced"}
_KEYS = [key for key in inspect.signature(Rule).parameters if key not in _OF_SHARDING]


class OpKey(NamedTuple):
    """What a selector can say of an op. These are names, and not yet patterns."""

    scope: str
    op: str
    consumes: tuple[str, ...]
    """The paths of the arguments that it reads, the largest first."""


def checked_selector(given: object) -> dict[str, Any]:
    """Returns the selector without the keys that are at their defaults."""
    if not isinstance(given, Mapping):
        raise TenzrError(
            f'A selector is a table, such as {{ scope = "**/mlp", op = "dot_general" }}; '
            f"not {quote(given)}."
        )
    for key in given:
        if key in _OF_SHARDING:
            raise TenzrError(f"A selector takes no {key}. A [[values]] rule can shard the value.")
        if key not in _KEYS:
            raise TenzrError(f"There is no option {quote(key)}. {suggest(key, _KEYS)}")
    if given.get("phase") == "backward":
        raise TenzrError('Only values of the forward pass can be saved, not phase = "backward".')
    return {key: value for key, value in rule_table(_as_rule(given)).items() if key != "spec"}


class Selection:
    """Matches selectors against a module, and returns the values of its op graph.

    The sites of the graph's ops must be in the model's module. A selector counts no recomputed
    copy for `nth` or `count`, so it means the same whatever the export's remat is.
    """

    def __init__(self, model: Model, ops: Sequence[Op]) -> None:
        self._model = model
        for function in model.call_tree.functions.values():
            for node in map(function.node, function.indices_of({CUSTOM_CALL})):
                if call_target(node.op) in (EXPERT_DOT, RAGGED_DOT):  # selectors name the source's
                    function.rename(node, DotForm.of(node.op).written_as)
        self._ops = grouped(ops, lambda op: op.site and _place(op.site))

    def values(self, selectors: Sequence[Selector]) -> set[Value]:
        """Raises a TenzrError if a selector matches nothing, or not its `count`."""
        rules = list(map(_as_rule, selectors))
        found: set[Value] = set()
        for number, (rule, matches) in enumerate(zip(rules, self._matches(rules), strict=True), 1):
            self._check(number, rule, matches)
            found.update(value for match in matches for value in self._values_of(match))
        return found

    def key_of(self, op: Op) -> OpKey:
        assert op.site is not None
        read = self._model.arguments_read(self._sites[_place(op.site)])
        paths = (slot.path for slot in sorted(read, key=lambda slot: -(slot.type.nbytes or 0)))
        return OpKey(op.scope, short_op(op.site.node.kind), tuple(paths))

    @cached_property
    def _sites(self) -> dict[tuple[int, ...], Site]:
        return {_place(site): site for site in self._model.call_tree.root.sites()}

    def _matches(self, rules: list[Rule]) -> Iterator[list[Candidate]]:
        tests = [value_tests(self._model, rule).values() for rule in rules]
        by_scope: list[dict[Scope, list[Candidate]]] = [{} for _ in rules]
        for site, shortlist in shortlisted(self._model, dict(enumerate(rules))):
            for index, scope in shortlist.items():
                rule, stage = rules[index], site.stack.stage
                if stage is Stage.FORWARD or (stage is Stage.RECOMPUTED and rule.nth is None):
                    values = candidates(self._model, site, rule.operand is not None)
                    fitting = (v for v in values if all(test(v) for test in tests[index]))
                    by_scope[index].setdefault(scope, []).extend(fitting)
        for rule, scopes in zip(rules, by_scope, strict=True):
            nth = ":" if rule.nth is None else rule.nth
            yield [values[n] for values in scopes.values() for n in picked(nth, len(values))]

    def _check(self, number: int, rule: Rule, matches: list[Candidate]) -> None:
        label = f"save #{number} ({describe_conditions(rule)})"
        count = sum(match.site.stack.stage is Stage.FORWARD for match in matches)
        if rule.count is not None and count != rule.count:
            raise TenzrError(f"{label} matches {plural(count, 'value')}, not {rule.count}.")
        if not matches and not rule.optional and rule.count is None:
            scopes = sorted("/".join(scope) for scope in self._model.scopes)
            hint = suggest(rule.scope, scopes) if rule.scope and rule.scope not in scopes else ""
            raise TenzrError(
                f"{label} matches no value of the forward pass. "
                + (hint or "`tenzr ls --values` lists them.")
            )

    def _values_of(self, match: Candidate) -> Iterator[Value]:
        for op in self._ops.get(_place(match.site), ()):
            values = op.operands if match.is_operand else op.results
            if op.node.kind != match.site.node.kind:  # it is a part of what the source wrote
                yield from values
            elif op.kind == DATA_FLOW_EDGE:
                yield from values if op.position == match.position else ()
            else:
                yield from values[match.position : match.position + 1]


def _as_rule(selector: Selector) -> Rule:
    return Rule(spec=[], **selector)


def _place(site: Site) -> tuple[int, ...]:
    """Identifies a site, whether its path of calls starts at @main or at the function it wraps."""
    return tuple(step.node.index for step in site.callers() if step.node.callee != WRAPPED_MAIN)
