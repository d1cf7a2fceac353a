"""Reading a plan back out of a sharded module."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PureWindowsPath
from typing import Any

from tenzr_mlir.errors import TenzrError, plural, warn
from tenzr_mlir.ir.builders import CONSTRAINT
from tenzr_mlir.ir.ops import attribute_value
from tenzr_mlir.model.dataflow import producer
from tenzr_mlir.model.graph import Site
from tenzr_mlir.model.model import Model, traceback
from tenzr_mlir.model.shardings import BRANCH_END, PLAN_RECORD, RULE_RECORD, Meshes, shardings_of
from tenzr_mlir.model.tensors import Slot
from tenzr_mlir.plan.conditions import Candidate, short_op
from tenzr_mlir.plan.constraining import wins
from tenzr_mlir.plan.folding import fold
from tenzr_mlir.plan.patterns import escape
from tenzr_mlir.plan.placing import Placer
from tenzr_mlir.plan.plan import Plan, revised
from tenzr_mlir.plan.rules import Rule
from tenzr_mlir.sharding import PartitionSpec
from tenzr_mlir.sharding.mesh import describe_mesh, same_axes
from tenzr_mlir.sharding.spec import named_axes

_Condition = tuple[str, Any]


def read_back(model: Model) -> Plan:
    """The recorded plan if that tells the whole story, or else one written from the IR.

    It has existing = "replace", so that every edit takes effect, unless some of the module's
    shardings cannot be written as rules.
    """
    meshes = Meshes(model.module)
    if (mesh := meshes.main()) is None:
        raise TenzrError("The module is not sharded, so there is no plan to read.")
    if others := [each for each in meshes.used() if not same_axes(each, mesh)]:
        raise TenzrError(
            f"The module is sharded on several meshes, {describe_mesh(mesh)} and "
            f"{describe_mesh(others[0])}, and a plan has one."
        )
    found = [
        (site, position, PartitionSpec.from_attribute(sharding))
        for site in model.graph.root.sites()
        if site.node.kind in (CONSTRAINT, "sdy.reshard") or not site.node.kind.startswith("sdy.")
        for position, sharding in enumerate(shardings_of(site.node.op))
        if meshes.counts(meshes.of(sharding)) and BRANCH_END not in site.node.op.attributes
    ]
    if (recorded := _recorded(model, [site for site, _, _ in found])) is not None:
        return recorded
    wanted = {
        made: spec
        for site, position, spec in found
        if _can_write(spec) and (made := _constrained(site, position))
    }
    rules, expressed = _value_rules(model, wanted)
    specs = [slot.sharding.spec for side in model.signature for slot in side if slot.sharding]
    left = len(found) - expressed + sum(not _can_write(spec) for spec in specs)
    if left:
        warn(
            f"No rule can name {plural(left, 'sharding')} of the module, so the plan has "
            'existing = "keep". "replace" would discard them.'
        )
    arguments, results = map(_path_rules, model.signature)
    return Plan(mesh, arguments, results, rules, existing="keep" if left else "replace")


def _recorded(model: Model, constraints: list[Site]) -> Plan | None:
    text = attribute_value(model.module, PLAN_RECORD)
    if text is None or not all(RULE_RECORD in site.node.op.attributes for site in constraints):
        return None
    with suppress(TenzrError):  # the module may have been edited, or have lost its names
        plan = revised(Plan.loads(text), existing="replace")
        answer = model.signature if plan.unmatched == "propagate" else None
        placed = Placer(model.signature, plan).settle(answer)
        planned = [each.spec for side in placed for each in side]
        actual = [slot.tensor().spec for side in model.signature for slot in side]
        if planned == actual and len(wins(model, plan)) == len(constraints):
            return plan
    return None


def _can_write(spec: PartitionSpec) -> bool:
    return all(isinstance(axis, str) for axis in named_axes(spec))


def _constrained(site: Site, position: int) -> tuple[Site, int] | None:
    return producer(site) if site.node.kind.startswith("sdy.") else (site, position)


def _path_rules(slots: list[Slot]) -> dict[str, PartitionSpec]:
    uses = Counter(slot.path for slot in slots)
    named = [
        (slot.path if uses[slot.path] == 1 else f"#{slot.number}", slot.sharding.spec)
        for slot in slots
        if slot.sharding and _can_write(slot.sharding.spec)
    ]
    return {key: group[0][1] for key, group in fold(named, lambda n: n[0], lambda n: n[1])}


def _value_rules(
    model: Model, wanted: dict[tuple[Site, int], PartitionSpec]
) -> tuple[list[Rule], int]:
    """Rules that constrain only wanted values, and how many of those they reach."""
    lookalikes: dict[tuple[Any, ...], list[Candidate]] = {}
    for site in model.sites() if wanted else ():
        for result, type in model.results(site):
            scope, stage = site.stack
            shape = tuple(size if isinstance(size, int) else "*" for size in type.shape)
            key = ("/".join(scope), short_op(site.node.kind), shape, stage.phase)
            lookalikes.setdefault(key, []).append(Candidate(model, site, result, type))
    rows, expressed = [], 0
    for key, values in lookalikes.items():
        specs = [wanted.get((value.site, value.result)) for value in values]
        for condition, spec, count in _selections(values, specs):
            rows.append((*key, condition, spec))
            expressed += count
    rules = []
    for scopes, group in fold(rows, lambda row: row[0], lambda row: row[1:]):
        _, op, shape, phase, condition, spec = group[0]
        rules.append(
            Rule(scope=scopes, op=op, shape=shape, phase=phase, spec=spec, **dict(condition))
        )
    return rules, expressed


def _selections(
    values: list[Candidate], specs: list[PartitionSpec | None]
) -> Iterator[tuple[tuple[_Condition, ...], PartitionSpec | None, int]]:
    """Among values of one scope, op and shape, conditions that pick those with one spec."""
    if len(set(specs)) == 1:
        if specs[0] is not None:
            yield (), specs[0], len(values)
        return
    having: dict[_Condition, set[int]] = {}
    for index, value in enumerate(values):
        for condition in _conditions(value):
            having.setdefault(condition, set()).add(index)
    covered: set[int] = set()
    for condition, indices in having.items():
        chosen = {specs[index] for index in indices}
        if len(chosen) == 1 and None not in chosen and indices - covered:
            yield (condition,), chosen.pop(), len(indices - covered)
            covered |= indices


def _conditions(value: Candidate) -> Iterator[_Condition]:
    yield from (("consumes", escape(slot.path)) for slot in value.model.arguments_read(value.site))
    for file, line in traceback(value.site):
        if name := PureWindowsPath(file).name:  # it splits at both kinds of slash
            yield "source", f"{name}:{line}"
