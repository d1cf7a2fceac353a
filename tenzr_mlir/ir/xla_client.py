"""Calls into XLA's client library that do not need JAX to be imported."""

from typing import Any

from tenzr_mlir.ir.bindings import ir, refusing
from tenzr_mlir.ir.serialization import to_bytecode


def parse_op_sharding(data: bytes) -> Any:
    """Parses an `OpSharding` proto. XLA reports no failure, so the caller must check it."""
    from jaxlib.xla_client import OpSharding

    proto = OpSharding()
    proto.ParseFromString(data)
    return proto


def evaluate(module: ir.Module) -> Any:
    """Runs a module that has no arguments on a new CPU client, and returns its first result."""
    from jaxlib import xla_client

    client: Any = xla_client.make_cpu_client(num_devices=1)
    with refusing(module.context, "XLA cannot read a constant"):
        code, options = to_bytecode(module.operation), xla_client.CompileOptions()
        return client.compile_and_load(code, client.devices(), options).execute([])[0]


def accepts_option(name: str, value: object) -> bool:
    """Returns whether XLA takes a compiler option, which only a compile can tell."""
    from jaxlib import xla_client

    client: Any = xla_client.make_cpu_client(num_devices=1)
    options: Any = xla_client.CompileOptions()
    options.env_option_overrides = [(name, value)]
    try:
        client.compile_and_load("func.func @main() { return }", client.devices(), options)
    except RuntimeError:
        return False
    return True
