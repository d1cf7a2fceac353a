"""The forward analysis, which follows the batch from the arguments through the step.

    mask  = labels > 0            rows, but computed first
    n     = sum(mask)             no label, since it is computed first
    h     = x @ w                 rows
    dy    = mask / n              rows
    g     = h.T @ dy              partial
    g2    = transpose(g)          partial, since a transpose is linear
    scale = rsqrt(sum(g2 * g2))   total

Loops are iterated to a fixed point. An op that reads both rows and a total would need two passes
over the batch. If that total is cheap, as `n` is, its ops run on the whole batch before the loop.
Otherwise examples interact, and the step is refused.
"""

import math
from collections.abc import Sequence

from tenzr_mlir.ir.bindings import ir
from tenzr_mlir.model.tensors import Slot
from tenzr_mlir.passes.microbatching import refusals
from tenzr_mlir.passes.microbatching.cheap_totals import cheap_ops_behind, copy_shared_ops
from tenzr_mlir.passes.microbatching.linearity import linear_operands
from tenzr_mlir.passes.microbatching.loop_fission import copy_part
from tenzr_mlir.passes.microbatching.op_split import split_op
from tenzr_mlir.passes.microbatching.op_tree import (
    Block,
    Edge,
    Node,
    Use,
    Value,
    read_step,
    step_arguments,
)
from tenzr_mlir.passes.microbatching.trip_labels import Label, Labeling, Partial, Rows, Total


class _StaleTree(Exception):
    """Ops were added to the module, so the analysis must read it again."""


def follow_batch(
    module: ir.Operation, step: Block, batch: Sequence[Slot], count: int
) -> tuple[Block, Labeling]:
    """Labels the values that depend on these arguments.

    To compute a total first, it may copy some ops or bypass a barrier. So it also returns the
    step's tree, which may be a new one.

    Raises:
        TenzrError: Examples interact, or an op that reads them cannot be split.
    """
    while True:
        try:
            return step, _BatchFlow(step, step_arguments(module, step, batch), count).run()
        except _StaleTree:
            step = read_step(module)


class _BatchFlow:
    def __init__(self, step: Block, batch: Sequence[Value], count: int) -> None:
        self._step = step
        self._found = Labeling(count, dict.fromkeys(batch, Rows(0)))
        self._labels, self._wanted = self._found.labels, self._found.wanted
        self._whole = set(batch)  # their users read rows, but they exist for the whole batch
        self._cheap_size = max((math.prod(each.shape) for each in batch), default=0)

    def run(self) -> Labeling:
        for node in self._step.nodes[:-1]:
            self._visit_top_level(node)
        for value in self._whole:
            del self._labels[value]
        return self._found

    def _visit_top_level(self, node: Node) -> None:
        labelled = [(value, self._labels[value]) for value in node.inputs if value in self._labels]
        reduced = [(value, each) for value, each in labelled if not isinstance(each, Rows)]
        if len(reduced) < len(labelled):
            for value, label in reduced:
                if not self._compute_first(value) and isinstance(label, Total):
                    raise refusals.needs_total(label.reduction, node)
            self._visit(node)
        elif reduced and (self._captures_a_label(node) or not self._linear(node)):
            self._labels.update(dict.fromkeys(node.results, Total(reduced[0][1].reduction)))

    def _captures_a_label(self, node: Node) -> bool:
        return any(value in self._labels for value in node.captured)

    def _visit(self, node: Node) -> None:
        if node.edges is not None:
            self._visit_data_flow(node, node.edges)
        else:
            self._visit_blocks(node)
            labels = [each for value in node.operands if (each := self._labels.get(value))]
            if any(isinstance(each, Rows) for each in labels):
                self._split(node)
            elif labels and not self._linear(node):
                assert not isinstance(labels[0], Rows)
                raise refusals.needs_total(labels[0].reduction, node)
        for use in node.controls() if node.blocks else ():
            if (label := self._labels.get(use.value)) is not None:
                if isinstance(label, Rows):
                    raise refusals.pairs_examples(node)
                raise refusals.needs_total(label.reduction, node)

    def _visit_blocks(self, node: Node) -> None:
        for block in node.blocks:
            for inner in block.nodes[:-1]:
                self._visit(inner)

    def _visit_data_flow(self, node: Node, edges: list[Edge]) -> None:
        def labelled_arguments() -> int:
            for edge in edges:
                self._join(node, edge)
            return sum(each in self._labels for block in node.blocks for each in block.arguments)

        before, after = None, labelled_arguments()
        while before != after:
            self._visit_blocks(node)
            before, after = after, labelled_arguments()

    def _join(self, node: Node, edge: Edge) -> None:
        values = [*(use.value for use in edge.sources), *edge.targets]
        labels = list(dict.fromkeys(self._labels[each] for each in values if each in self._labels))
        if not labels:
            return
        label = labels[0]
        if len(labels) > 1:
            reduced = (each for each in labels if not isinstance(each, Rows))
            if (other := next(reduced, None)) is not None:
                raise refusals.needs_total(other.reduction, node)
            raise refusals.pairs_examples(node)
        assert not isinstance(label, Total)
        count = self._found.count
        if isinstance(label, Rows) and not all(label.fits(each.shape, count) for each in values):
            rows = min(each.shape[label.dim] for each in values) // label.run
            raise refusals.refusal(
                node, f"has {rows} rows a device, which {count} does not divide."
            )
        self._labels.update(dict.fromkeys(edge.targets, label))
        self._wanted.update(dict.fromkeys(edge.sources, label))

    def _split(self, node: Node) -> None:
        given = self._operand_labels(node)
        position, rows = next((n, each) for n, each in given.items() if isinstance(each, Rows))
        if (split := split_op(node, position, rows, self._found.count, is_result=False)) is None:
            raise refusals.cannot_split(node, position, rows.dim)
        combiner = split.dimension.combiner
        partial = Partial(combiner, node) if combiner else None
        wanted: dict[int, Rows | Partial] = {**split.operands}
        wanted |= dict.fromkeys(split.dimension.initial, partial) if partial else {}
        for n, label in given.items():
            if label != wanted.get(n):
                if isinstance(label, Rows):
                    raise refusals.pairs_examples(node)
                raise refusals.needs_total(label.reduction, node)
        self._wanted.update((Use(node, n), label) for n, label in wanted.items())
        for n, result in enumerate(node.results):
            if (made := split.results.get(n, partial)) is not None:
                self._labels[result] = made
        if split.dimension.row_column is not None:
            self._found.row_columns[node] = split.dimension.row_column

    def _linear(self, node: Node) -> bool:
        """Labels an op that reads partial results and no rows, if its result is partial too."""
        given = self._operand_labels(node)
        label, *others = dict.fromkeys(given.values())
        if others or not isinstance(label, Partial):
            return False
        if (positions := linear_operands(node, given.keys(), label.combiner)) is None:
            return False
        self._wanted.update((Use(node, n), label) for n in positions)
        self._labels[node.results[0]] = label
        return True

    def _operand_labels(self, node: Node) -> dict[int, Label]:
        return {n: self._labels[v] for n, v in enumerate(node.operands) if v in self._labels}

    def _compute_first(self, total: Value) -> bool:
        """Takes the ops behind a reduced value out of the loop, if they are all cheap."""
        if (cheap := cheap_ops_behind(total, self._labels, self._whole, self._cheap_size)) is None:
            return False
        if cheap.loop_parts:
            copy_part(cheap.loop_parts[0])
            raise _StaleTree
        for use, source in cheap.past_barriers:
            use.redirect(source)
        if copy_shared_ops(self._step, cheap.nodes, self._cheap_size):
            raise _StaleTree
        for node in cheap.nodes:
            rows = {v: each for v in node.results if isinstance(each := self._labels.get(v), Rows)}
            self._found.forget(node)
            self._labels.update(rows)
            self._whole.update(rows)
        return True
