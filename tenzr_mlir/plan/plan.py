"""The Plan: a mesh, and rules that say how to shard a model on it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from types import MappingProxyType
from typing import Any, NoReturn

from tenzr_mlir.model.compiler_options import CompilerOptions, checked_options
from tenzr_mlir.plan import toml
from tenzr_mlir.plan.activations import LABEL, Activations, activations_table, with_axes
from tenzr_mlir.plan.kernel_rule import KernelRule
from tenzr_mlir.plan.labels import kernel_rule_label, path_rule_label, value_rule_label
from tenzr_mlir.plan.patterns import pattern, wildcard_sources
from tenzr_mlir.plan.rewrites import REWRITES, Rewrite, rewrite_class
from tenzr_mlir.plan.rules import (
    AnyRule,
    PathRule,
    Rule,
    checked_comment,
    one_of,
    resized_rule,
    rule_table,
)
from tenzr_mlir.plan.tables import from_table, to_table
from tenzr_mlir.sharding import Mesh, PartitionSpec
from tenzr_mlir.sharding.coercion import as_list, is_text
from tenzr_mlir.sharding.dims import RESERVED_WORDS
from tenzr_mlir.sharding.hints import axis_hint
from tenzr_mlir.sharding.mesh import as_mesh, axis_sizes, custom_order, describe_mesh, same_axes
from tenzr_mlir.sharding.named import check_on_mesh
from tenzr_mlir.sharding.spec import named_axes, plain_dims, renamed
from tenzr_mlir.sharding.sub_axes import (
    Axis,
    SubAxis,
    axis_name,
    check_coexist,
    parse_axis,
    resized,
)
from tenzr_mlir.support.errors import TenzrError, located, quote
from tenzr_mlir.support.files import PathLike, read_file, write_file

POLICIES = {
    "unmatched": ("open", "replicate", "propagate", "error"),
    "existing": ("keep", "replace"),
    "indivisible": ("error", "replicate"),
}
"""The choices for each policy, with the default first."""


class Plan:
    """Says how to shard a model on a mesh. It is immutable, and equal by value.

    In each of `args`, `results`, `values` and `kernels`, the first matching rule wins.

    Args:
        mesh: A Mesh, one of JAX's, or a mapping of axis names to sizes.
        args: Patterns for arguments, each with a spec, a PathRule or a dict of its options.
        results: The same for results.
        values: Rules for values inside the module.
        activations: The axes of the batch, the sequence and the other dimensions of all
            activations: Activations, or a dict of its keys. Rules for values come first.
        kernels: How custom calls may be split and what they cost, as KernelRules or dicts.
        microbatches: To run the batch in parts: Microbatches, or a dict of `count` and `args`.
        compiler_options: Options for XLA, as `jax.jit` takes them. The sharded program is run and
            costed under these.
        axes: Logical names that specs may use, each for an axis, several axes or None.
        unmatched: For arguments no rule names: "open", "replicate", "propagate" or "error".
        existing: For shardings already in the module: "keep" or "replace".
        indivisible: For an argument or result that its axes do not divide: "error" or "replicate".
        comment: Free text, which is saved with the plan.
        **rewrites: Any other table that rewrites the step, by its name.
    """

    mesh: Mesh
    args: Mapping[str, PathRule]
    results: Mapping[str, PathRule]
    values: tuple[Rule, ...]
    activations: Activations | None
    kernels: tuple[KernelRule, ...]
    microbatches: Any
    pipeline: Any
    compiler_options: CompilerOptions
    axes: Mapping[str, tuple[Axis, ...]]
    unmatched: str
    existing: str
    indivisible: str
    comment: str | None
    _file: str | None

    def __init__(
        self,
        mesh: Any,
        args: Mapping[str, Any] | None = None,
        results: Mapping[str, Any] | None = None,
        values: Iterable[Rule | Mapping[str, Any]] = (),
        *,
        axes: Mapping[str, Any] | None = None,
        unmatched: str = "open",
        existing: str = "keep",
        indivisible: str = "error",
        comment: str | None = None,
        activations: Activations | Mapping[str, Any] | None = None,
        kernels: Iterable[KernelRule | Mapping[str, Any]] = (),
        microbatches: Rewrite | Mapping[str, Any] | None = None,
        compiler_options: CompilerOptions | None = None,
        **rewrites: Rewrite | Mapping[str, Any] | None,
    ) -> None:
        state = vars(self)  # __setattr__ refuses every assignment
        state["_file"] = None
        state["comment"] = checked_comment(comment)
        state["mesh"] = _checked_mesh(mesh)
        state["axes"] = MappingProxyType(_logical_axes(self.mesh, _table("axes", axes)))
        state["args"] = MappingProxyType(self._path_rules("args", args))
        state["results"] = MappingProxyType(self._path_rules("results", results))
        rules = enumerate(as_list(values, "values"), start=1)
        state["values"] = tuple(self._value_rule(number, rule) for number, rule in rules)
        with located(LABEL):
            table = None if activations is None else from_table(Activations, activations)
            state["activations"] = table
            physical_activations(self)  # checks its axes
        tables = enumerate(as_list(kernels, "kernels"), start=1)
        state["kernels"] = tuple(_kernel_rule(number, table) for number, table in tables)
        # Each rewrite is an attribute, which is None if the plan has no such table.
        rewrites = dict.fromkeys(REWRITES) | {"microbatches": microbatches} | rewrites
        state.update({name: _rewrite(name, table) for name, table in rewrites.items()})
        with located("[compiler_options]"):
            state["compiler_options"] = MappingProxyType(checked_options(compiler_options))
        chosen = {"unmatched": unmatched, "existing": existing, "indivisible": indivisible}
        state.update({name: one_of(name, chosen[name], POLICIES[name]) for name in POLICIES})

    @classmethod
    def load(cls, path: PathLike) -> Plan:
        """Reads a plan file, which is TOML in UTF-8. Later errors about the plan name the file."""
        with located(path):
            plan = cls.loads(toml.decode(read_file(path, toml.MAX_BYTES)))
        vars(plan)["_file"] = str(path)
        return plan

    @classmethod
    def loads(cls, text: str) -> Plan:
        """Reads a plan from the TOML of a plan file."""
        return cls(**toml.parse(text, POLICIES))

    def dumps(self) -> str:
        """Returns the plan's TOML, with control characters escaped. Equal plans give equal text."""
        return self._text

    def save(self, path: PathLike) -> None:
        """Writes the plan as TOML. If that fails, an existing file stays as it was."""
        write_file(path, self.dumps().encode())

    def with_mesh(self, mesh: Any) -> Plan:
        """Returns a plan with the same rules on another mesh, which must have the axes they use.

        Where an axis has another size, its sub-axes keep the boundaries that divide that size, and
        the last of them takes the rest.
        """
        with located(self._file):
            target = _checked_mesh(mesh)
        old, new = axis_sizes(self.mesh), axis_sizes(target)
        return revised(
            self,
            mesh=target,
            axes={name: resized(axes, old, new) for name, axes in self.axes.items()},
            args={key: resized_rule(rule, old, new) for key, rule in self.args.items()},
            results={key: resized_rule(rule, old, new) for key, rule in self.results.items()},
            values=[resized_rule(rule, old, new) for rule in self.values],
            activations=self.activations
            and with_axes(self.activations, lambda axes: resized(axes, old, new)),
        )

    @cached_property
    def _text(self) -> str:
        """The plan's file, which is also what makes two plans equal."""
        policies = {name: getattr(self, name) for name in POLICIES}
        return toml.render(
            settings={
                "comment": self.comment,
                "device_ids": custom_order(self.mesh),
                **{name: value for name, value in policies.items() if value != POLICIES[name][0]},
            },
            tables={
                "mesh": axis_sizes(self.mesh),
                "axes": {name: plain_dims(PartitionSpec(to))[0] for name, to in self.axes.items()},
                "activations": activations_table(self.activations) if self.activations else {},
                **{name: to_table(rewrite) for name, rewrite in rewrites_of(self).items()},
                "compiler_options": self.compiler_options,
                "args": {key: _entry(rule) for key, rule in self.args.items()},
                "results": {key: _entry(rule) for key, rule in self.results.items()},
            },
            arrays={
                "kernels": [to_table(rule) for rule in self.kernels],
                "values": [rule_table(rule) for rule in self.values],
            },
        )

    def _path_rules(self, table: str, given: object) -> dict[str, PathRule]:
        rules = {}
        for key, entry in _table(table, given).items():
            with located(path_rule_label(table, key)):
                is_bare_spec = not isinstance(entry, Mapping | PathRule)
                rule = PathRule(entry) if is_bare_spec else from_table(PathRule, entry)
                wildcard_sources(pattern(key), pattern(rule.like or ""))  # checks both patterns
                rules[key] = self._checked(rule)
        return rules

    def _value_rule(self, number: int, entry: object) -> Rule:
        with located(value_rule_label(number)):
            return self._checked(from_table(Rule, entry))

    def _checked(self, rule: AnyRule) -> AnyRule:
        """Checks a rule against the mesh. Returns a copy without its NamedSharding's mesh."""
        if rule._mesh is not None and not same_axes(rule._mesh, self.mesh):
            raise TenzrError(
                f"Its sharding is on the mesh {describe_mesh(rule._mesh)}, "
                f"but the plan's is {describe_mesh(self.mesh)}."
            )
        if rule.spec is not None:
            physical(self, rule.spec)
        if isinstance(rule, Rule) and rule.then is not None:
            with located("then"):
                physical(self, rule.then)
        if isinstance(rule, PathRule) and rule.largest:
            physical(self, PartitionSpec(rule.largest))
        return replace(rule)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("A Plan is immutable.")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and self.dumps() == other.dumps()

    def __hash__(self) -> int:
        return hash(self.dumps())

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan.loads, (self.dumps(),)

    def __repr__(self) -> str:
        rules = f"{len(self.args)} args, {len(self.results)} results, {len(self.values)} values"
        return f"<Plan on {describe_mesh(self.mesh)}: {rules}>"


def as_plan(plan: object) -> Plan:
    if not isinstance(plan, Plan):
        raise TenzrError(f"Expected a Plan, not {plan!r}. `Plan.load(path)` reads a file.")
    return plan


def revised(plan: Plan, **changes: Any) -> Plan:
    """Returns a copy of the plan with some of the constructor's arguments changed."""
    arguments = {name: value for name, value in vars(plan).items() if not name.startswith("_")}
    with located(plan._file):
        copy = Plan(**arguments | changes)
    vars(copy)["_file"] = plan._file
    return copy


def rewrites_of(plan: Plan) -> dict[str, Rewrite]:
    """Returns the plan's tables that rewrite the step, by name, in the order of `REWRITES`."""
    return {name: vars(plan)[name] for name in REWRITES if vars(plan).get(name)}


def without_rewrites(plan: Plan) -> Plan:
    return revised(plan, **dict.fromkeys(rewrites_of(plan)))


def file_of(plan: Plan) -> str | None:
    """Returns the file that the plan was read from, for use in messages."""
    return plan._file


def physical(plan: Plan, spec: PartitionSpec) -> PartitionSpec:
    """Replaces a spec's logical names with mesh axes, and checks it against the plan's mesh."""

    def resolved(axis: Axis) -> tuple[Axis, ...]:
        name = axis_name(axis)
        if not plan.mesh.has_axis(name):
            if name not in plan.axes:
                hint = axis_hint(name, [*plan.mesh.axis_names, *plan.axes])
                raise TenzrError(f"There is no axis {quote(name)}. {hint}")
            if isinstance(axis, SubAxis):
                raise TenzrError(f"{axis} must name an axis of the mesh, not a logical name.")
            return plan.axes[name]
        check_on_mesh(axis, plan.mesh)
        return (axis,)

    result = renamed(spec, resolved, axis_sizes(plan.mesh))
    check_coexist(named_axes(result))
    return result


def physical_activations(plan: Plan) -> Activations | None:
    """Returns the plan's [activations], with mesh axes in place of logical names."""
    if plan.activations is None:
        return None
    return with_axes(
        plan.activations, lambda axes: physical(plan, PartitionSpec(axes)).dims[0].axes
    )


def _rewrite(name: str, table: object) -> Rewrite | None:
    if name not in REWRITES:
        raise TypeError(f"Plan() got an unexpected keyword argument {name!r}")
    with located(f"[{name}]"):
        return None if table is None else from_table(rewrite_class(name), table)


def _kernel_rule(number: int, table: object) -> KernelRule:
    with located(kernel_rule_label(number)):
        return from_table(KernelRule, table)


def _checked_mesh(given: object) -> Mesh:
    with located("[mesh]"):
        mesh = as_mesh(given)
        if not mesh.ndim:
            raise TenzrError("A plan's mesh needs an axis, such as data = 8.")
    return mesh


def _table(name: str, given: object) -> Mapping[str, Any]:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise TenzrError(f"{name} must be a table of keys and values, not {quote(given)}.")
    for key in given:
        if not is_text(key):
            raise TenzrError(f'The keys of {name} are strings, such as "#0"; not {key!r}.')
    return given


def _logical_axes(mesh: Mesh, given: Mapping[str, Any]) -> dict[str, tuple[Axis, ...]]:
    logical = {}
    for name, target in given.items():
        with located(f"[axes] {quote(name)}"):
            dims = PartitionSpec(target).dims
            if name in RESERVED_WORDS or not dims or dims[0].open or dims[0].priority is not None:
                raise TenzrError('A logical name stands for an axis, a list of axes or "None".')
            if parse_axis(name) != name:
                raise TenzrError("In a spec that means a sub-axis. Choose another name.")
            logical[name] = dims[0].axes
            if mesh.has_axis(name) and logical[name] != (name,):
                raise TenzrError("That is already an axis of the mesh. Choose another name.")
            for axis in logical[name]:
                check_on_mesh(axis, mesh)
    return logical


def _entry(rule: PathRule) -> object:
    """Returns a rule's value in [args] or [results], which is a bare spec if it has no options."""
    table = rule_table(rule)
    return table["spec"] if table.keys() == {"spec"} else table
