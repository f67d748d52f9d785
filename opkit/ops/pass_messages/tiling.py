"""How the kernels of pass_messages and gather_messages share rows among threads. messages.cuh is the other half."""

from math import gcd

from torch import Tensor

from opkit.core.axes import ceil_div
from opkit.core.custom import Gpu, any_view, int32, int64, view
from opkit.core.custom.parameters import Parameter

MOST_ATOMS = 2**31 - 2  # an atom's number is an int, as is the one after the last; offsets have 64 bits
THREADS = 256
SHORTEST_RUN = 4
THREADS_TO_FILL_A_MULTIPROCESSOR = 2048


def pack_size(most: int, rows: Tensor) -> int:
    """How many features, up to the power of two `most`, one aligned access can read anywhere in `rows`."""
    if rows.stride(1) != 1:
        return 1
    return gcd(most, rows.shape[1], rows.stride(0), rows.data_ptr() // rows.itemsize)


def geometry(threads: int) -> tuple[int, int]:
    """The grid and the block."""
    return ceil_div(threads, THREADS), THREADS


def walk_parameters(target: Parameter) -> dict[str, Parameter]:
    """Those of a kernel that `walk_pairs` launches."""
    tensors = {"neighbors": any_view(2), "source": view(2), "target": target}
    return tensors | {"pairs": int64, "atoms": int32, "width": int64, "pack": int32, "run": int32, "directed": int32}


def walk_pairs(
    gpu: Gpu, symbol: str, tensors: tuple[Tensor, Tensor, Tensor], atoms: int, pack: int, run: int, directed: int
) -> None:
    """Launch a thread for each `pack` features of each `run` pairs, or of fewer where that would leave the GPU idle."""
    neighbors, source, _ = tensors
    pairs, width = neighbors.shape[1], source.shape[1]
    packs, enough = width // pack, gpu.limits.multiprocessors * THREADS_TO_FILL_A_MULTIPROCESSOR
    while run > SHORTEST_RUN and pairs * packs < run * enough:
        run //= 2
    gpu.launch(symbol, *geometry(ceil_div(pairs, run) * packs), *tensors, pairs, atoms, width, pack, run, directed)
