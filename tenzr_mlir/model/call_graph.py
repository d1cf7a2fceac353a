"""A view of a module's ops along every call path, as if all calls were inlined.

JAX lowers a jitted helper once and calls it from many places, and op names inside it are relative
to the call. So one op can lie in several scopes:

    @main:  call @relu  loc("layer0/jit(relu)")
            call @relu  loc("layer1/jit(relu)")
    @relu:  maximum     loc("max")                // in layer0, and also in layer1

A `Function` is scanned once, and a `Node` is one of its ops. A `Frame` is a function as reached by
one path of calls. A `Site` is a node in a frame, and has one scope and stage. Above, the maximum is
one node and two sites.

The regions of loops, branches and manual or named computations are entered. Other regions, such as
a reduction's, are not.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Set
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tenzr_mlir.ir.bindings import SsaValue, ir
from tenzr_mlir.ir.calls import REFERRING, callees, entry_name
from tenzr_mlir.ir.locations import name_of, source_lines
from tenzr_mlir.ir.op_index import OpIndex, OpList
from tenzr_mlir.ir.op_kinds import BRANCHES, CALL, MANUAL, NESTED_COMPUTATIONS, WHILE
from tenzr_mlir.ir.ops import attribute_value, body_of, nested_ops, terminator
from tenzr_mlir.model.scopes import Stack, is_absolute, read_stack, repeated_tail, without_primitive
from tenzr_mlir.support.errors import TenzrError

KERNEL_WRAPPER = "tenzr.kernel_wrapper"
"""It marks the manual computation that `shard` puts around a kernel, and the ops that serve it."""
# The regions of other ops, such as a reduction's, work on scalars and take no shardings.
_ENTERED = frozenset((WHILE, *BRANCHES, *NESTED_COMPUTATIONS))
_OPTIONAL_REGIONS = ("stablehlo.composite", "stablehlo.custom_call")
MAX_NESTING = 200  # keeps recursive walks of the regions within Python's stack
_WHOLE = slice(None)


@dataclass(slots=True, eq=False)
class Node:
    """An op in a function. Its index is the same in every copy of that function."""

    index: int
    op: ir.Operation
    kind: str
    name: str  # from its location
    parent: Node | None  # the op whose region holds it; None at the function's top level
    manual: Node | None  # the innermost manual computation around it
    callee: str | None


class Function(OpList):
    """The ops of one function in program order, without those in regions that are not entered.

    Most plans look at few ops, so a `Node` is only made, and a name only read, when asked for.
    """

    def __init__(self, op: ir.Operation | OpList) -> None:
        self.walk = op if isinstance(op, OpList) else OpList(nested_ops(op))
        """The function's own op and every op inside it, also in regions that are not entered."""
        self.op = self.walk.ops[0]
        self.ops, self.kinds = [], []
        self.scope_slices: dict[int, slice] = {}
        """By op index, which segments of its name are its scope, if JAX has added false ones."""
        self._parents: list[Node | None] = []
        self._nodes: dict[int, Node] = {}
        self._index_of: dict[str, dict[ir.Operation, int]] = {}  # by kind
        self._scan(self.walk, None, depth=0)
        super().__init__(self.ops, self.kinds)
        self._name_stacks: list[str | None] = [None] * len(self.ops)
        self.calls = list(map(self.node, self.indices_of({CALL})))

    def node(self, index: int) -> Node:
        if index not in self._nodes:
            op, kind, parent = self.ops[index], self.kinds[index], self._parents[index]
            manual = parent and (parent if parent.kind == MANUAL else parent.manual)
            callee = attribute_value(op, "callee") if kind == CALL else None
            self._nodes[index] = Node(index, op, kind, name_of(op.location), parent, manual, callee)
        return self._nodes[index]

    def rename(self, node: Node, kind: str) -> None:
        """Makes the op count as one of another kind, in this view of the module."""
        self.kinds[node.index] = node.kind = kind
        OpList.__init__(self, self.ops, self.kinds)

    @cached_property
    def nodes(self) -> list[Node]:
        return list(map(self.node, range(len(self.ops))))

    @cached_property
    def node_of(self) -> dict[ir.Operation, Node]:
        return dict(zip(self.ops, self.nodes, strict=True))

    @cached_property
    def returned(self) -> list[SsaValue]:
        return list(terminator(self.body).operands)

    @cached_property
    def body(self) -> ir.Block:
        return body_of(self.op)

    @cached_property
    def irregular(self) -> set[int]:
        """The indices of the ops whose name alone does not give their scope in the function.

        They are those in `scope_slices`, and those in a manual computation.
        """
        indices = set(self.scope_slices)
        if MANUAL in self.distinct_kinds:
            for index, parent in enumerate(self._parents):
                if parent is not None and (parent.kind == MANUAL or parent.manual):
                    indices.add(index)
        return indices

    def find(self, op: ir.Operation) -> Node | None:
        """Returns the op's node, or None if it is in a region that is not entered."""
        kind = op.name
        if kind not in self._index_of:  # hashing an op is slow, so other kinds are left alone
            self._index_of[kind] = {self.ops[index]: index for index in self.indices_of({kind})}
        index = self._index_of[kind].get(op)
        return None if index is None else self.node(index)

    def references(self, but: Iterable[Node] = ()) -> list[str]:
        """Returns the names of the functions that its ops refer to, other than by those calls."""
        skipped = {call.op for call in but}
        ops = self.walk.of_kind(REFERRING)
        return [name for op in ops if op not in skipped for name in callees(op)]

    def rehash(self) -> None:
        """Call this after changing an op's location or attributes, on which its hash depends."""
        vars(self).pop("node_of", None)
        self._index_of.clear()

    def by_name_stack(self, indices: Iterable[int]) -> dict[str, list[int]]:
        """Groups ops whose names differ only in the primitive, and so have the same scope."""
        groups: dict[str, list[int]] = defaultdict(list)
        known, ops = self._name_stacks, self.ops
        for index in indices:
            name = known[index]
            if name is None:
                name = known[index] = without_primitive(name_of(ops[index].location))
            groups[name].append(index)
        return groups

    def _scan(self, walk: OpList, parent: Node | None, depth: int) -> None:
        """Records the ops inside the walk's root, without those in regions that are not entered."""
        if depth > MAX_NESTING:
            raise TenzrError(f"Loops and branches are nested more than {MAX_NESTING} deep.")
        start = 1
        for position in walk.indices_of(_kinds_with_regions(walk)):
            if position >= start:
                self._extend(walk, slice(start, position + 1), parent)
                nested = nested_ops(walk.ops[position])
                if walk.kinds[position] in _ENTERED:
                    self._scan(OpList(nested), self.node(len(self.ops) - 1), depth + 1)
                start = position + len(nested)
        self._extend(walk, slice(start, None), parent)

    def _extend(self, walk: OpList, part: slice, parent: Node | None) -> None:
        self.ops += walk.ops[part]
        self.kinds += walk.kinds[part]
        self._parents += [parent] * (len(self.ops) - len(self._parents))

    def drop_repeated_scopes(self) -> None:
        """Corrects the scopes that jax 0.12 writes twice in the names of some calls.

        In a differentiated scan, it names a jitted custom_jvp a/b/a/b/jit(f). The repetition is
        dropped unless an ordinary op of the function really lies in a/b/a/b.
        """
        scopes = {call: read_stack(call.name).scope for call in self.calls}
        doubled = [
            call for call in self.calls if repeated_tail(scopes[call]) and _may_be_repeated(call)
        ]
        if not doubled:
            return
        plain = (node for node in self.nodes if node.kind.startswith("stablehlo."))
        in_use = {read_stack(node.name).scope for node in plain}
        for call in doubled:
            scope = scopes[call]
            while repeated_tail(scope) and all(other[: len(scope)] != scope for other in in_use):
                scope = scope[: -repeated_tail(scope)]
                start = self.scope_slices.get(call.index, _WHOLE).start
                self.scope_slices[call.index] = slice(start, len(scope) - len(scopes[call]))


def _kinds_with_regions(walk: OpList) -> list[str]:
    """Returns the kinds of op in the walk that may have regions.

    Most StableHLO ops always or never have them, so one op of each kind is enough to ask.
    """
    return [
        kind
        for kind, indices in walk.by_kind.items()
        if kind in _OPTIONAL_REGIONS
        or not kind.startswith(("stablehlo.", "func.", "sdy."))
        or walk.ops[indices[0]].regions
    ]


def _may_be_repeated(call: Node) -> bool:
    """Returns whether a doubled scope in the call's name may be JAX's doing.

    JAX then doubles the traceback too. It may cut that short, so relu, the usual case, always
    counts.
    """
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
        self._stacks: dict[str, Stack] = {}

    @cached_property
    def stack(self) -> Stack:
        """The scope and stage of the call."""
        return self.caller.stack if self.caller else Stack()

    def enter(self, call: Node) -> Frame:
        """Returns the frame of the call's callee."""
        assert call.callee is not None
        if call.index not in self._children:
            self._children[call.index] = Frame(self._functions, call.callee, Site(self, call))
        return self._children[call.index]

    def function_named(self, name: str) -> Function:
        return self._functions[name]

    def site(self, op: ir.Operation | ir.OpView) -> Site | None:
        """Returns the op's site in this frame, or None if it is in a region that is not entered."""
        node = self.function.find(op.operation)
        return None if node is None else Site(self, node)

    def sites(self, select: Callable[[Frame], Iterable[int]] | None = None) -> Iterator[Site]:
        """Yields the sites of this frame and its callees. A call comes after its callee's ops.

        `select` gives the indices of the ops to visit in each frame. By default, all are visited.
        """
        function = self.function
        for node in function.nodes if select is None else map(function.node, select(self)):
            if node.callee is not None:
                yield from self.enter(node).sites(select)
            yield Site(self, node)

    def stack_of(self, node: Node) -> Stack:
        """Returns the scope and stage of the node on this call path."""
        part = self.function.scope_slices.get(node.index)
        # Names inside a manual computation are relative to it, as those in a callee are.
        if node.manual is not None and not is_absolute(node.name):
            if KERNEL_WRAPPER in node.manual.op.attributes:  # both have the kernel's own name
                return self.stack_of(node.manual)
            return _joined(self.stack_of(node.manual), node.name, part)
        return self.stack_named(node.name) if part is None else _joined(self.stack, node.name, part)

    def ops_by_stack(self, indices: list[int]) -> list[tuple[Stack, list[int]]]:
        """Splits the ops into groups that have one stack. Several groups may have the same."""
        function = self.function
        irregular = function.irregular.intersection(indices)
        regular = [index for index in indices if index not in irregular] if irregular else indices
        groups = function.by_name_stack(regular).items()
        return [
            *((self.stack_named(name), group) for name, group in groups),
            *((self.stack_of(function.node(index)), [index]) for index in irregular),
        ]

    def stack_named(self, name: str) -> Stack:
        """Returns the stack of an op with that name, if the op is not an irregular one."""
        if name not in self._stacks:
            self._stacks[name] = _joined(self.stack, name, None)
        return self._stacks[name]


def _joined(outer: Stack, name: str, part: slice | None) -> Stack:
    """Appends the scope of a relative name, or only that part of it, to the outer stack."""
    inner = read_stack(name, outer.stage)
    if part is None and not outer.scope:
        return inner
    return Stack(outer.scope + inner.scope[part or _WHOLE], inner.stage)


class Site(NamedTuple):
    """An op on one call path."""

    frame: Frame
    node: Node

    @property
    def stack(self) -> Stack:
        return self.frame.stack_of(self.node)

    def callers(self) -> Iterator[Site]:
        """Yields this site, and then each call that leads to it, innermost first."""
        site: Site | None = self
        while site is not None:
            yield site
            site = site.frame.caller

    def around(self, kind: str) -> Iterator[Site]:
        """Yields the enclosing ops of that kind, innermost first, also across calls."""
        for frame, node in self.callers():
            while node.parent is not None:
                node = node.parent
                if node.kind == kind:
                    yield Site(frame, node)


class CallTree:
    """The tree of a module's call paths, whose `root` is the frame of the entry function.

    It gives ops their names and has no dataflow edges: `graph/` has the op graph. It is stale once
    the module changes.
    """

    def __init__(
        self, module: ir.Operation, entry: str | None = None, op_index: OpIndex | None = None
    ) -> None:
        op_index = op_index or OpIndex(module)
        walks = op_index.functions
        self.module = module
        self.entry = entry or entry_name({name: walk.ops[0] for name, walk in walks.items()})
        self.functions = {name: Function(walk) for name, walk in walks.items()}
        self.every_kind = op_index.kinds
        self._make_names_relative()
        ops = (op for function in self.functions.values() for op in function.ops)
        if WHILE in self.every_kind and any("jvp(" in name_of(op.location) for op in ops):
            for function in self.functions.values():
                function.drop_repeated_scopes()
        self.root = Frame(self.functions, self.entry, None)

    def toward(self, kinds: Set[str]) -> dict[Function, list[int]]:
        """Returns the indices to visit in each reachable function to find ops of those kinds.

        They are those of the ops themselves, and of the calls that lead to one.
        """
        found: dict[Function, list[int]] = {}
        self._find(self.root.function, kinds, found)
        return found

    def _find(self, function: Function, kinds: Set[str], found: dict[Function, list[int]]) -> bool:
        if function not in found:
            called = {call.callee or "" for call in function.calls}
            leading = {name for name in called if self._find(self.functions[name], kinds, found)}
            calls = (call.index for call in function.calls if call.callee in leading)
            found[function] = sorted({*function.indices_of(kinds), *calls})
        return bool(found[function])

    def _make_names_relative(self) -> None:
        """Strips the prefix that an older JAX puts on the names inside a callee.

        The prefix is the scope of whichever call was lowered first, and is wrong for the others.
        """
        prefixes: dict[str, set[tuple[str, ...]]] = {}
        for function in self.functions.values():
            for call in function.calls:
                if call.callee and is_absolute(call.name):
                    prefixes.setdefault(call.callee, set()).add(read_stack(call.name).scope)
        for name, scopes in prefixes.items():
            function = self.functions[name]
            for node in function.nodes:
                if is_absolute(node.name):
                    scope = read_stack(node.name).scope
                    lengths = (len(prefix) for prefix in scopes if scope[: len(prefix)] == prefix)
                    function.scope_slices[node.index] = slice(max(lengths, default=0), None)
