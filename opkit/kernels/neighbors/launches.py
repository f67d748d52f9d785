"""What the launches of the neighbour lists and of their gradients share."""

from opkit.core import ceil_div
from opkit.core.custom import Gpu

THREADS, SEARCH_THREADS = 256, 128
TEAM_SIZES = (32, 8, 4)  # the largest that gives this many warps to a multiprocessor
TEAMS_PER_MULTIPROCESSOR = 32
BLOCKS_PER_MULTIPROCESSOR = 32


def looping_blocks(gpu: Gpu, threads: int, most: int = BLOCKS_PER_MULTIPROCESSOR) -> int:
    """For a kernel that loops. One block at least, as it may have more to write."""
    return min(max(ceil_div(threads, THREADS), 1), most * gpu.limits.multiprocessors)


def team_size_for(gpu: Gpu, atoms: int) -> int:
    wanted = TEAMS_PER_MULTIPROCESSOR * gpu.limits.multiprocessors
    return next((size for size in TEAM_SIZES if atoms >= size * wanted), TEAM_SIZES[-1])
