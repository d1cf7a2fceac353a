"""Sorting a step's dimensions by the kind of parallelism that splits them.

In a transformer, that gives

    the residual stream   [BATCH, SEQUENCE, -]
    a query               [BATCH, SEQUENCE, FEATURE, -]
    the MLP's first matrix               [-, FEATURE]
    an expert's matrix           [EXPERT, -, FEATURE]

The width and the size of a head have no kind, since no strategy splits the work along them.
"""

from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

from tenzr_mlir.graph.graph import Op, Value
from tenzr_mlir.ir.op_kinds import EXPERT_DOT
from tenzr_mlir.structure.dimensions import Dimension, Part
from tenzr_mlir.structure.structure import Structure
from tenzr_mlir.structure.weights import WeightRead

# A dimension that is so many times narrower than the model is a bottleneck, such as an adapter's
# rank or a router's scores. Splitting it would save less than its collectives cost.
_BOTTLENECK = 8


class Kind(Enum):
    BATCH = auto()
    SEQUENCE = auto()
    FEATURE = auto()
    """What tensor parallelism splits: the heads, an MLP's hidden units, and the vocabulary."""
    EXPERT = auto()


class KindedPart(NamedTuple):
    kind: Kind | None
    size: int


KindedShape = tuple[tuple[KindedPart, ...], ...]
"""The parts of each dimension. Most have one, but [batch * sequence] has two, and 1 has none."""


def has_kind(shape: KindedShape, *kinds: Kind) -> bool:
    return any(part.kind in kinds for parts in shape for part in parts)


class Kinds:
    """The kinds of one step's dimensions.

    Attributes:
        layers: The matmuls and lookups that apply a weight to data, and that XLA partitions.
        heads: The dimensions of attention's heads.
    """

    def __init__(self, structure: Structure) -> None:
        self._structure, self._dimensions = structure, structure.dimensions
        self.layers = [op for op in structure.weight_reads if not (op.kernel or op.manual_axes)]
        self.heads = {part.dimension for use in structure.attention for part in use.heads}
        experts = structure.sizes.experts
        self._experts = experts.dimensions if experts else frozenset()
        self._kinds = {
            **dict.fromkeys(self._find_features(), Kind.FEATURE),
            **dict.fromkeys(structure.tokens, Kind.SEQUENCE),
            **dict.fromkeys(self._find_batches(), Kind.BATCH),
        }
        weights = (self._dimensions.all_in(read.argument) for read in self._reads())
        of_experts = (dimensions for dimensions in weights if dimensions & self._experts)
        self._inside_experts = set[Dimension]().union(*of_experts) - self._experts
        self._shapes: dict[Value, KindedShape] = {}

    def of(self, value: Value) -> KindedShape:
        if value not in self._shapes:
            self._shapes[value] = tuple(self._of_dimensions(value))
        return self._shapes[value]

    def of_factors(self, op: Op) -> KindedShape:
        """Returns the factors of the op's sharding rule, as if they were a tensor's dimensions."""
        rule = op.rule
        assert rule is not None
        found: list[tuple[KindedPart, ...]] = [(KindedPart(None, n),) for n in rule.factor_sizes]
        tensors = zip((*rule.operands, *rule.results), (*op.operands, *op.results), strict=True)
        for mapping, value in tensors:
            for dim, parts in zip(mapping, self.of(value), strict=True):
                if not has_kind((parts,), *Kind):
                    continue
                for factor in set(dim) - rule.need_replication:
                    size = rule.factor_sizes[factor]
                    found[factor] = parts if len(dim) == 1 else (KindedPart(parts[0].kind, size),)
        return tuple(found)

    def _of_dimensions(self, value: Value) -> Iterator[tuple[KindedPart, ...]]:
        # A router and its scores have the experts' dimension too, but are not kept with them.
        others = self._dimensions.all_in(value).difference(self._structure.scanned)
        is_at_experts = len(others) > 2 and not others.isdisjoint(self._inside_experts)

        def kind_of(part: Part) -> Kind | None:
            if part.dimension in self._experts:
                return Kind.EXPERT if is_at_experts else None
            return self._kinds.get(part.dimension)

        for size, parts in zip(value.shape, self._dimensions.parts(value), strict=True):
            # Features are split evenly, whatever they are reshaped into later.
            if parts and kind_of(parts[0]) is Kind.FEATURE:
                yield (KindedPart(Kind.FEATURE, size),)
            else:
                yield tuple(KindedPart(kind_of(part), part.size) for part in parts)

    def _reads(self) -> Iterator[WeightRead]:
        return (self._structure.weight_reads[op] for op in self.layers)

    def _find_batches(self) -> Iterator[Dimension]:
        """Yields the batch, and what stands in for it where the dataflow does not show it.

        Such are the rows of tokens that were sorted by expert, or cut into windows.
        """
        structure = self._structure
        if structure.batch and structure.batch.size == 1:
            return
        batches = {structure.outermost} - {None}
        outputs = [self._token_dimensions(op.results[0]) for op in self.layers]
        sequences = {d for tokens in outputs if batches.intersection(tokens) for d in tokens}
        sequences |= {part.dimension for use in structure.attention for part in use.queries}
        yield from filter(structure.tokens.__contains__, batches)
        yield from (tokens[0] for tokens in outputs if tokens and tokens[0] not in sequences)

    def _token_dimensions(self, value: Value) -> Sequence[Dimension]:
        parts = (part for parts in self._dimensions.parts(value) for part in parts)
        return [part.dimension for part in parts if part.dimension in self._structure.tokens]

    def _find_features(self) -> set[Dimension]:
        """Picks at most one dimension of each weight, as Megatron-LM does.

        The heads come first, and then the others from the largest down. So of two matrices in a
        row, the first is split by column and the second by row, and nothing moves between them.
        """
        structure, dimensions = self._structure, self._dimensions
        width = structure.sizes.width.size if structure.sizes.width else 0
        taken = {*structure.scanned, *self._experts, *structure.tokens, structure.sizes.commonest}
        for use in structure.attention:  # what is left of these is the size of a head
            taken.update(*(dimensions.of(value) for value in use.op.operands))
        for op in self.layers:
            if op.target == EXPERT_DOT:  # a token's choices are one dimension with its scores
                taken.update(part.dimension for part in dimensions.parts(op.operands[0])[0])
        neighbours: dict[Part, set[Dimension]] = {}
        for read in self._reads():
            of_view = dimensions.of(read.view)
            for part in map(Part, of_view, read.view.shape):
                neighbours.setdefault(part, set()).update(of_view)
        features = set(self.heads)
        for part in sorted(neighbours, key=lambda part: -part.size):
            is_wide = part.size > 1 and part.size * _BOTTLENECK > width
            if is_wide and part.dimension not in taken and features.isdisjoint(neighbours[part]):
                features.add(part.dimension)
        return features
