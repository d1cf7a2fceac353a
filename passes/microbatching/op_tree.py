"""A function's ops and values as Python objects, which the analyses can key tables by.

MLIR's own handles will not do, since an op's hash changes when it is edited. A composite has its
decomposition's body as its block.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from tenzr_mlir.factors.axes import Shape
from tenzr_mlir.ir.bindings import SsaValue, ir
from tenzr_mlir.ir.calls import entry_function
from tenzr_mlir.ir.ops import attribute_value, blocks, signature_types, top_level
from tenzr_mlir.kernels.targets import CUSTOM_CALL, target_of
from tenzr_mlir.model.call_graph import BRANCHES, NESTED_COMPUTATIONS, WHILE
from tenzr_mlir.model.dataflow import BARRIER
from tenzr_mlir.model.signature import WRAPPED_MAIN
from tenzr_mlir.model.tensors import Slot

COMPOSITE = "stablehlo.composite"
ISOLATED = (COMPOSITE, *NESTED_COMPUTATIONS)
"""The ops whose block reads nothing but its own arguments."""


@dataclass(eq=False, slots=True)
class Value:
    ssa: SsaValue
    shape: Shape
    """The shape before the rewrite. It is () for a token or a tuple."""
    element: Any
    producer: Node | None
    """The op that has it as a result, or None for a block's argument."""
    uses: list[Use] = field(default_factory=list)
    edge: Edge | None = None
    """The data-flow edge that it is a target of."""


class Use(NamedTuple):
    node: Node
    position: int

    @property
    def value(self) -> Value:
        return self.node.operands[self.position]

    def redirect(self, value: Value) -> None:
        """Makes the op read another top-level value, in the tree and in the module."""
        old, top = self.value, self.node.top
        old.uses.remove(self)
        value.uses.append(self)
        if top is not self.node:
            top.captured[top.captured.index(old)] = value
        self.node.operands[self.position] = value
        self.node.op.operands[self.position] = value.ssa


class Edge(NamedTuple):
    """A data-flow edge: its targets are copies of its sources, as a loop's carry is."""

    sources: list[Use]
    targets: list[Value]


class Block(NamedTuple):
    owner: ir.Operation
    arguments: list[Value]
    nodes: list[Node]
    """The last is the terminator."""


@dataclass(eq=False, slots=True)
class Node:
    op: ir.Operation
    kind: str
    """The op's name, or "@target" for a custom call."""
    parent: Node | None
    operands: list[Value]
    results: list[Value] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)
    edges: list[Edge] | None = None
    """None for an op that computes, and does not only forward values."""
    captured: list[Value] = field(default_factory=list)
    """For a top-level op, the top-level values that the ops in its blocks read."""

    @property
    def uses(self) -> list[Use]:
        return [Use(self, position) for position in range(len(self.operands))]

    @property
    def inputs(self) -> list[Value]:
        return self.operands + self.captured

    @property
    def defined(self) -> list[Value]:
        """Its results, and then the arguments of its blocks."""
        return [*self.results, *(each for block in self.blocks for each in block.arguments)]

    @property
    def top(self) -> Node:
        return self if self.parent is None else self.parent.top

    def walk(self) -> Iterator[Node]:
        """Yields this node and those inside it, in program order."""
        yield self
        for block in self.blocks:
            for node in block.nodes:
                yield from node.walk()

    def controls(self) -> list[Use]:
        """Returns the uses that steer its blocks and lie on no edge, such as a loop's condition."""
        if self.kind in BRANCHES:
            return self.uses
        if self.kind == WHILE:
            return self.blocks[0].nodes[-1].uses
        ends = (block.nodes[-1] for block in self.blocks if self.edges is None)
        return [use for end in ends for use in end.uses]


def step_function(module: ir.Operation) -> ir.Operation:
    """Returns the function that has the step's ops. JAX wraps it if it has effects or platforms."""
    return top_level(module, "func.func").get(WRAPPED_MAIN) or entry_function(module)


def read_step(module: ir.Operation) -> Block:
    step = step_function(module)
    return _Reader(module).block(step, next(blocks(step)), None)


def step_arguments(module: ir.Operation, step: Block, slots: Sequence[Slot]) -> list[Value]:
    """Returns the step's value for each of these arguments that the module has."""
    # The function that @main wraps has the same arguments, counted from the end.
    inputs = len(signature_types(entry_function(module), "arg_attrs"))
    return [step.arguments[each.position - inputs] for each in slots if each.position is not None]


class _Reader:
    def __init__(self, module: ir.Operation) -> None:
        self._functions = top_level(module, "func.func")
        self._values: dict[SsaValue, Value] = {}
        self._top_level: set[Value] = set()
        self._shape_and_element = cache(_shape_and_element)

    def block(self, owner: ir.Operation, block: ir.Block, parent: Node | None) -> Block:
        arguments = self._define(block.arguments, None, parent)
        return Block(owner, arguments, [self._node(view.operation, parent) for view in block])

    def _node(self, op: ir.Operation, parent: Node | None) -> Node:
        kind = f"@{target_of(op)}" if (name := op.name) == CUSTOM_CALL else name
        operands = op.operands
        node = Node(op, kind, parent, [self._values[operands[n]] for n in range(len(operands))])
        for position, value in enumerate(node.operands):
            value.uses.append(Use(node, position))
            if parent is not None and value in self._top_level:
                parent.top.captured.append(value)
        owner = self._functions[attribute_value(op, "decomposition")] if kind == COMPOSITE else op
        if len(owner.regions):
            node.blocks = [self.block(owner, each, node) for each in blocks(owner)]
        node.results = self._define(op.results, node, parent)
        node.edges = _edges(node)
        for edge in node.edges or ():
            for target in edge.targets:
                target.edge = edge
        return node

    def _define(self, values: Any, producer: Node | None, parent: Node | None) -> list[Value]:
        made = []
        for index in range(len(values)):  # iterating ends in a C++ exception, which is slow
            ssa = values[index]
            made.append(Value(ssa, *self._shape_and_element(ssa.type), producer))
            self._values[ssa] = made[-1]
        if parent is None:
            self._top_level.update(made)
        return made


def _shape_and_element(type: ir.Type) -> tuple[Shape, Any]:
    if isinstance(type, ir.RankedTensorType):
        return tuple(type.shape), type.element_type
    return (), type


def _edges(node: Node) -> list[Edge] | None:
    ends = [block.nodes[-1] for block in node.blocks]
    results = list(enumerate(node.results))
    if node.kind == BARRIER:
        return [Edge([Use(node, n)], [result]) for n, result in results]
    if node.kind == WHILE:
        return [
            Edge([Use(node, n), Use(ends[1], n)], [result, *(b.arguments[n] for b in node.blocks)])
            for n, result in results
        ]
    if node.kind not in (*BRANCHES, *ISOLATED):
        return None
    inward = [Edge([Use(node, n)], [each]) for n, each in enumerate(node.blocks[0].arguments)]
    return inward + [Edge([Use(end, n) for end in ends], [result]) for n, result in results]
