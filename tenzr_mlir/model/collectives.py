"""Ops that name individual devices, which only make sense inside a manual computation.

A collective lists devices in rows: replica groups, or source-target pairs. JAX spells that list
in three places, which `collective_of` reads and `set_device_groups` writes:

- an attribute of a StableHLO or MHLO op, as a dense table or as axes of a mesh. This includes the
  op inside a `stablehlo.async_start`, which is jax 0.10's asynchronous collective;
- the `backend_config` dictionary of the custom call `@ragged_all_to_all`;
- JSON in a frontend attribute of a custom call such as `@all-gather-start`, which is jax 0.12's.
"""

import json
import math
from collections.abc import Iterable
from itertools import pairwise
from typing import Any, NamedTuple

from tenzr_mlir.ir.bindings import ir, stablehlo
from tenzr_mlir.ir.builders import add_integer
from tenzr_mlir.ir.op_index import OpIndex
from tenzr_mlir.ir.op_kinds import CUSTOM_CALLS, MANUAL
from tenzr_mlir.ir.ops import (
    attribute,
    attribute_value,
    bypass,
    call_target,
    children,
    dictionary_attribute,
    entries,
    top_level,
)
from tenzr_mlir.ir.values import users_of
from tenzr_mlir.model.model import FRONTEND_ATTRIBUTES
from tenzr_mlir.sharding import Mesh
from tenzr_mlir.sharding.mesh import permutation
from tenzr_mlir.support.errors import TenzrError

_GROUPS, _PAIRS = "replica_groups", "source_target_pairs"
_DIALECTS = ("stablehlo", "mhlo")
TO_LOCAL, TO_GLOBAL = "SPMDFullToShardShape", "SPMDShardToFullShape"
# How Shardy marks a manual computation in a module that was written to survive HLO.
ROUND_TRIP_MARKERS = ("xla.sdy.GlobalToLocalShape", "xla.sdy.LocalToGlobalShape")

DEVICE_IDS = tuple(f"{d}.{name}" for d in _DIALECTS for name in ("partition_id", "replica_id"))
"""The ops that return the number of the device that runs them."""

DEVICE_LISTS = {
    "stablehlo.all_gather": _GROUPS,
    "stablehlo.all_reduce": _GROUPS,
    "stablehlo.all_to_all": _GROUPS,
    "stablehlo.collective_broadcast": _GROUPS,
    "stablehlo.collective_permute": _PAIRS,
    "stablehlo.reduce_scatter": _GROUPS,
}
"""The common collectives, each with its list's attribute. `collective_of` knows all the others."""

_LIST_ATTRIBUTES = {
    f"{dialect}.{name.removeprefix('stablehlo.')}": key
    for dialect in _DIALECTS
    for name, key in {
        **DEVICE_LISTS,
        "collective_reduce": _GROUPS,
        "cross-replica-sum": _GROUPS,
        "recv": _PAIRS,
        "send": _PAIRS,
    }.items()
}
RAGGED_ALL_TO_ALL = "ragged_all_to_all"
_ASYNC_START = "stablehlo.async_start"
_ASYNC_CONFIG = "async_collective_config"
_BACKEND_CONFIGS = ("backend_config", "mhlo.backend_config")
# An op whose attributes mention one of these addresses devices. The last two mark a Mosaic GPU
# kernel and a Mosaic TPU kernel that communicate.
_DEVICE_WORDS = (_GROUPS, _PAIRS, _ASYNC_CONFIG, "xla_replica_ids", "has_communication")


class Collective(NamedTuple):
    """What an op that lists devices does, whichever way it is spelled."""

    kind: str
    """XLA's name, such as "all-gather", "ragged-all-to-all" or "send". It has no "-start"."""
    groups: list[list[int]]
    """The replica groups, or the source-target pairs. A short group is padded with -1."""

    @property
    def has_pairs(self) -> bool:
        return self.kind in ("collective-permute", "send", "recv")


def collective_of(op: ir.Operation) -> Collective | None:
    """Returns the op's kind of collective and its devices, or None if it lists none.

    An asynchronous collective is reported once, on the op that starts it: not on its "done" op,
    nor on the op inside a `stablehlo.async_start`. A transfer with the host is not a collective.
    """
    if _is_wrapped(op):
        return None
    op = _unwrapped(op)
    name = op.name
    if name in _LIST_ATTRIBUTES:
        devices = attribute(op, _LIST_ATTRIBUTES[name])
        if devices is None or attribute_value(op, "is_host_transfer"):
            return None
        return Collective(name.partition(".")[2].replace("_", "-"), _rows(op, devices))
    if (target := call_target(op)) is None:
        return None
    if target == RAGGED_ALL_TO_ALL and (key := _config_with_groups(op)):
        return Collective("ragged-all-to-all", _rows(op, attribute(op, key)[_GROUPS]))
    if (config := _async_config(op)) is not None:
        return Collective(target.removesuffix("-start"), config[_list_key(config)])
    return None


def set_device_groups(op: ir.Operation, groups: Any) -> None:
    """Replaces the devices of an op that `collective_of` reads, with a 2-D int64 array."""
    op, context = _unwrapped(op), op.context
    table = ir.DenseElementsAttr.get(groups, context=context)
    if op.name in _LIST_ATTRIBUTES:
        op.attributes[_LIST_ATTRIBUTES[op.name]] = table
    elif (config := _async_config(op)) is not None:
        text = json.dumps(config | {_list_key(config): groups.tolist()})
        _set_entry(op, FRONTEND_ATTRIBUTES, _ASYNC_CONFIG, ir.StringAttr.get(text, context))
    else:
        _set_entry(op, _config_with_groups(op), _GROUPS, table)


def hides_devices(op: ir.Operation) -> bool:
    """Returns whether the op addresses devices in some way that `collective_of` cannot read."""
    if collective_of(op) is not None or _is_wrapped(op) or attribute_value(op, "is_host_transfer"):
        return False
    texts = list(op.attributes)
    for name in (*_BACKEND_CONFIGS, FRONTEND_ATTRIBUTES):
        texts += dictionary_attribute(op, name)
        if isinstance(config := attribute(op, name), ir.StringAttr):
            texts.append(config.value_bytes.decode(errors="replace"))
    return any(word in text for text in texts for word in _DEVICE_WORDS)


def describe_op(op: ir.Operation) -> str:
    """Returns the op's name for a message: a custom call goes by its target."""
    return f"@{call_target(op)}" if op.name in CUSTOM_CALLS else op.name


def device_grid(mesh: Mesh) -> Any:
    """Returns the number that XLA gives each device, in an array of the mesh's shape."""
    import numpy as np

    return np.reshape(permutation(mesh) or range(mesh.size), mesh.shape).astype(np.int64)


def manual_markers(ops: Iterable[ir.Operation]) -> list[ir.Operation]:
    """Returns the custom calls among the ops that mark the boundary of GSPMD's manual code."""
    return [op for op in ops if call_target(op) in (TO_LOCAL, TO_GLOBAL, *ROUND_TRIP_MARKERS)]


def require_one_replica(module: ir.Operation) -> None:
    """Refuses a module that runs as several replicas."""
    replicas = attribute_value(module, "mhlo.num_replicas")
    if isinstance(replicas, int) and replicas > 1:
        raise TenzrError(
            f"The module runs as {replicas} replicas (pmap), which cannot be sharded further. "
            "Export the function under jax.jit."
        )


def require_whole_program(module: ir.Operation, op_index: OpIndex | None = None) -> None:
    """Refuses a module that is already one device's share of a computation.

    JAX lowers a `shard_map` over one device without a manual computation, but leaves its
    collectives in. They do nothing, and are removed here.
    """
    require_one_replica(module)
    op_index = op_index or OpIndex(module)
    candidates = op_index.of_kind(*DEVICE_IDS, *_LIST_ATTRIBUTES, _ASYNC_START, *CUSTOM_CALLS)
    if op_index.of_kind(MANUAL) or manual_markers(candidates):
        return
    on_one_device = attribute_value(module, "mhlo.num_partitions") == 1
    # All are read before any is erased, since erasing one can take other candidates with it.
    found = [(op, collective_of(op), op.name in DEVICE_IDS) for op in candidates]
    for op, collective, is_device_id in found:
        if collective is None and not is_device_id:
            continue
        op_index.forget()
        if collective is None and on_one_device:
            bypass(op, [add_integer(op.results[0].type, ir.InsertionPoint(op))])
        elif collective is not None and _is_identity(op, collective, on_one_device):
            _remove(op)
        else:
            raise TenzrError(
                f"The module is already partitioned, or runs as replicas: it has {describe_op(op)} "
                "outside any manual computation."
            )


def _is_identity(op: ir.Operation, collective: Collective, on_one_device: bool) -> bool:
    inner = _unwrapped(op)
    if [value.type for value in inner.operands] != [value.type for value in inner.results]:
        return False
    if op.name not in _LIST_ATTRIBUTES:  # it is asynchronous, and its "done" ops must go with it
        users = users_of(op.results[0])
        if not all(describe_op(user).endswith(("-done", ".async_done")) for user in users):
            return False
    if collective.has_pairs:
        return on_one_device and len(collective.groups) == 1
    return {len(group) for group in collective.groups} == {1}


def _remove(op: ir.Operation) -> None:
    if op.name in _LIST_ATTRIBUTES:
        bypass(op)
        return
    for done in users_of(op.results[0]):
        bypass(done, [op.operands[0]])
    op.erase()


def _unwrapped(op: ir.Operation) -> ir.Operation:
    """Returns the one op in the region of a `stablehlo.async_start`, or else the op itself."""
    return children(op)[0] if op.name == _ASYNC_START else op


def _is_wrapped(op: ir.Operation) -> bool:
    return op.name in _LIST_ATTRIBUTES and op.parent is not None and op.parent.name == _ASYNC_START


def _rows(op: ir.Operation, groups: Any) -> list[list[int]]:
    if stablehlo.ReplicaGroupMeshAxesAttr.isinstance(groups):
        return _groups_along_axes(op, stablehlo.ReplicaGroupMeshAxesAttr(groups))
    if not isinstance(groups, ir.DenseIntElementsAttr) or ir.ShapedType(groups.type).rank != 2:
        raise TenzrError(f"{describe_op(op)} must list its devices in a table, not as {groups}.")
    height, width = ir.ShapedType(groups.type).shape
    return [[groups[row * width + column] for column in range(width)] for row in range(height)]


def _groups_along_axes(op: ir.Operation, groups: Any) -> list[list[int]]:
    """Returns the groups of devices that differ only along the axes, or sub-axes, that it names."""
    import numpy as np

    mesh = _mesh_of_groups(op, groups.mesh)
    # With the mesh flattened major to minor, an axis spans the factors from `start` to `end`.
    spans = []
    for axis in map(stablehlo.AxisRefAttr, groups.axes):
        start, size = math.prod(mesh.shape[: mesh.axis_index(axis.name)]), mesh.axis_size(axis.name)
        if axis.sub_axis_info:
            part = stablehlo.SubAxisInfoAttr(axis.sub_axis_info)
            start, size = start * part.pre_size, part.size
        spans.append((start, start * size))
    cuts = sorted({1, mesh.size, *(cut for span in spans for cut in span)})
    if cuts[0] < 1 or cuts[-1] > mesh.size or any(end % start for start, end in pairwise(cuts)):
        raise TenzrError(f"{describe_op(op)} groups its devices by sub-axes that do not fit.")
    grid = device_grid(mesh).reshape([end // start for start, end in pairwise(cuts)])
    along = [dim for start, end in spans for dim in range(cuts.index(start), cuts.index(end))]
    width = math.prod(grid.shape[dim] for dim in along)
    return list(np.moveaxis(grid, along, range(-len(along), 0)).reshape(-1, width).tolist())


def _mesh_of_groups(op: ir.Operation, mesh: Any) -> Mesh:
    if not isinstance(mesh, ir.FlatSymbolRefAttr):
        inline = stablehlo.MeshAttr(mesh)
        axes = [stablehlo.MeshAxisAttr(axis) for axis in inline.axes]
        ids = None if inline.device_ids is None else list(inline.device_ids)
        return Mesh([axis.size for axis in axes], [axis.name for axis in axes], ids)
    module = op
    while module.name != "builtin.module" and module.parent is not None:
        module = module.parent
    if (declaration := top_level(module, "sdy.mesh").get(mesh.value)) is None:
        raise TenzrError(f"{describe_op(op)} groups its devices on {mesh}, which is no sdy.mesh.")
    return Mesh.from_attribute(attribute(declaration, "mesh"))


def _config_with_groups(op: ir.Operation) -> str:
    """Returns the name of the dictionary attribute that has replica groups, or ""."""
    return next((key for key in _BACKEND_CONFIGS if _GROUPS in dictionary_attribute(op, key)), "")


def _async_config(op: ir.Operation) -> dict[str, Any] | None:
    frontend = dictionary_attribute(op, FRONTEND_ATTRIBUTES)
    if _ASYNC_CONFIG not in frontend:
        return None
    try:
        config = dict(json.loads(ir.StringAttr(frontend[_ASYNC_CONFIG]).value))
        key = _list_key(config)
        config[key] = [[int(device) for device in row] for row in config[key]]
    except (ValueError, TypeError, KeyError) as error:
        raise TenzrError(
            f"The {_ASYNC_CONFIG} of {describe_op(op)} does not list its devices: {error!r}."
        ) from error
    return config


def _list_key(async_config: dict[str, Any]) -> str:
    return "permutation" if "permutation" in async_config else _GROUPS


def _set_entry(op: ir.Operation, name: str, key: str, value: ir.Attribute) -> None:
    op.attributes[name] = ir.DictAttr.get(entries(attribute(op, name)) | {key: value}, op.context)
