"""Quotes the rules that findings cite, so that a reader need not have the plan open."""

import tomllib
from collections.abc import Sequence
from dataclasses import replace

from tenzr_mlir.analysis.schema import Finding
from tenzr_mlir.plan.activations import LABEL
from tenzr_mlir.plan.labels import path_rule_label
from tenzr_mlir.plan.match.value_rules import rule_label
from tenzr_mlir.plan.plan import Plan
from tenzr_mlir.plan.toml import excerpt


def with_excerpts(findings: Sequence[Finding], plan: Plan | None) -> tuple[Finding, ...]:
    cited = {label for finding in findings for label in finding.rules}
    if plan is None or not cited:
        return tuple(findings)
    document = tomllib.loads(plan.dumps())
    rules = {LABEL: ("[activations]", document.get("activations", {}))}
    for table in ("args", "results"):
        for key, rule in document.get(table, {}).items():
            rules[path_rule_label(table, key)] = f"[{table}]", {key: rule}
    for number, rule in enumerate(document.get("values", ()), 1):
        rules[rule_label(plan, number)] = "[[values]]", rule
    texts = {label: excerpt(*rules[label]) for label in cited & rules.keys()}
    return tuple(
        replace(finding, excerpts=tuple(texts[label] for label in finding.rules if label in texts))
        for finding in findings
    )
