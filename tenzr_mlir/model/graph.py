"""A module's ops along every call path.

A function is scanned once, into nodes. A frame is one way to reach it, and a site is a node
seen from a frame: the same op can lie in a different scope or phase at each site.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tenzr_mlir.errors import TenzrError
from tenzr_mlir.ir.bindings import ir
from tenzr_mlir.ir.calls import entry_name
from tenzr_mlir.ir.locations import name_of, source_lines
from tenzr_mlir.ir.ops import attribute_value, blocks, top_level
from tenzr_mlir.model.scopes import Stack, is_absolute, read_stack, repeated_tail

CALL = "func.call"
WHILE = "stablehlo.while"
MANUAL = "sdy.manual_computation"
BRANCHES = ("stablehlo.case", "stablehlo.if")
NESTED_COMPUTATIONS = (MANUAL, "sdy.named_computation")
# The regions of other ops, such as a reduction's, work on scalars and take no shardings.
_ENTERED = frozenset((WHILE, *BRANCHES, *NESTED_COMPUTATIONS))
MAX_NESTING = 200


@dataclass(slots=True, eq=False)
class Node:
    """An op in a function. Its index is the same in every copy of that function."""

    index: int
    op: ir.Operation
    kind: str
    name: str
    parent: Node | None
    manual: Node | None  # the innermost manual computation around it
    callee: str | None
    # The part of its name's scope that is its own, and not a repetition by JAX.
    scope_start: int = 0
    scope_end: int | None = None


class Function:
    def __init__(self, op: ir.Operation) -> None:
        self.op = op
        self.nodes: list[Node] = []
        self._scan(op, None, None, depth=0)
        self.calls = [node for node in self.nodes if node.callee is not None]

    @cached_property
    def node_of(self) -> dict[ir.Operation, Node]:
        return {node.op: node for node in self.nodes}

    @property
    def body(self) -> ir.Block:
        return next(blocks(self.op))

    def _scan(
        self, owner: ir.Operation, parent: Node | None, manual: Node | None, depth: int
    ) -> None:
        if depth > MAX_NESTING:
            raise TenzrError(f"Loops and branches are nested more than {MAX_NESTING} deep.")
        for block in blocks(owner):
            for view in block:
                op = view.operation
                kind = op.name
                callee = attribute_value(op, "callee") if kind == CALL else None
                node = Node(len(self.nodes), op, kind, name_of(op.location), parent, manual, callee)
                self.nodes.append(node)
                if kind in _ENTERED:
                    self._scan(op, node, node if kind == MANUAL else manual, depth + 1)

    def drop_echoes(self) -> None:
        """In a differentiated scan, jax 0.12 names a jitted custom_jvp a/b/a/b/jit(f)."""
        scopes = {call: read_stack(call.name).scope for call in self.calls}
        doubled = [call for call in self.calls if repeated_tail(scopes[call]) and _may_echo(call)]
        if not doubled:
            return
        plain = (node for node in self.nodes if node.kind.startswith("stablehlo."))
        real = {read_stack(node.name).scope for node in plain}
        for call in doubled:
            scope = scopes[call]
            while repeated_tail(scope) and not any(each[: len(scope)] == scope for each in real):
                scope = scope[: -repeated_tail(scope)]
                call.scope_end = len(scope) - len(scopes[call])


def _may_echo(call: Node) -> bool:
    """An echo repeats the traceback too, but JAX may cut that short. Its own case is relu."""
    lines = list(source_lines(call.op.location))
    is_doubled = any(lines[:n] == lines[n : 2 * n] for n in range(2, len(lines) // 2 + 1))
    return is_doubled or "jit(relu" in call.name


class Frame:
    """A function as reached by one path of calls."""

    def __init__(self, functions: dict[str, Function], name: str, caller: Site | None) -> None:
        self._functions = functions
        self._children: dict[int, Frame] = {}
        self.function = functions[name]
        self.caller = caller
        self.path: tuple[int, ...] = (*caller.frame.path, caller.node.index) if caller else ()
        self.stack: Stack = caller.stack if caller else Stack()
        self.stacks: dict[Node, Stack] = {}

    def enter(self, call: Node) -> Frame:
        assert call.callee is not None
        if call.index not in self._children:
            self._children[call.index] = Frame(self._functions, call.callee, Site(self, call))
        return self._children[call.index]

    def site(self, op: ir.Operation | ir.OpView) -> Site | None:
        """None for an op in a region that is not entered."""
        node = self.function.node_of.get(op.operation)
        return None if node is None else Site(self, node)

    def sites(self) -> Iterator[Site]:
        """Every op from here down, in program order."""
        for node in self.function.nodes:
            if node.callee is not None:
                yield from self.enter(node).sites()
            yield Site(self, node)


class Site(NamedTuple):
    frame: Frame
    node: Node

    @property
    def stack(self) -> Stack:
        frame, node = self
        if node not in frame.stacks:
            outer = frame.stack
            # Names inside a manual computation are relative to it, as those in a callee are.
            if node.manual is not None and not is_absolute(node.name):
                outer = Site(frame, node.manual).stack
            scope, stage = read_stack(node.name, outer.stage)
            frame.stacks[node] = Stack(
                outer.scope + scope[node.scope_start : node.scope_end], stage
            )
        return frame.stacks[node]

    def callers(self) -> Iterator[Site]:
        """This site, then each call that leads to it, innermost first."""
        site: Site | None = self
        while site is not None:
            yield site
            site = site.frame.caller

    def around(self, kind: str) -> Iterator[Site]:
        """The ops of that kind whose regions hold this site, also beyond calls."""
        for frame, node in self.callers():
            while node.parent is not None:
                node = node.parent
                if node.kind == kind:
                    yield Site(frame, node)


class Graph:
    def __init__(self, module: ir.Operation, entry: str | None = None) -> None:
        ops = top_level(module, "func.func")
        self.module = module
        self.entry = entry or entry_name(ops)
        self.functions = {name: Function(op) for name, op in ops.items()}
        self._make_names_relative()
        nodes = [node for function in self.functions.values() for node in function.nodes]
        if any(n.kind == WHILE for n in nodes) and any("jvp(" in n.name for n in nodes):
            for function in self.functions.values():
                function.drop_echoes()
        self.root = Frame(self.functions, self.entry, None)

    def _make_names_relative(self) -> None:
        """An older JAX starts a callee's names with the scope of whichever call came first."""
        prefixes: dict[str, set[tuple[str, ...]]] = {}
        for call in (call for function in self.functions.values() for call in function.calls):
            if call.callee and is_absolute(call.name):
                prefixes.setdefault(call.callee, set()).add(read_stack(call.name).scope)
        for name in prefixes:
            for node in self.functions[name].nodes:
                if is_absolute(node.name):
                    scope = read_stack(node.name).scope
                    fitting = (len(each) for each in prefixes[name] if scope[: len(each)] == each)
                    node.scope_start = max(fitting, default=0)
