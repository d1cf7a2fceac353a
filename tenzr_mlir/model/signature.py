"""A model's arguments and results, as its caller sees them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tenzr_mlir.errors import TenzrError
from tenzr_mlir.ir.bindings import ir
from tenzr_mlir.ir.calls import entry_function
from tenzr_mlir.ir.locations import name_of
from tenzr_mlir.ir.ops import (
    SIDES,
    Side,
    attribute_value,
    signature_attributes,
    signature_types,
    top_level,
)
from tenzr_mlir.model.paths import path_of, result_path
from tenzr_mlir.model.shardings import SHARDING, Meshes, unpack
from tenzr_mlir.model.types import Shape, TensorType, tensor_type
from tenzr_mlir.sharding import Mesh, NamedSharding, PartitionSpec
from tenzr_mlir.sharding.spec import closed, padded, with_dims

WRAPPED_MAIN = "_wrapped_jax_export_main"


@dataclass(frozen=True)
class Tensor:
    """An argument or a result."""

    path: str
    index: int
    """As the caller counts; a plan can write it as #index."""
    shape: Shape
    dtype: str
    nbytes: int | None
    """None while a size is symbolic."""
    spec: PartitionSpec | None
    """None if it is open."""
    used: bool
    """False for an argument that JAX dropped from the module."""


class Leaf(NamedTuple):
    """What a container knows about an argument or a result, beyond the module."""

    type: TensorType
    parameter: int | str = 0  # the position or keyword that it was passed in
    subpath: str = ""  # its path inside that parameter
    sharding: NamedSharding | None = None
    sample: Callable[[Mapping[str, int]], list[int]] | None = None  # its shape at those sizes


class Outline(NamedTuple):
    arguments: Sequence[Leaf]
    results: Sequence[Leaf]
    kept: Sequence[int]  # the arguments that are in the module
    paths: Sequence[str] = ()  # for the first arguments, in place of the module's names


class Slot(NamedTuple):
    """A tensor of the signature, and its place in the entry function."""

    path: str
    number: int
    type: TensorType
    position: int | None
    sharding: NamedSharding | None
    donated_to: int | None = None  # the position of the result that reuses its buffer

    def tensor(self) -> Tensor:
        spec = self.sharding.spec if self.sharding else None
        shape, dtype, _ = self.type
        used = self.position is not None
        return Tensor(self.path, self.number, shape, dtype, self.type.nbytes, spec, used)


class Signature(NamedTuple):
    arguments: list[Slot]
    results: list[Slot]


class Layout(NamedTuple):
    """A signature and its mesh, as plain data."""

    mesh: Mesh | None
    arguments: tuple[Tensor, ...]
    results: tuple[Tensor, ...]


def read_signature(
    module: ir.Operation, outline: Outline | None = None, name: str | None = None
) -> Signature:
    entry = entry_function(module, name)
    meshes = Meshes(module)
    # With symbolic shapes or effects, JAX's names stay on the function that @main wraps.
    named = top_level(module, "func.func").get(WRAPPED_MAIN, entry)
    from_jax = (
        outline is not None
        or str(attribute_value(module, "sym_name")).startswith("jit_")
        or any("jax.result_info" in each for each in signature_attributes(named, "res_attrs"))
    )
    arguments = list(_slots(entry, "arg_attrs", _argument_paths(named, from_jax), meshes))
    results = list(_slots(entry, "res_attrs", _result_paths(named), meshes))
    arguments = list(_with_donors_paired(entry, arguments, results))
    if outline is not None:
        arguments = _with_dropped(_fitted(arguments, outline.arguments, outline.kept), outline)
        for number, path in enumerate(outline.paths):
            arguments[number] = arguments[number]._replace(path=path)
        results = _fitted(results, outline.results, range(len(outline.results)))
    return Signature(_numbered(arguments), _numbered(results))


def unlisted_tuples(entry: ir.Operation) -> Iterator[str]:
    """A warning, if the signature has tensors that no rule can reach."""
    if any(isinstance(t, ir.TupleType) for side in SIDES for t in signature_types(entry, side)):
        yield "The signature has a tuple. Its tensors are not listed, and no rule can name them."


def closed_spec(slot: Slot) -> PartitionSpec:
    """The slot's spec as it stands, with nothing left open."""
    return (
        closed(slot.sharding.spec)
        if slot.sharding
        else padded(PartitionSpec(), len(slot.type.shape))
    )


def _argument_paths(function: ir.Operation, from_jax: bool) -> list[str]:
    arguments = function.regions[0].blocks[0].arguments
    return [
        path_of(_text(attributes, "jax.arg_info") or name_of(argument.location), from_jax)
        for argument, attributes in zip(
            arguments, signature_attributes(function, "arg_attrs"), strict=True
        )
    ]


def _result_paths(function: ir.Operation) -> list[str]:
    names = (_text(each, "jax.result_info") for each in signature_attributes(function, "res_attrs"))
    return ["" if name is None else result_path(name) for name in names]


def _text(attributes: dict[str, Any], key: str) -> str | None:
    value = attributes.get(key)
    return value.value if isinstance(value, ir.StringAttr) else None


def _slots(entry: ir.Operation, side: Side, paths: list[str], meshes: Meshes) -> Iterator[Slot]:
    types = signature_types(entry, side)
    paths = ([""] * len(types) + paths)[len(paths) :]  # they line up from the end
    number = 0
    for position, attributes in enumerate(signature_attributes(entry, side)):
        if "jax.token" in attributes or "jax.global_constant" in attributes:
            continue
        if (type := tensor_type(types[position])) is not None:
            donated_to = getattr(attributes.get("tf.aliasing_output"), "value", None)
            sharding = _sharding(attributes, meshes)
            yield Slot(paths[position], number, type, position, sharding, donated_to)
        number += 1


def _with_donors_paired(
    entry: ir.Operation, arguments: list[Slot], results: list[Slot]
) -> Iterator[Slot]:
    """On several devices JAX leaves the pairing to XLA. On one, it pairs by type, in order."""
    attributes = signature_attributes(entry, "arg_attrs")
    taken = {slot.donated_to for slot in arguments}
    free: dict[TensorType, list[int | None]] = {}
    for result in reversed(results):
        if result.position not in taken:
            free.setdefault(result.type, []).append(result.position)
    for slot in arguments:
        is_donor = getattr(attributes[slot.position or 0].get("jax.buffer_donor"), "value", False)
        yield (
            slot._replace(donated_to=free[slot.type].pop())
            if is_donor and free.get(slot.type)
            else slot
        )


def _sharding(attributes: dict[str, Any], meshes: Meshes) -> NamedSharding | None:
    for sharding in unpack(attributes[SHARDING]) if SHARDING in attributes else ():
        if meshes.counts(mesh := meshes.of(sharding)):
            return NamedSharding(mesh, PartitionSpec.from_attribute(sharding))
    return None


def _fitted(slots: list[Slot], leaves: Sequence[Leaf], numbers: Sequence[int]) -> list[Slot]:
    """The slots as the container counts and types them: a PRNG key hides a dimension."""
    if len(slots) != len(numbers) or not all(0 <= number < len(leaves) for number in numbers):
        raise TenzrError("The export's signature does not fit its module: the file is damaged.")
    fitted = []
    for slot, number in zip(slots, numbers, strict=True):
        type, sharding = leaves[number].type, slot.sharding
        if sharding is not None:
            visible = sharding.spec.dims[: len(type.shape)]
            sharding = NamedSharding(sharding.mesh, with_dims(sharding.spec, visible))
        fitted.append(slot._replace(number=number, type=type, sharding=sharding))
    return fitted


def _with_dropped(kept: list[Slot], outline: Outline) -> list[Slot]:
    """All arguments. A dropped one has no name of its own, but a kept sibling has its prefix."""
    prefixes: dict[int | str, str] = {}
    for slot in kept:
        _, parameter, subpath, *_ = outline.arguments[slot.number]
        if not subpath or slot.path.endswith(f"/{subpath}"):
            prefixes[parameter] = slot.path.removesuffix(f"/{subpath}" if subpath else "")
        else:
            prefixes.setdefault(parameter, slot.path.partition("/")[0])
    slots = {slot.number: slot for slot in kept}
    for number, leaf in enumerate(outline.arguments):
        if number not in slots:
            prefix = prefixes.get(leaf.parameter) or _prefix_without_sibling(leaf, prefixes)
            path = f"{prefix}/{leaf.subpath}" if prefix and leaf.subpath else prefix
            slots[number] = Slot(path, number, leaf.type, None, leaf.sharding)
    return [slots[number] for number in sorted(slots)]


def _prefix_without_sibling(leaf: Leaf, prefixes: dict[int | str, str]) -> str:
    if isinstance(leaf.parameter, str):  # one of **kwargs is named as its neighbours are
        others = ((key, prefix) for key, prefix in prefixes.items() if isinstance(key, str))
        gathered = (
            prefix.removesuffix(key) for key, prefix in others if prefix.endswith(f"/{key}")
        )
        return next(gathered, "") + leaf.parameter
    for parameter, prefix in prefixes.items():  # one of *args is named after its neighbours
        name, _, index = prefix.partition("/")
        if isinstance(parameter, int) and index.isdecimal():
            own = int(index) + leaf.parameter - parameter
            return f"{name}/{own}" if own >= 0 else ""
    return ""


def _numbered(slots: list[Slot]) -> list[Slot]:
    return [slot if slot.path else slot._replace(path=f"#{slot.number}") for slot in slots]
