"""Which mesh axes split each dimension of a tensor."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Final, NamedTuple

from tenzr_mlir.errors import TenzrError, plural, quote
from tenzr_mlir.ir.bindings import ir, sdy, sdy_context
from tenzr_mlir.sharding.coercion import is_integer, is_jax, is_text

if TYPE_CHECKING:
    import jax

UNCONSTRAINED: Final = "?"
"""A dimension that is left open, for Shardy's propagation to decide."""

_ELLIPSIS = "..."
_REPLICATED = ("", "None", "none")
RESERVED_WORDS = frozenset((*_REPLICATED, UNCONSTRAINED, _ELLIPSIS))


class SubAxis(NamedTuple):
    """A factor of a mesh axis. Modules can hold these; plans cannot."""

    name: str
    pre_size: int
    size: int

    def __repr__(self) -> str:
        return f"{self.name}:({self.pre_size}){self.size}"


class Dim(NamedTuple):
    """One dimension: its axes from major to minor, and whether more may be added."""

    axes: tuple[str | SubAxis, ...] = ()
    open: bool = False


@dataclass(frozen=True, init=False, repr=False)
class PartitionSpec:
    """Which mesh axes split each dimension of a tensor.

    An entry is None (replicated), an axis, a tuple or list of axes from major to minor, or
    "?" (open). A short spec is padded with replicated dimensions: at the end, or at `...`.
    """

    UNCONSTRAINED: ClassVar[str] = UNCONSTRAINED

    _dims: tuple[Dim, ...]
    _padding_at: int | None

    def __init__(self, *dims: Any) -> None:
        marks = [i for i, entry in enumerate(dims) if _is_ellipsis(entry)]
        if len(marks) > 1:
            raise TenzrError('A spec has room for one "...".')
        parsed = tuple(_parse_dim(entry) for entry in dims if not _is_ellipsis(entry))
        uses = Counter(axis for dim in parsed for axis in dim.axes)
        if repeated := [axis for axis, count in uses.items() if count > 1]:
            raise TenzrError(
                f"The spec uses the axis {quote(repeated[0])} twice. An axis splits one dimension."
            )
        object.__setattr__(self, "_dims", parsed)
        object.__setattr__(self, "_padding_at", marks[0] if marks else None)

    @property
    def rank(self) -> int:
        return len(self._dims)

    @property
    def empty(self) -> bool:
        return not self._dims

    @property
    def partitions(self) -> list[list[str]]:
        """Each dimension's axes: [] if replicated, ["?"] if unconstrained."""
        return [_words(dim) for dim in self._dims]

    def is_replicated(self, index: int) -> bool:
        """Whether the dimension is whole on each device, as every one past the end is."""
        return self._dim(index) == Dim()

    def is_unconstrained(self, index: int) -> bool:
        return self._dim(index).open

    def to_attributes(self, context: ir.Context | None = None) -> list[Any]:
        """One `sdy.DimensionShardingAttr` a dimension."""
        context = sdy_context(context)
        if self._padding_at not in (None, self.rank):
            raise TenzrError(f'{self!r} has a "...", so it needs a rank.')
        return [
            sdy.DimensionShardingAttr.get(
                axes=[_axis_attribute(axis, context) for axis in dim.axes],
                is_closed=not dim.open,
                context=context,
            )
            for dim in self._dims
        ]

    def to_shardy_dims_string(self) -> str:
        # Alone, a dimension prints inside its attribute's name: #sdy<dimension_sharding{"a"}>.
        printed = map(str, self.to_attributes())
        return f"[{', '.join(text[text.index('{') : text.rindex('}') + 1] for text in printed)}]"

    def to_jax(self) -> jax.sharding.PartitionSpec:
        from jax.sharding import PartitionSpec as JaxSpec

        def entry(dim: Dim) -> Any:
            if any(isinstance(axis, SubAxis) for axis in dim.axes):
                raise TenzrError(f"JAX has no sub-axes, and {self!r} uses one.")
            if dim.open and dim.axes:
                raise TenzrError(f"JAX has no open dimension that holds axes, as in {self!r}.")
            return JaxSpec.UNCONSTRAINED if dim.open else dim.axes or None

        if self._padding_at not in (None, self.rank):
            raise TenzrError(f'JAX has no "...", as in {self!r}.')
        return JaxSpec(*map(entry, self._dims))

    def _dim(self, index: int) -> Dim:
        if not is_integer(index) or index < -self.rank:
            raise TenzrError(f"{self!r} has no dimension {index!r}.")
        return self._dims[index] if index < self.rank else Dim()

    def __getitem__(self, index: int) -> list[str]:
        return _words(self._dims[index])

    def __iter__(self) -> Iterator[list[str]]:
        return iter(self.partitions)

    def __len__(self) -> int:
        return self.rank

    def __repr__(self) -> str:
        def show(words: list[str]) -> str:
            shown = ["UNCONSTRAINED" if word == UNCONSTRAINED else repr(word) for word in words]
            return f"({', '.join(shown)})" if len(shown) > 1 else "".join(shown) or "None"

        entries = [show(words) for words in self.partitions]
        if self._padding_at is not None:
            entries.insert(self._padding_at, _ELLIPSIS)
        return f"PartitionSpec({', '.join(entries)})"


P = PartitionSpec


def as_spec(spec: Any) -> PartitionSpec:
    """Ours, from ours, JAX's, or a list of entries."""
    if isinstance(spec, PartitionSpec):
        return spec
    if is_jax(spec, "PartitionSpec"):
        if spec.unreduced or spec.reduced:
            raise TenzrError(f"Reduced and unreduced axes are not supported: {spec!r}.")
        return PartitionSpec(*spec)
    if isinstance(spec, list | tuple):
        return PartitionSpec(*spec)
    example = quote([spec] if isinstance(spec, str) else ["data", "None"])
    raise TenzrError(f"A spec is a list, one entry a dimension, like {example}; not {spec!r}.")


def dims_of(spec: PartitionSpec) -> tuple[Dim, ...]:
    return spec._dims


def axes_of(spec: PartitionSpec) -> list[str | SubAxis]:
    return [axis for dim in spec._dims for axis in dim.axes]


def is_open(spec: PartitionSpec) -> bool:
    return any(dim.open for dim in spec._dims)


def with_dims(spec: PartitionSpec, dims: Iterable[Dim]) -> PartitionSpec:
    """Other dimensions around the spec's "..."."""
    entries: list[Any] = list(dims)
    if spec._padding_at is not None:
        entries.insert(spec._padding_at, ...)
    return PartitionSpec(*entries)


def padded(spec: PartitionSpec, rank: int) -> PartitionSpec:
    """The spec with exactly `rank` dimensions."""
    if spec.rank > rank:
        raise TenzrError(
            f"The spec {describe_spec(spec)} has {plural(spec.rank, 'dimension')}, "
            f"but the tensor has {rank}."
        )
    at = spec.rank if spec._padding_at is None else spec._padding_at
    return PartitionSpec(*spec._dims[:at], *[Dim()] * (rank - spec.rank), *spec._dims[at:])


def plain_spec(spec: PartitionSpec) -> list[str | list[str]]:
    """The spec as a plan file writes it."""
    entries: list[str | list[str]] = [
        words if len(words) > 1 else "".join(words) or "None" for words in spec.partitions
    ]
    if spec._padding_at is not None:
        entries.insert(spec._padding_at, _ELLIPSIS)
    return entries


def describe_spec(spec: PartitionSpec) -> str:
    return quote(plain_spec(spec))


def _words(dim: Dim) -> list[str]:
    return [*map(str, dim.axes), *[UNCONSTRAINED] * dim.open]


def _is_ellipsis(entry: object) -> bool:
    return entry is ... or (isinstance(entry, str) and entry == _ELLIPSIS)


def _parse_dim(entry: Any) -> Dim:
    if isinstance(entry, Dim):
        return entry
    if type(entry).__name__ == "UnconstrainedSingleton":  # JAX's UNCONSTRAINED
        return Dim(open=True)
    words = list(entry) if isinstance(entry, list | tuple) else [entry]
    if not all(word is None or is_text(word) for word in words):
        raise TenzrError(f'A spec\'s entry is None, an axis, a list of axes or "?", not {entry!r}.')
    if len(words) == 1 and (words[0] is None or words[0] in _REPLICATED):
        return Dim()
    axes = words[:-1] if words[-1:] == [UNCONSTRAINED] else words
    for axis in axes:
        if axis is None or axis in RESERVED_WORDS:
            raise TenzrError(f"{axis!r} cannot stand among the axes of one dimension: {entry!r}.")
    return Dim(tuple(map(str, axes)), open=len(axes) < len(words))


def _axis_attribute(axis: str | SubAxis, context: ir.Context) -> Any:
    if isinstance(axis, str):
        return sdy.AxisRefAttr.get(name=axis, context=context)
    factor = sdy.SubAxisInfoAttr.get(pre_size=axis.pre_size, size=axis.size, context=context)
    return sdy.AxisRefAttr.get(name=axis.name, sub_axis_info=factor, context=context)
