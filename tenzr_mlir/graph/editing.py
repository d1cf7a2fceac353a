"""The op graph of a step that a pass is about to rewrite, tied to the module's own ops.

A rewrite analyses the graph, and then edits the MLIR ops behind it:

    step = EditableStep(module)
    for statement in step.statements:
        if any(op.flops for op in statement.ops):
            statement.node.op.move_before(step.terminator)

Unlike the graph that costs are counted on, this one is read from the module itself, so it keeps
what must reach the output: dead code, composites, and the calls that XLA runs as a unit.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from tenzr_mlir.factors.sharding_rule import RULE_ATTRIBUTE
from tenzr_mlir.graph.graph import Op, Region, Use, Value, enclosing_regions
from tenzr_mlir.graph.importer import GraphReader, populate_rules
from tenzr_mlir.graph.inliner import INLINEABLE, Locate, inline_calls, with_scope_of_call
from tenzr_mlir.ir.bindings import SsaValue, ir
from tenzr_mlir.ir.calls import callees, entry_function
from tenzr_mlir.ir.op_index import OpIndex
from tenzr_mlir.ir.op_kinds import CALL, COMPOSITE, NESTED_COMPUTATIONS, WHILE
from tenzr_mlir.ir.ops import (
    attribute,
    attribute_value,
    blocks,
    body_of,
    entries,
    loop_body,
    remove_attribute,
    terminator,
    top_level,
)
from tenzr_mlir.ir.serialization import copy_module, read_module, to_portable
from tenzr_mlir.ir.signatures import signature_types
from tenzr_mlir.model.call_graph import CallTree, Frame, Node, Site
from tenzr_mlir.model.model import FRONTEND_ATTRIBUTES
from tenzr_mlir.model.signature import WRAPPED_MAIN
from tenzr_mlir.model.tensors import Signature, Slot
from tenzr_mlir.sharding import Mesh
from tenzr_mlir.support.errors import TenzrError

ISOLATED = (CALL, COMPOSITE, *NESTED_COMPUTATIONS)
"""The kinds of op whose region can read nothing but its own arguments."""


@dataclass(eq=False, slots=True)
class Statement:
    """An MLIR op with everything in its regions, which is the unit that a rewrite can move."""

    node: Node
    ops: list[Op] = field(default_factory=list)

    def inputs(self) -> list[Value]:
        """Returns the values that it reads from outside, as operands or in its regions."""
        made = {result for op in self.ops for result in op.results}
        return [operand for op in self.ops for operand in op.operands if operand not in made]


class EditableStep:
    """Inlines a module's calls in place, and reads the graph of its step.

    Attributes:
        graph: Its ops have sharding rules and sites, and with a `mesh` its values have the
            shardings that the module states.
        statements: The step's top-level ops in order, without the terminator.
        terminator: The step's `func.return`.

    Raises:
        TenzrError: The step has symbolic shapes.
    """

    def __init__(
        self, module: ir.Operation, mesh: Mesh | None = None, locate: Locate = with_scope_of_call
    ) -> None:
        arguments = signature_types(entry_function(module), "arg_attrs")
        if any(isinstance(type, ir.ShapedType) and not type.has_static_shape for type in arguments):
            raise TenzrError(
                "A step with symbolic shapes cannot be rewritten. Export it with fixed sizes."
            )
        self._argument_count = len(arguments)
        self._result_count = len(signature_types(entry_function(module), "res_attrs"))
        lower_chlo(module)
        name = attribute_value(step_function(module), "sym_name")
        inline_calls(module, name, locate, is_kept=_runs_as_a_unit)
        self.functions = top_level(module, "func.func")
        self.terminator = terminator(body_of(self.functions[name]))
        self._read_graph(module, name, mesh)
        self._statements: dict[Node, Statement] = {}
        for op in self.graph.ops:
            for node in _nodes_around(op):
                self._statements.setdefault(node, Statement(node)).ops.append(op)
        self._list_statements()

    def _list_statements(self) -> None:
        top = dict.fromkeys(map(self.top_statement, self.graph.ops))
        self.statements = [statement for statement in top if statement.node.kind != "func.return"]

    def _read_graph(self, module: ir.Operation, name: str, mesh: Mesh | None) -> None:
        op_index = OpIndex(module)
        ops = [op for walk in op_index.walks for op in walk.ops]
        without_rules = [op for op in ops if RULE_ATTRIBUTE not in op.attributes]
        populate_rules(module)
        tree = CallTree(module, name, op_index)
        reader = GraphReader(mesh, functions=tree.functions)
        self.graph = reader.read(tree.root.function, keeps_dead_code=True)
        self._values = reader.values
        for op in self.graph.ops:
            op.site = _site_of(op, tree.root)
        for unruled in without_rules:
            remove_attribute(unruled, RULE_ATTRIBUTE)

    def arguments(self, slots: Sequence[Slot]) -> list[Value]:
        """Returns the value of each of these arguments that the module has."""
        # A function that @main wraps has the same arguments, counted from the end.
        positions = (slot.position for slot in slots if slot.position is not None)
        return [self.graph.arguments[position - self._argument_count] for position in positions]

    def structure_signature(self, signature: Signature) -> Signature:
        """Returns the module's signature with the positions that its slots have in the graph."""

        def shifted(slots: list[Slot], by: int) -> list[Slot]:
            return [
                s if s.position is None else s._replace(position=s.position + by) for s in slots
            ]

        return Signature(
            shifted(signature.arguments, len(self.graph.arguments) - self._argument_count),
            shifted(signature.results, len(self.graph.results) - self._result_count),
        )

    def value_of(self, value: SsaValue) -> Value | None:
        """Returns None for a value that the rewrite added, or that lies in a scalar region."""
        return self._values.get(value)

    def ssa_of(self, value: Value, region: Region | None) -> SsaValue:
        """Returns the value as an op in that region reads it. Only for a carry does that matter."""
        if len(value.producers) < 2 or (entry := value.producers[0]).node.kind != WHILE:
            return self._ssa_values[value]
        loop = entry.node.op
        is_inside = any(around.owner is entry.node for around in enclosing_regions(region))
        values = loop_body(loop).arguments if is_inside else loop.results
        ssa: SsaValue = values[entry.position]
        return ssa

    @cached_property
    def _ssa_values(self) -> dict[Value, SsaValue]:
        return {value: ssa for ssa, value in self._values.items()}

    def results_of(self, statement: Statement) -> list[Value]:
        return [self._values[result] for result in statement.node.op.results]

    def statement_of(self, node: Node) -> Statement:
        return self._statements[node]

    def top_statement(self, op: Op) -> Statement:
        """Returns the top-level statement that the op is a part of."""
        return self._statements[_nodes_around(op)[-1]]

    def statements_beside(self, node: Node) -> list[Statement]:
        """Returns the statements of the node's block in order, without the terminator."""
        by_op = {statement.node.op: statement for statement in self._statements.values()}
        *ops, _ = (view.operation for view in node.op.block)
        return [by_op[neighbour] for neighbour in ops if neighbour in by_op]

    def copy(self, op: Op) -> Op:
        """Inserts a copy after an op that has no regions, and returns it. Nothing uses it yet.

        `graph.ops` and `statements` get their copies when `insert_copies` is called.
        """
        clone = op.node.op.clone(ip=ir.InsertionPoint.after(op.node.op)).operation
        results = tuple(replace(result, producers=[], uses=[]) for result in op.results)
        copy = replace(op, node=replace(op.node, op=clone), results=results)
        for ssa, result in zip(clone.results, results, strict=True):
            result.producers.append(copy)
            self._values[ssa] = result
        for use in copy.operand_uses:
            use.value.uses.append(use)
        self._statements[copy.node] = Statement(copy.node, [copy])
        return copy

    def insert_copies(self, copies: dict[Op, Op]) -> None:
        """Lists each copy after its original. Doing that for all at once takes linear time."""

        def with_copies(ops: list[Op]) -> list[Op]:
            return [listed for op in ops for listed in (op, copies.get(op)) if listed]

        self.graph.ops[:] = with_copies(self.graph.ops)
        for owner in {region.owner for op in copies for region in enclosing_regions(op.region)}:
            self._statements[owner].ops = with_copies(self._statements[owner].ops)
        self._list_statements()

    def redirect(self, use: Use, value: SsaValue) -> None:
        """Makes an op read another value, both in the graph and in the module."""
        operands = list(use.op.operands)
        operands[use.position].uses.remove(use)
        operands[use.position] = self._values[value]
        operands[use.position].uses.append(use)
        use.op.operands = tuple(operands)
        set_operand(use, value)


def step_function(module: ir.Operation) -> ir.Operation:
    """Returns the function that has the step's ops. JAX wraps it if it has effects or platforms."""
    return top_level(module, "func.func").get(WRAPPED_MAIN) or entry_function(module)


def operand_of(use: Use) -> SsaValue:
    """Returns what the MLIR op reads now for this use."""
    # An edge has a position among the MLIR op's operands, and any other op's is 0.
    operand: SsaValue = _user(use).operands[use.op.position + use.position]
    return operand


def set_operand(use: Use, value: SsaValue) -> None:
    """Changes what the MLIR op reads for this use, and leaves the graph as it is."""
    _user(use).operands[use.op.position + use.position] = value


def _user(use: Use) -> ir.Operation:
    """The op of kind WHILE in the graph reads what the loop's condition returns."""
    op = use.op.node.op
    return terminator(body_of(op)) if use.op.kind == WHILE else op


def defined_values(op: ir.Operation, functions: dict[str, ir.Operation]) -> list[SsaValue]:
    """Returns the op's results, and then the arguments of its blocks or of its callee."""
    owner = functions[callees(op)[0]] if op.name in (CALL, COMPOSITE) else op
    return [*op.results, *(argument for block in blocks(owner) for argument in block.arguments)]


def isolated_regions(region: Region | None) -> Iterator[Region]:
    return (around for around in enclosing_regions(region) if around.owner.kind in ISOLATED)


def _nodes_around(op: Op) -> list[Node]:
    """Returns the op's own node, and then the owner of each region around it."""
    if op.region is None:
        return [op.node]
    owners = [region.owner for region in enclosing_regions(op.region)]
    return owners if owners[0] is op.node else [op.node, *owners]


def _site_of(op: Op, frame: Frame) -> Site:
    """An op in a decomposition takes the site of its composite, which is what the user wrote."""
    for region in reversed(list(enclosing_regions(op.region))):
        if region.owner.kind == COMPOSITE:
            return Site(frame, region.owner)
        if region.owner.kind == CALL:
            frame = frame.enter(region.owner)
    return Site(frame, op.node)


def _runs_as_a_unit(call: ir.Operation) -> bool:
    """Returns whether XLA never inlines the call, such as one for the host or for a stream."""
    tags = entries(attribute(call, FRONTEND_ATTRIBUTES))
    if "_xla_compute_type" in tags or "_xla_stream_annotation" in tags:
        return True
    return INLINEABLE in tags and tags[INLINEABLE].value == "false"


def lower_chlo(module: ir.Operation) -> None:
    """Lowers CHLO now. JAX would do so later, and its new ops would lack a rewrite's records."""
    if any(kind.startswith(("chlo.", "mhlo.")) for kind in OpIndex(module).kinds):
        lowered = read_module(to_portable(copy_module(module)), module.context)
        for function in top_level(module, "func.func").values():
            function.erase()
        for function in top_level(lowered.operation, "func.func").values():
            function.clone(ip=ir.InsertionPoint(module.regions[0].blocks[0]))
