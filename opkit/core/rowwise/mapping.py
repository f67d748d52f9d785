"""How rows are dealt out to threads: to parts of a warp, warps, blocks or several blocks, by their width."""

from dataclasses import dataclass

from opkit.core.kernel.geometry import WARP, ceil_div, next_power_of_two
from opkit.core.rowwise.passes import ACROSS_THREADS, HELD, SHORT_TURNS, Pass

_REREADING_LANES = 1024
_LOOKAHEAD_BYTES = 2**22
_SINGLE_LANES = 256
_THREADS = 128  # in a block whose rows need no more
_LEAST_LANES = 4  # 64 bytes side by side, which keeps whole sectors in each access
_MOST_SPAN = 2**22  # places in a chunk are ints, and an fp32 sum should not run on for ever
_ACROSS_ROWS = 32
_ACROSS_BLOCKS = 4  # wanted for each multiprocessor
_ACROSS_LEAST_COLUMNS = 32  # for each thread, before a row is shared any further
_SHORT_WIDTH = 16
_LEAST_SHIFTED_PACKS = 8  # in a narrower row, aligning the packs gains less than interleaving the rows loses


@dataclass(frozen=True)
class Mapping:
    loop: str
    block: tuple[int, int, int]
    row_blocks: int
    span: int
    chunks: int = 1
    interleave: int = 1


def _lanes(packs: int, packs_each: int) -> int:
    needed = max(ceil_div(packs, packs_each), min(packs, _LEAST_LANES))
    return next_power_of_two(needed) if needed <= WARP else ceil_div(needed, WARP) * WARP


def _along(
    one: Pass, loop: str, lanes: int, count: int, multiprocessors: int, chunks: int = 1, step: int = 1
) -> tuple[tuple[int, int, int], int]:
    """The block and the number of row blocks, a multiple of `step`."""
    most_threads, _ = one.launch_bounds(loop)
    groups = max((most_threads if one.column_sums else _THREADS) // lanes, 1)
    row_blocks = ceil_div(count, groups * step)
    if one.column_sums:  # each block leaves a row of partial sums, so no more run than fit at once
        resident = multiprocessors * max(most_threads // (lanes * groups), 1)
        row_blocks = min(row_blocks, max(resident // (chunks * step), 1))
    return (lanes, groups, 1), min(row_blocks, 2**30 // (chunks * step)) * step


def held(one: Pass, width: int, count: int, pack: int, multiprocessors: int) -> Mapping | None:
    """For aligned rows: the loop that leaves the fewest registers idle, or None if the rows fit in neither."""
    lanes = {loop: _lanes(width // pack, one.packs(loop)) for loop in HELD}
    fitting = [loop for loop in HELD if lanes[loop] <= one.launch_bounds(loop)[0]]
    if not fitting:
        return None
    loop = min(fitting, key=lambda loop: (lanes[loop] * one.packs(loop), lanes[loop]))
    return Mapping(loop, *_along(one, loop, lanes[loop], count, multiprocessors), span=width)


def single(one: Pass, width: int, count: int, multiprocessors: int) -> Mapping | None:
    """For dense rows that are not aligned. None if they would leave a warp mostly idle, or are so wide that most
    of their packs can be aligned."""
    lanes = ceil_div(width, WARP * one.packs("single")) * WARP
    if lanes > _SINGLE_LANES or 4 * width < WARP * one.packs("single"):
        return None
    return Mapping("single", *_along(one, "single", lanes, count, multiprocessors), span=width)


def lookahead(one: Pass, chosen: Mapping, row_bytes: int) -> int:
    """How many rows ahead to prefetch: to a block's next ones, or to those of a block that starts soon."""
    if one.column_sums:
        return chosen.row_blocks * chosen.block[1]
    if chosen.loop == "across":
        return _LOOKAHEAD_BYTES // max(row_bytes, 1) if chosen.chunks == 1 and chosen.block[1] == 1 else 0
    if chosen.loop == "streamed" or not one.row_writes:  # there it was measured to lose, or to gain nothing
        return 0
    return _LOOKAHEAD_BYTES // max(row_bytes, 1)


def streamed(one: Pass, width: int, count: int, pack: int, multiprocessors: int) -> Mapping:
    shifted = width % pack != 0 and width >= _LEAST_SHIFTED_PACKS * pack
    extent, step = (width + pack - 1, pack) if shifted else (width, 1)
    packs, each = ceil_div(extent, pack), one.packs("streamed")
    # Large blocks keep few rows in progress, so that they are still in a cache for the second pass.
    lanes = min(
        _lanes(packs, each), one.launch_bounds("streamed")[0], _REREADING_LANES if one.reads_twice else 2 * _THREADS
    )
    tile = lanes * each * pack
    tiles = max(ceil_div(extent, tile), 1)
    if one.column_sums:
        chunks = tiles  # a thread that sums columns must keep the same ones
    elif one.reductions == 0 or (count * lanes < 512 * multiprocessors and tiles > 4):
        chunks = min(ceil_div(4096 * multiprocessors, count * lanes), ceil_div(tiles, 2))
    else:
        chunks = 1
    span = ceil_div(tiles, max(chunks, ceil_div(extent, _MOST_SPAN))) * tile
    chunks = max(ceil_div(extent, span), 1)
    return Mapping(
        "streamed", *_along(one, "streamed", lanes, count, multiprocessors, chunks, step), span, chunks, step
    )


def across(one: Pass, width: int, count: int, axes: int, multiprocessors: int) -> Mapping:
    short_blocks = ceil_div(count, ACROSS_THREADS * SHORT_TURNS)
    if width <= _SHORT_WIDTH and axes == 1 and short_blocks >= _ACROSS_BLOCKS * multiprocessors:
        return Mapping("across", (ACROSS_THREADS, 1, 1), short_blocks, width)
    lanes = min(next_power_of_two(ceil_div(width, _ACROSS_LEAST_COLUMNS)), ACROSS_THREADS // _ACROSS_ROWS)
    # Longer runs of memory serve better where there are blocks enough, or no partial results to join.
    if count >= 128 * 2 * multiprocessors or one.reductions == 0:
        lanes = min(lanes, 2)
    rows = min(next_power_of_two(count), ACROSS_THREADS // lanes)
    lanes, row_blocks = ACROSS_THREADS // rows, ceil_div(count, rows)
    wanted = _ACROSS_BLOCKS * multiprocessors // row_blocks
    least = lanes * _ACROSS_LEAST_COLUMNS
    span = ceil_div(width, max(wanted, 1) * least) * least
    return Mapping("across", (rows, lanes, 1), row_blocks, span, ceil_div(width, span))
