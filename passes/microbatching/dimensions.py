"""The dimensions along which an op can be run piece by piece.

These are the factors of Shardy's sharding rules, but only those whose pieces need nothing from one
another. For `x @ w` they are

    operands {0: 0}        results {0: 0}                  the rows of x
    operands {1: 1}        results {0: 1}                  the columns of w
    operands {0: 1, 1: 0}  results {}       combiner add   the contracted dimension

Shardy's own rules will not do. They only steer propagation, so they also list factors that the
partitioner must repair with communication, and do not say how a reduction combines.
"""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tenzr_mlir.factors.sharding_rule import (
    RULE_ATTRIBUTE,
    ShardingRule,
    TensorMapping,
    rule_from_attribute,
)
from tenzr_mlir.ir.bindings import stablehlo
from tenzr_mlir.ir.ops import attribute, attribute_value, entries
from tenzr_mlir.kernels.kernel import Handling
from tenzr_mlir.kernels.lookup import kernel_of
from tenzr_mlir.kernels.targets import is_linear_algebra
from tenzr_mlir.model.model import FRONTEND_ATTRIBUTES
from tenzr_mlir.passes.microbatching import op_kinds as kinds
from tenzr_mlir.passes.microbatching.linearity import SUM, combiner_of
from tenzr_mlir.passes.microbatching.op_tree import Node
from tenzr_mlir.passes.microbatching.row_indices import counts_rows


class Dimension(NamedTuple):
    operands: dict[int, int]
    """The dimension in each operand that has it, by the operand's position."""
    results: dict[int, int]
    combiner: str | None = None
    """How the pieces of the results that lack the dimension are combined."""
    initial: tuple[int, ...] = ()
    """The operands that such a result starts from, which must count once."""
    offsets: tuple[int, ...] = ()
    """How far the op shifts elements along it. Rows must stay in their microbatch."""
    row_column: int | None = None
    """The column of a gather's or a scatter's indices that counts along it."""
    groups: int | None = None
    """For a grouped convolution, the groups. Each tensor's dimension is a multiple of them."""


def dimensions_of(node: Node) -> list[Dimension] | None:
    """Returns None for an op of which nothing is known. Reshapes are left to `Rows.reshaped`."""
    if node.kind in _ALL_ALIGNED:
        return list(_aligned(node))
    if node.kind in _RULES:
        return list(_RULES[node.kind](node))
    return _custom_call(node) if node.kind.startswith("@") else None


def _aligned(
    node: Node, without: Container[int] = (), operands: Iterable[int] | None = None
) -> Iterator[Dimension]:
    """Yields the dimensions that lie at the same position in every tensor that is no scalar."""
    every = [n for n, each in enumerate(node.operands) if each.shape]
    inputs, outputs = every if operands is None else list(operands), range(len(node.results))
    for dim in range(min((len(each.shape) for each in node.results), default=0)):
        if dim not in without:
            yield Dimension(dict.fromkeys(inputs, dim), dict.fromkeys(outputs, dim))


def _leading(node: Node, rank: int) -> Iterator[Dimension]:
    return (each for each in _aligned(node) if each.results[0] < rank)


def _rank(node: Node) -> int:
    return len(node.operands[0].shape)


def _numbers(node: Node, name: str) -> list[int]:
    return list(attribute(node.op, name) or ())


def _differing(first: Sequence[int], second: Sequence[int]) -> set[int]:
    return {dim for dim, sizes in enumerate(zip(first, second, strict=True)) if len({*sizes}) > 1}


def _iota(node: Node) -> Iterator[Dimension]:
    # The loop adds each trip's offsets, which is exact only in a wide integer.
    element = node.results[0].element
    is_exact = hasattr(element, "is_unsigned") and element.width >= 32
    return _aligned(node, () if is_exact else [attribute_value(node.op, "iota_dimension")])


def _broadcast(node: Node) -> Iterator[Dimension]:
    source, shape = node.operands[0].shape, node.results[0].shape
    mapped = enumerate(_numbers(node, "broadcast_dimensions"))
    kept = {to: {0: dim} for dim, to in mapped if source[dim] == shape[to]}
    return (Dimension(kept.get(dim, {}), {0: dim}) for dim in range(len(shape)))


def _transpose(node: Node) -> Iterator[Dimension]:
    return (Dimension({0: dim}, {0: to}) for to, dim in enumerate(_numbers(node, "permutation")))


def _slice(node: Node) -> Iterator[Dimension]:
    starts, strides = _numbers(node, "start_indices"), _numbers(node, "strides")
    for dim, each in enumerate(_aligned(node)):
        if strides[dim] == 1:
            yield each._replace(offsets=(starts[dim],))


def _pad(node: Node) -> Iterator[Dimension]:
    low, interior = _numbers(node, "edge_padding_low"), _numbers(node, "interior_padding")
    for dim, each in enumerate(_aligned(node)):
        if not interior[dim]:
            yield each._replace(offsets=(low[dim],))


def _reduce(node: Node) -> Iterator[Dimension]:
    reduced, inputs = _numbers(node, "dimensions"), range(len(node.results))
    kept = [dim for dim in range(_rank(node)) if dim not in reduced]
    for to, dim in enumerate(kept):
        yield Dimension(dict.fromkeys(inputs, dim), dict.fromkeys(inputs, to))
    if combiner := combiner_of(node):
        yield from (Dimension({0: dim}, {}, combiner, initial=(1,)) for dim in reduced)


def _windowed(node: Node) -> Iterator[Dimension]:
    names = ("window_dimensions", "window_strides", "base_dilations", "window_dilations")
    moved = {dim for name in names for dim, size in enumerate(_numbers(node, name)) if size != 1}
    padded = {index // 2 for index, size in enumerate(_numbers(node, "padding")) if size}
    return _aligned(node, moved | padded)


def _dot(node: Node) -> Iterator[Dimension]:
    if node.kind == "stablehlo.dot":
        batch, summed = [], [(_rank(node) - 1, 0)]
    else:
        dims = stablehlo.DotDimensionNumbers(attribute(node.op, "dot_dimension_numbers"))
        batch = [*zip(dims.lhs_batching_dimensions, dims.rhs_batching_dimensions, strict=True)]
        summed = [
            *zip(dims.lhs_contracting_dimensions, dims.rhs_contracting_dimensions, strict=True)
        ]
    kept = [dict(enumerate(pair)) for pair in batch]
    for side, operand in enumerate(node.operands):
        shared = [pair[side] for pair in batch + summed]
        kept += [{side: dim} for dim in range(len(operand.shape)) if dim not in shared]
    yield from (Dimension(operands, {0: to}) for to, operands in enumerate(kept))
    yield from (Dimension(dict(enumerate(pair)), {}, SUM) for pair in summed)


def _convolution(node: Node) -> Iterator[Dimension]:
    """In the gradient of a filter, the batch is the input's feature dimension."""
    dims = stablehlo.ConvDimensionNumbers(attribute(node.op, "dimension_numbers"))
    batch, features = {0: dims.input_batch_dimension}, {0: dims.input_feature_dimension}
    yield Dimension(batch, {0: dims.output_batch_dimension})
    yield Dimension(features | {1: dims.kernel_input_feature_dimension}, {}, SUM)
    # When each example has a filter or a gradient of its own, vmap makes them the groups.
    filters, outputs = {1: dims.kernel_output_feature_dimension}, {0: dims.output_feature_dimension}
    counts = [attribute_value(node.op, f"{kind}_group_count") for kind in ("batch", "feature")]
    if counts == [1, 1]:
        yield Dimension(filters, outputs)
    for groups, inputs in zip(counts, (batch, features), strict=True):
        if groups > 1:
            yield Dimension(inputs | filters, outputs, groups=groups)


def _lookups(
    node: Node, numbers: Any, indexed: list[int], collapsed: list[int], batching: dict[int, int]
) -> Iterator[tuple[int, int | None, int | None]]:
    """Yields each dimension that the indices of a gather or a scatter are listed along.

    With it come the operand's dimension that advances in step, if one does, and the column of the
    indices that makes it do so, unless it is a batching dimension.
    """
    operand, indices, vector_dim = node.operands[0], node.operands[1], numbers.index_vector_dim
    for dim in (dim for dim in range(len(indices.shape)) if dim != vector_dim):
        counting = (
            (own, column)
            for column, own in enumerate(indexed)
            if own in collapsed
            and operand.shape[own] == indices.shape[dim]
            and counts_rows(indices, vector_dim, column, dim)
        )
        own, column = (batching[dim], None) if dim in batching else next(counting, (None, None))
        yield dim, own, column


def _gather(node: Node) -> Iterator[Dimension]:
    dims = stablehlo.GatherDimensionNumbers(attribute(node.op, "dimension_numbers"))
    shape, result = node.operands[0].shape, node.results[0].shape
    batching = dict(zip(dims.start_indices_batching_dims, dims.operand_batching_dims, strict=True))
    lookups = _lookups(node, dims, dims.start_index_map, dims.collapsed_slice_dims, batching)
    listed = (dim for dim in range(len(result)) if dim not in dims.offset_dims)
    for to, (dim, own, column) in zip(listed, lookups, strict=True):
        if own is not None:
            yield Dimension({0: own, 1: dim}, {0: to}, row_column=column)
        else:
            yield Dimension({1: dim}, {0: to})
    dropped = (*dims.collapsed_slice_dims, *dims.operand_batching_dims)
    sliced = (dim for dim in range(len(shape)) if dim not in dropped)
    for to, dim in zip(dims.offset_dims, sliced, strict=True):
        if shape[dim] == result[to]:
            yield Dimension({0: dim}, {0: to})


def _scatter(node: Node) -> Iterator[Dimension]:
    if len(node.results) != 1:
        return
    dims = stablehlo.ScatterDimensionNumbers(attribute(node.op, "scatter_dimension_numbers"))
    shape, updates = node.operands[0].shape, node.operands[2].shape
    indexed = dims.scattered_dims_to_operand_dims
    batching = dict(zip(dims.scatter_indices_batching_dims, dims.input_batching_dims, strict=True))
    lookups = _lookups(node, dims, indexed, dims.inserted_window_dims, batching)
    listed = (dim for dim in range(len(updates)) if dim not in dims.update_window_dims)
    for update, (dim, own, column) in zip(listed, lookups, strict=True):
        if own is not None:
            yield Dimension({0: own, 1: dim, 2: update}, {0: own}, row_column=column)
        elif combiner := combiner_of(node):
            yield Dimension({1: dim, 2: update}, {}, combiner, initial=(0,))
    dropped = (*dims.inserted_window_dims, *dims.input_batching_dims)
    windows = (dim for dim in range(len(shape)) if dim not in dropped)
    for update, dim in zip(dims.update_window_dims, windows, strict=True):
        if shape[dim] == updates[update] and dim not in indexed:
            yield Dimension({0: dim, 2: update}, {0: dim})


def _solve(node: Node, is_left: bool) -> Iterator[Dimension]:
    """Besides the batch of matrices, each right-hand side is solved for on its own."""
    yield from _leading(node, _rank(node) - 2)
    dim = _rank(node) - (1 if is_left else 2)
    yield Dimension({1: dim}, {0: dim})


def _lapack_solve(node: Node) -> Iterator[Dimension]:
    side = entries(attribute(node.op, "mhlo.backend_config"))["side"]
    return _solve(node, side.value == ord("L"))


def _by_feature(node: Node) -> Iterator[Dimension]:
    """PyTorch writes a layer norm as a batch norm that has a feature for each token."""
    feature = attribute_value(node.op, "feature_index")
    operands, results = (
        {n: feature if len(each.shape) > 1 else 0 for n, each in enumerate(side)}
        for side in (node.operands, node.results)
    )
    yield Dimension(operands, results)


def _custom_call(node: Node) -> list[Dimension] | None:
    kernel = kernel_of(node.op)
    if kernel is not None and kernel.handling is Handling.SPLIT:
        return list(_of_rule(kernel.rule, SUM))
    if is_linear_algebra(node.op):
        batch = entries(attribute(node.op, FRONTEND_ATTRIBUTES)).get("num_batch_dims")
        if batch is not None:
            return list(_leading(node, int(batch.value)))
    is_left_to_xla = kernel is None or kernel.handling is Handling.LEFT_TO_XLA
    if is_left_to_xla and (stated := attribute(node.op, RULE_ATTRIBUTE)) is not None:
        return list(_of_rule(rule_from_attribute(stated), None))
    return None


def _of_rule(rule: ShardingRule, combiner: str | None) -> Iterator[Dimension]:
    def places(mappings: Sequence[TensorMapping], factor: int) -> dict[int, int]:
        return {n: each.index((factor,)) for n, each in enumerate(mappings) if (factor,) in each}

    tensors = (*rule.operands, *rule.results)
    compound = {factor for each in tensors for dim in each if len(dim) > 1 for factor in dim}
    unsplit = compound | rule.need_replication | rule.permutation
    for factor in (each for each in range(len(rule.factor_sizes)) if each not in unsplit):
        operands, results = places(rule.operands, factor), places(rule.results, factor)
        if operands and (combiner or len(results) == len(rule.results)):
            yield Dimension(operands, results, combiner)


# The strided rows of blocks that are joined or parted are the strided rows of the whole. So neither
# a concatenation nor a collective needs an exception for its own dimension.
_ALL_ALIGNED = frozenset(
    (
        *kinds.ELEMENTWISE,
        *kinds.IDENTITIES,
        *kinds.MOVING_COLLECTIVES,
        *kinds.REDUCING_COLLECTIVES,
        kinds.UNINITIALIZED,
        "stablehlo.concatenate",
    )
)
_RULES: dict[str, Callable[[Node], Iterable[Dimension]]] = {
    kinds.IOTA: _iota,
    kinds.BROADCAST: _broadcast,
    kinds.GATHER: _gather,
    kinds.SCATTER: _scatter,
    "stablehlo.transpose": _transpose,
    "stablehlo.slice": _slice,
    "stablehlo.pad": _pad,
    "stablehlo.reduce": _reduce,
    "stablehlo.reduce_window": _windowed,
    "stablehlo.select_and_scatter": _windowed,
    "stablehlo.dot": _dot,
    "stablehlo.dot_general": _dot,
    "stablehlo.convolution": _convolution,
    "stablehlo.get_dimension_size": lambda node: (
        Dimension({0: dim}, {})
        for dim in range(_rank(node))
        if dim != attribute_value(node.op, "dimension")
    ),
    "stablehlo.bitcast_convert": lambda node: _leading(node, _rank(node)),
    "stablehlo.cholesky": lambda node: _leading(node, _rank(node) - 2),
    "stablehlo.triangular_solve": lambda node: _solve(node, attribute_value(node.op, "left_side")),
    **dict.fromkeys((f"@lapack_{precision}trsm_ffi" for precision in "sdcz"), _lapack_solve),
    "stablehlo.fft": lambda node: _leading(node, _rank(node) - len(_numbers(node, "fft_length"))),
    "stablehlo.reverse": lambda node: _aligned(node, _numbers(node, "dimensions")),
    "stablehlo.sort": lambda node: _aligned(
        node, [attribute_value(node.op, "dimension") % _rank(node)]
    ),
    "stablehlo.dynamic_slice": lambda node: _aligned(
        node, _differing(node.operands[0].shape, node.results[0].shape)
    ),
    "stablehlo.dynamic_update_slice": lambda node: _aligned(
        node, _differing(node.operands[0].shape, node.operands[1].shape)
    ),
    **dict.fromkeys(kinds.stablehlo_ops("batch_norm_grad batch_norm_training"), _by_feature),
    "stablehlo.batch_norm_inference": lambda node: _aligned(
        node, [attribute_value(node.op, "feature_index")], operands=[0]
    ),
    "@ApproxTopK": lambda node: _aligned(
        node, [entries(attribute(node.op, "mhlo.backend_config"))["reduction_dim"].value]
    ),
    "@mhlo.topk": lambda node: _leading(node, _rank(node) - 1),
}
