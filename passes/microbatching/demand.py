"""The backward analysis, which finds the values that need only be made for one microbatch.

A dropout mask has the batch's shape, but comes from a key and an iota:

    bits = threefry(key, iota([batch, width]))
    h    = select(bits < rate, x, 0)

The select reads only its rows of the mask. If every use of a value wants the same rows, the op that
makes it is split too, and wants rows of its own operands. This ends at a broadcast or an iota, so
the whole mask never exists, and its bits are still those of the unsplit step. Any other value is
made whole, and sliced where it is used.

A value's *demand* rises from nothing, to some rows, to the whole. Loops are iterated to a fixed
point, which also finds the stacks that carry masks from a forward scan to a backward one.
"""

from collections.abc import Iterable

from tenzr_mlir.passes.microbatching.op_split import split_op
from tenzr_mlir.passes.microbatching.op_tree import Block, Edge, Node, Use, Value
from tenzr_mlir.passes.microbatching.trip_labels import Labeling, Rows

_WHOLE = Rows(dim=-1)


def split_on_demand(step: Block, labeling: Labeling) -> None:
    """Adds labels for the values that do not depend on the batch, but are only read by rows."""
    analysis = _Demand(labeling)
    analysis.run(step)
    for value, demand in analysis.demands.items():
        if demand != _WHOLE and (value.producer or value.edge):
            labeling.labels[value] = demand


class _Demand:
    def __init__(self, labeling: Labeling) -> None:
        self.demands: dict[Value, Rows] = {}
        self._labeling = labeling
        self._settled = {use.node for use in labeling.wanted}  # by the forward analysis
        self._changes = 0
        self._of_unused: Rows | None = None

    def run(self, step: Block) -> None:
        for use in step.nodes[-1].uses:
            self._want(use, _WHOLE)
        self._sweep(step)
        # What still has no demand is dead code. It stays as it is, so it needs whole operands.
        self._of_unused = _WHOLE
        self._sweep(step)

    def _sweep(self, block: Block) -> None:
        for node in reversed(block.nodes[:-1]):
            for use in node.controls() if node.blocks else ():
                self._want(use, _WHOLE)
            if node.edges is not None:
                self._visit_data_flow(node, node.edges)
                continue
            for inner in node.blocks:
                self._sweep(inner)
            if node in self._settled:
                self._raise(node.results, _WHOLE)
                self._pass_on(node.uses)
            else:
                self._visit(node)

    def _visit_data_flow(self, node: Node, edges: list[Edge]) -> None:
        before = None
        while before != self._changes:
            before = self._changes
            for edge in edges:
                self._visit_edge(edge)
            for block in node.blocks:
                self._sweep(block)

    def _visit_edge(self, edge: Edge) -> None:
        if edge.targets[0] in self._labeling.labels:
            self._pass_on(edge.sources)
            return
        demands = {self.demands[each] for each in edge.targets if each in self.demands}
        demand = _WHOLE if len(demands) > 1 else next(iter(demands), self._of_unused)
        if demand is None:
            return
        values = (*edge.targets, *(use.value for use in edge.sources))
        if demand != _WHOLE and not all(demand.fits(v.shape, self._labeling.count) for v in values):
            demand = _WHOLE
        self._raise(edge.targets, demand)
        for use in edge.sources:
            self._want(use, demand)

    def _visit(self, node: Node) -> None:
        demands = {n: self.demands[v] for n, v in enumerate(node.results) if v in self.demands}
        is_fixed = not node.results or any(each in self._labeling.labels for each in node.results)
        if not (demands or is_fixed or self._of_unused):
            return
        split = None
        if demands and _WHOLE not in demands.values():
            split = split_op(node, *next(iter(demands.items())), self._labeling.count, True)
        if split and (
            len(split.results) < len(node.results) or demands.items() - split.results.items()
        ):
            split = None
        for n, result in enumerate(node.results):
            self._raise([result], split.results[n] if split else _WHOLE)
        for use in node.uses:
            self._want(use, split.operands.get(use.position, _WHOLE) if split else _WHOLE)
        self._labeling.row_columns.pop(node, None)
        if split and split.dimension.row_column is not None:
            self._labeling.row_columns[node] = split.dimension.row_column

    def _pass_on(self, uses: Iterable[Use]) -> None:
        """Demands what the forward analysis has decided that these uses read."""
        for use in uses:
            wanted = self._labeling.wanted.get(use)
            self._raise([use.value], wanted if isinstance(wanted, Rows) else _WHOLE)

    def _want(self, use: Use, demand: Rows) -> None:
        if demand == _WHOLE:
            self._labeling.wanted.pop(use, None)
        else:
            self._labeling.wanted[use] = demand
        self._raise([use.value], demand)

    def _raise(self, values: Iterable[Value], demand: Rows) -> None:
        for value in values:
            old = self.demands.get(value)
            if old != demand and old != _WHOLE and value not in self._labeling.labels:
                self.demands[value] = demand if old is None else _WHOLE
                self._changes += 1
