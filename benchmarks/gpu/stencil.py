"""Heat diffusion on a grid: a memory-bound step with no matmul."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P


@dataclass(frozen=True)
class Stencil:
    """`rows` and `columns` are the sizes of the mesh."""

    side: int = 32768
    steps: int = 10
    periodic: bool = True
    rows: int = 1
    columns: int = 1
    constrained: bool = True
    """It has no effect, since the recipes shard only the argument."""

    @property
    def mesh(self):
        return AbstractMesh((self.rows, self.columns), ("rows", "columns"), (AxisType.Auto,) * 2)

    def export(self):
        tiled = NamedSharding(self.mesh, P("rows", "columns")) if self.mesh.size > 1 else None
        grid = jax.ShapeDtypeStruct((self.side, self.side), jnp.float32, sharding=tiled)
        jitted = jax.jit(self._diffuse, donate_argnums=0, out_shardings=tiled)
        return jax.export.export(jitted, platforms=["cuda"])(grid)

    def recipes(self, devices):
        for columns in (1, 2, 4):
            rows = devices // columns
            yield f"tiles {rows} x {columns}", replace(self, rows=rows, columns=columns)

    def _diffuse(self, grid):
        def step(_, u):
            if self.periodic:
                around = sum(jnp.roll(u, by, axis) for by in (1, -1) for axis in (0, 1))
            else:
                wide = jnp.pad(u, 1)
                around = wide[2:, 1:-1] + wide[:-2, 1:-1] + wide[1:-1, 2:] + wide[1:-1, :-2]
            return u + 0.1 * (around - 4 * u)

        return jax.lax.fori_loop(0, self.steps, step, grid)
