"""Assertions for tests of sharded models. A failure shows only the IR that matters.

A `program` is anything that `load` takes. A call that could not fail, such as one with no
directive, no limit or a pattern that matches nothing, raises a TenzrError.
"""

import heapq
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Iterator, Mapping
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any, NamedTuple

from tenzr_mlir.analysis.budget import Budget
from tenzr_mlir.api.explain import Report, explain
from tenzr_mlir.api.load import load
from tenzr_mlir.api.program import artifact_of
from tenzr_mlir.cost.hardware import Hardware
from tenzr_mlir.ir.ops import attribute
from tenzr_mlir.model.call_graph import KERNEL_WRAPPER
from tenzr_mlir.model.microbatch_records import DATA_AXES, batch_dim
from tenzr_mlir.model.model import Model
from tenzr_mlir.model.propagated import propagated_module
from tenzr_mlir.model.shardings import sharding_of, unpack
from tenzr_mlir.model.tensors import closed_spec
from tenzr_mlir.model.types import describe_type
from tenzr_mlir.passes.gspmd.import_gspmd import import_gspmd
from tenzr_mlir.plan.match.decide import Surroundings, decide
from tenzr_mlir.plan.match.signature_rules import fit
from tenzr_mlir.plan.match.value_rules import value_label, wins
from tenzr_mlir.plan.plan import Plan, physical
from tenzr_mlir.plan.rules import Rule
from tenzr_mlir.plan.tables import from_table
from tenzr_mlir.sharding import Mesh, PartitionSpec
from tenzr_mlir.sharding.named import is_sharding
from tenzr_mlir.sharding.spec import as_spec, closed, describe_spec, padded, with_dims
from tenzr_mlir.sharding.sub_axes import Axis, is_major_part
from tenzr_mlir.support.errors import TenzrError

__all__ = ["assert_budget", "assert_sharding", "filecheck", "propagated_shardings"]

_MOST_COLUMNS = 400  # how much of a line of IR a failure shows


def filecheck(program: Any, checks: str, *, names: bool = False, prefix: str = "CHECK") -> None:
    """Asserts that a program's text passes FileCheck's directives, one on each line of `checks`.

    With `names`, the text has locations, which hold paths and scopes. A failure shows the lines of
    IR that are most like the directive.
    """
    __tracebackhide__ = True
    if not any(prefix + separator in checks for separator in ":-{"):
        raise TenzrError(f"The checks have no {prefix} line, so they could not fail.")
    text = load(program).to_text(names=names)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "checks").write_text(checks, encoding="utf-8")
        finished = subprocess.run(
            [sys.executable, "-X", "utf8", "-m", "filecheck", "--check-prefix", prefix, "checks"],
            input=text,
            cwd=folder,
            capture_output=True,
            encoding="utf-8",
        )
    if finished.returncode:
        raise AssertionError(_filecheck_report(finished.stdout + finished.stderr, checks, text))


def propagated_shardings(
    program: Any, *, argument: str | None = None, result: str | None = None, **conditions: Any
) -> list[tuple[str, PartitionSpec]]:
    """Runs Shardy's propagation, and returns a label and a closed spec for each tensor named.

    Give one of: a pattern for arguments, a pattern for results, or for values the conditions of a
    Rule, such as `scope` and `op`.
    """
    _, found = _find(program, argument, result, conditions)
    return [(tensor.label, tensor.spec) for tensor in found]


def assert_sharding(
    program: Any,
    spec: Any,
    *,
    argument: str | None = None,
    result: str | None = None,
    **conditions: Any,
) -> None:
    """Asserts that some tensors, named as for `propagated_shardings`, end up with `spec`.

    A "?" in the spec accepts any further axes. It may have no priority and no replicated axes.
    """
    __tracebackhide__ = True
    mesh, found = _find(program, argument, result, conditions)
    wanted = physical(Plan(mesh), as_spec(spec.spec if is_sharding(spec) else spec))
    if wanted.replicated or any(dim.priority is not None for dim in wanted.dims):
        raise TenzrError("Propagation uses up priorities and replicated axes. Leave them out.")
    wrong = [tensor for tensor in found if not _satisfies(tensor.spec, wanted)]
    if wrong:
        count = f"{len(wrong)} of {len(found)}"
        message = f"Expected {describe_spec(wanted)}, but after propagation {count} differ."
        for label, actual, op in wrong[:5]:
            message += f"\n  {label} is {describe_spec(actual)}" + (op and f":\n    {op}")
        raise AssertionError(message)


def assert_budget(
    program: Any,
    *,
    memory_limit: int | str | None = None,
    wire_limit: int | str | None = None,
    replicated_limit: float | str | None = None,
    redundancy_limit: float | str | None = None,
    weights: str | None = None,
    compiled: bool = False,
    dims: Mapping[str, int] | None = None,
    hardware: Hardware | str | None = None,
) -> None:
    """Asserts limits on what a Report, or a program that it explains, costs each device.

    Args:
        memory_limit: The most peak memory, in bytes or as a size such as "16GiB".
        wire_limit: The most bytes that collectives may send.
        replicated_limit: The largest share of the weights' bytes that may be replicated.
        redundancy_limit: The most copies of the weights that all devices together may hold.
        weights: A pattern for the arguments that count as weights.
        compiled, dims, hardware: As for `explain`. They cannot change a Report.
    """
    __tracebackhide__ = True
    budget = Budget(memory_limit, wire_limit, replicated_limit, redundancy_limit, weights)
    if budget.is_empty:
        raise TenzrError("No limit is given, so nothing would be checked.")
    if not isinstance(program, Report):
        program = explain(
            program, compiled, hardware=hardware, memory_limit=budget.memory, dims=dims
        )
    elif dims or hardware or (compiled and program.mode != "compiled"):
        raise TenzrError(
            "A Report is already made: give `compiled`, `dims` and `hardware` to `explain`."
        )
    if overruns := list(budget.overruns(program)):
        raise AssertionError("\n".join([*overruns, "", str(program)]))


class _Found(NamedTuple):
    label: str
    spec: PartitionSpec
    op_text: str = ""


def _find(
    source: Any, argument: str | None, result: str | None, conditions: dict[str, Any]
) -> tuple[Mesh, list[_Found]]:
    """Propagates the program, and matches a plan of one rule against it to find the tensors."""
    if (argument is not None) + (result is not None) + bool(conditions) != 1:
        raise TenzrError("Name one thing: `argument`, `result`, or a value by `scope`, `op`, ...")
    if conditions.get("optional") or conditions.get("count") == 0:
        raise TenzrError("The conditions must name something, or nothing would be checked.")
    if "then" in conditions:
        raise TenzrError("`then` is no condition. A use of the value shows it: give `operand`.")
    program = load(source)
    mesh = program.mesh
    if mesh is None:
        raise TenzrError("The program is not sharded.")
    artifact = artifact_of(program)
    module = artifact.parse()
    import_gspmd(module.operation)
    propagated = propagated_module(module.operation, artifact.export_signature, mesh.size)
    model = Model(propagated.operation, artifact.export_signature)
    args, results = ({} if key is None else {key: ()} for key in (argument, result))
    values = [from_table(Rule, {**conditions, "spec": []})] if conditions else []
    plan = Plan(mesh, args, results, values)
    resolution = decide(model, plan, Surroundings(artifact.name)).resolution
    placed = zip(model.signature, (resolution.arguments, resolution.results), strict=True)
    found = [
        _Found(f"{slot.path} ({describe_type(*slot.type[:2])})", closed_spec(slot))
        for slots, placements in placed
        for slot, placement in zip(slots, placements, strict=True)
        if placement.rule is not None
    ]
    return mesh, [*found, *_values(model, plan)]


def _values(model: Model, plan: Plan) -> Iterator[_Found]:
    data_axes = [axis.value for axis in attribute(model.module, DATA_AXES) or ()]
    for win in wins(model, plan):
        op, spec = win.value.site.node.op, fit(PartitionSpec(), win.value.type.shape)
        value = (op.operands if win.value.is_operand else op.results)[win.value.position]
        manual = win.value.site.node.manual
        if manual is not None and KERNEL_WRAPPER in manual.op.attributes:
            # Inside the shard_map that we put around a kernel, a value is one device's piece.
            side = "in_shardings" if win.value.is_operand else "out_shardings"
            held = unpack(attribute(manual.op, side))[win.value.position]
            dims = PartitionSpec.from_attribute(held).dims  # a sum's pieces have one more, first
            spec = PartitionSpec(*dims[len(dims) - spec.rank :])
        elif (held := sharding_of(value)) is not None:
            spec = closed(PartitionSpec.from_attribute(held))
        if data_axes and (batch := batch_dim(value)) is not None:  # it is one replica's piece
            whole = spec.dims[batch]._replace(axes=(*data_axes, *spec.dims[batch].axes))
            spec = with_dims(spec, [*spec.dims[:batch], whole, *spec.dims[batch + 1 :]])
        text = str(op.get_asm(use_local_scope=True, skip_regions=True, large_elements_limit=8))
        yield _Found(value_label(win.value), spec, text.strip())


def _satisfies(actual: PartitionSpec, wanted: PartitionSpec) -> bool:
    if wanted.rank > actual.rank or wanted.unreduced != actual.unreduced:
        return False
    pairs = zip(actual.dims, padded(wanted, actual.rank).dims, strict=True)
    return all(_starts_with(a.axes, w.axes) if w.open else a.axes == w.axes for a, w in pairs)


def _starts_with(axes: tuple[Axis, ...], start: tuple[Axis, ...]) -> bool:
    """Whether propagation could have extended `start` to `axes`. It may grow a last sub-axis."""
    if not start or len(axes) < len(start):
        return not start
    last = len(start) - 1
    return axes[:last] == start[:last] and is_major_part(start[last], axes[last])


def _filecheck_report(output: str, checks: str, text: str) -> str:
    """Returns FileCheck's error, and the lines of IR most like the failing directive."""
    complaint = next((line for line in output.splitlines() if "error" in line), output[:400])
    number = complaint.removeprefix("checks:").partition(":")[0]
    directive = checks.split("\n")[int(number) - 1].strip() if number.isdecimal() else ""
    wanted = directive.partition(":")[2].strip()
    lines = list(enumerate(text.splitlines(), start=1))

    def likeness(line: str) -> int:
        matcher = SequenceMatcher(None, wanted, line[:2000], autojunk=False)
        return sum(block.size**2 for block in matcher.get_matching_blocks())

    closest = sorted(heapq.nlargest(3, lines, key=lambda numbered: likeness(numbered[1])))
    shown = (f"{n:>6}  {textwrap.shorten(line, _MOST_COLUMNS)}" for n, line in closest)
    return "\n".join((complaint, f"  {directive}", "The IR that is most like it:", *shown))
