"""How the places of an element-wise launch are merged into few axes and dealt out to threads."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd, prod

from opkit.core.elementwise.kernels import THREADS
from opkit.core.kernel.geometry import WARP, LoopAxis, ceil_div, next_power_of_two

_MOST_BLOCK_DEPTH = 64
_STEPS = 4  # rows that a thread walks: enough to pay for its index arithmetic
_SUMMING_STEPS = 16  # more where it sums over them, since each block leaves a row of partial sums
_BLOCKS_PER_MULTIPROCESSOR = 8


def joined_rows(axes: Sequence[LoopAxis], width: int) -> list[LoopAxis] | None:
    """Dense rows that hold no whole number of packs, several as one that does, if the axes allow it."""
    if len(axes) != 2:
        return None
    columns, rows = axes
    count = width // gcd(columns.size, width)
    dense_or_repeated = all(
        b == 0 or (a, b) == (1, columns.size) for a, b in zip(columns.strides, rows.strides, strict=True)
    )
    if count == 1 or rows.size % count or columns.size * count >= 2**31 or not dense_or_repeated:
        return None
    return [
        LoopAxis(columns.size * count, columns.strides),
        LoopAxis(rows.size // count, [s * count for s in rows.strides]),
    ]


@dataclass(frozen=True)
class Tiling:
    axes: list[LoopAxis]  # columns, rows, then the rest
    block: tuple[int, int, int]
    steps: int
    column_blocks: int
    row_blocks: int

    @property
    def rest_count(self) -> int:
        return prod(axis.size for axis in self.axes[2:])

    @property
    def blocks(self) -> int:
        return self.column_blocks * self.row_blocks * ceil_div(self.rest_count, self.block[2])


def tile(axes: list[LoopAxis], width: int, summed: Sequence[int], multiprocessors: int) -> Tiling:
    """`width` is a thread's columns, and `summed` the operands that are gradients of broadcast inputs."""
    columns, *outer = axes
    if not outer:  # fold one long axis into rows where it divides, so that threads have rows to walk
        span = WARP * width if columns.size % (WARP * width) == 0 else columns.size
        outer = [LoopAxis(columns.size // span, [stride * span for stride in columns.strides])]
        columns = LoopAxis(span, columns.strides)

    def is_summed(axis: LoopAxis) -> bool:
        return any(axis.strides[k] == 0 for k in summed)

    # Walk a long axis, a summed one if possible; of equals, the innermost.
    rows = outer.pop(
        max(range(len(outer)), key=lambda i: (min(outer[i].size, WARP) * (1 + 3 * is_summed(outer[i])), -i))
    )

    lanes = ceil_div(columns.size, width)
    block_y = min(next_power_of_two(rows.size), THREADS // min(next_power_of_two(lanes), WARP))
    block_x = min(next_power_of_two(lanes), THREADS // block_y)
    block_z = min(THREADS // (block_x * block_y), _MOST_BLOCK_DEPTH)
    column_blocks = ceil_div(lanes, block_x)

    one_step_blocks = column_blocks * ceil_div(rows.size, block_y) * ceil_div(prod(a.size for a in outer), block_z)
    affordable = max(1, one_step_blocks // (_BLOCKS_PER_MULTIPROCESSOR * multiprocessors))
    steps = min(_SUMMING_STEPS if is_summed(rows) else _STEPS, affordable, ceil_div(rows.size, block_y))
    row_blocks = ceil_div(rows.size, block_y * steps)
    return Tiling([columns, rows, *outer], (block_x, block_y, block_z), steps, column_blocks, row_blocks)
