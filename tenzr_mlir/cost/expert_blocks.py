"""The shape of the grouped matmul that stands in for a ragged dot, and the choices about it.

A device pads each expert's rows to whole blocks, and multiplies each block by its expert's matrix.
With blocks of 4 rows, and 9, 0 and 3 rows for three experts, those are

    first blocks    [0 0 0 0] [- - - -] [2 2 2 -]     one for each expert, on the weights in place
    further blocks  [0 0 0 0] [0 - - -]               each on a copy of its expert's matrix

However the 12 rows are routed, they need at most (12 - 1) // 4 further blocks. So all shapes are
static, no row is dropped, and neither time nor memory depends on the routing.

`shard` does not know the hardware. It needs only the ratios below, in which GPUs differ little.
"""

from typing import NamedTuple

# A matmul with fewer rows waits for its weights: an H100 does 270 flops in the time of a byte.
_ROWS_TO_READ = 270
# A copy is written and read, and serves two of the four matmuls on a weight in a step with remat.
# Its gradient is read once more.
_ROWS_TO_COPY = 400
_ROWS_TO_SEND = 3500  # over NVLink, there and back
# The kernels around a matmul take as long as so many multiply-adds, however small they are.
_LAUNCHES = 4e9
_TIE = 1.05


class Blocks(NamedTuple):
    size: int
    """The rows of each."""
    first: int
    further: int

    @property
    def rows(self) -> int:
        return self.size * (self.first + self.further)


def blocks_for(rows: int, experts: int, matrix: int) -> Blocks:
    """Returns the smallest blocks that are about as fast as any. `matrix` counts its elements.

    Larger blocks have more padding, and smaller ones more copies of the weights.
    """

    def cost(blocks: Blocks) -> float:
        multiplied = (blocks.first + blocks.further) * max(blocks.size, _ROWS_TO_READ)
        return (multiplied + blocks.further * _ROWS_TO_COPY) * matrix + _LAUNCHES

    powers = (2**n for n in range(rows.bit_length()) if 4 * experts * 2**n >= rows)
    options = [Blocks(size, experts, _further_blocks(rows, size)) for size in (*powers, rows)]
    fastest = min(map(cost, options))
    return next(blocks for blocks in options if cost(blocks) <= fastest * _TIE)


def _further_blocks(rows: int, size: int) -> int:
    """Their gradients are summed by a matmul, for which XLA would copy them to a multiple of 8."""
    needed = (rows - 1) // size
    return needed + (needed % 8 == 7)


def trades_experts_for_slices(rows: int, experts: int, devices: int) -> bool:
    """Returns whether devices that share their `rows` should each take a slice of every expert.

    A device with whole experts may get all the rows, and a static matmul always works on as many.
    With a slice of each expert's hidden units it has an equal share of the work, whatever the
    routing. That takes an all-to-all of the weights, which few rows do not repay.
    """
    return (devices - 1) * rows > experts * _ROWS_TO_SEND
