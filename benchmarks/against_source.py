"""What XLA compiles from a sharded export, beside the same shardings written in the source.

PYTHONPATH=examples python benchmarks/against_source.py

Argument and temporary bytes are XLA's memory analysis for one of eight CPU devices. Collective
bytes are the result sizes in the compiled HLO, each counted once, even in a loop.
"""

import math
import re
from pathlib import Path

import jax
import transformer
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import tenzr_mlir as tz

EXAMPLES = Path(transformer.__file__).parent
ALL = ("data", "model")
COLLECTIVE = re.compile(
    r"= (.+?) (?:all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
)


def collective_bytes(compiled):
    """The bytes that the compiled collectives produce, each counted once."""
    return sum(
        math.prod(int(size) for size in sizes.split(",") if size) * int(bits or 8) // 8
        for types in COLLECTIVE.findall(compiled.as_text())
        for bits, sizes in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", types)
    )


def compile_export(exported, mesh, *inputs):
    shardings = jax.tree.unflatten(exported.in_tree, exported.in_shardings_jax(mesh))[0]
    with jax.set_mesh(mesh):
        return jax.jit(exported.call, in_shardings=shardings).lower(*inputs).compile()


def compile_source(recipe, mesh, params, *rest):
    def weight(path, array):
        name, lead = path[-1].key, [None] * (array.ndim - 2)
        if recipe == "fsdp":
            return P(*lead, ALL, None)
        if name == "embedding":
            return P()
        return P(*lead, "model", None) if name in ("out", "down") else P(*lead, None, "model")

    batch = P(ALL) if recipe == "fsdp" else P("data")
    inner = {"residual": batch, "hidden": batch if recipe == "fsdp" else P("data", None, "model")}
    step = transformer.make_step(
        lambda name, x: jax.lax.with_sharding_constraint(x, NamedSharding(mesh, inner[name]))
    )
    weights = jax.tree.map_with_path(weight, params)
    state = (weights, {"mu": weights, "nu": weights, "count": P()})
    with jax.set_mesh(mesh):
        jitted = jax.jit(step, in_shardings=(*state, batch), out_shardings=(*state, P()))
        return jitted.lower(params, *rest).compile()


def compile_both(recipe, inputs):
    plan = tz.Plan.load(EXAMPLES / f"{recipe}.toml")
    exported = jax.export.export(jax.jit(transformer.make_step()))(*inputs)
    mesh = plan.mesh.to_jax()
    sharded = tz.shard(exported, plan).to_exported()
    return compile_export(sharded, mesh, *inputs), compile_source(recipe, mesh, *inputs)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    print(f"jax {jax.__version__}; each figure is plan / source, in bytes per device")
    for recipe in ("megatron", "fsdp"):
        for scanned in (False, True):
            pair = compile_both(recipe, transformer.example_inputs(scanned=scanned))
            memory = [each.memory_analysis() for each in pair]
            figures = {
                "arguments": [each.argument_size_in_bytes for each in memory],
                "collectives": [collective_bytes(each) for each in pair],
                "temporaries": [each.temp_size_in_bytes for each in memory],
            }
            row = "  ".join(f"{name} {a:,} / {b:,}" for name, (a, b) in figures.items())
            print(f"{recipe:9}{'scanned' if scanned else 'unrolled':10}{row}")
