"""Declaring the mesh."""

from tenzr_mlir.ir.bindings import ir
from tenzr_mlir.ir.builders import add_mesh, set_partitions
from tenzr_mlir.ir.ops import attribute, claim_symbol, remove_attribute, symbol_names
from tenzr_mlir.model.shardings import DEVICES_RECORD, Meshes
from tenzr_mlir.sharding import Mesh
from tenzr_mlir.sharding.mesh import custom_order, same_axes


def declare_mesh(module: ir.Operation, mesh: Mesh) -> str:
    """Make the module one for this mesh, and return the mesh's symbol.

    A declaration with the same axes is reused, and takes the mesh's device order.
    """
    meshes = Meshes(module)
    symbols = [symbol for symbol, other in meshes.declared.items() if same_axes(other, mesh)]
    for symbol in symbols:
        redeclare(meshes.ops[symbol], mesh)
    if not symbols:
        symbols = [claim_symbol(symbol_names(module), "mesh")]
        add_mesh(module, mesh.to_attribute(module.context), symbols[0])
    set_partitions(module, mesh.size)
    if (ids := custom_order(mesh)) is not None:
        module.attributes[DEVICES_RECORD] = ir.DenseI64ArrayAttr.get(ids, module.context)
    else:
        remove_attribute(module, DEVICES_RECORD)
    return symbols[0]


def redeclare(declaration: ir.Operation, mesh: Mesh) -> None:
    wanted = mesh.to_attribute(declaration.context)
    if attribute(declaration, "mesh") != wanted:
        declaration.attributes["mesh"] = wanted
        remove_attribute(declaration, "stablehlo.mesh")  # jax.export's copy, now out of date
