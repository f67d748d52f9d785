"""How the kernels of the ops on messages share rows among threads. messages.cuh is the other half."""

from math import gcd

from torch import Tensor

from opkit.core import ceil_div
from opkit.core.custom import Gpu, Parameter, any_view, int32, int64, view

MOST_ATOMS = 2**31 - 2  # an atom's number is an int, as is the one after the last; offsets have 64 bits
THREADS = 256
SHORTEST_RUN = 4
THREADS_TO_FILL = 2048  # a multiprocessor
# An H100's 50 MB of L2 holds about this much that all multiprocessors use, beside what streams through.
CACHED_BYTES, SLAB_BYTES, LINE_BYTES = 20 * 2**20, 13 * 2**20, 128


def pack_size(most: int, rows: Tensor) -> int:
    """How many features, up to the power of two `most`, one aligned access can read anywhere in `rows`."""
    if rows.stride(1) != 1:
        return 1
    return gcd(most, rows.shape[1], rows.stride(0), rows.data_ptr() // rows.itemsize)


def geometry(threads: int) -> tuple[int, int]:
    """The grid and the block."""
    return ceil_div(threads, THREADS), THREADS


def walk_parameters(target: Parameter, **further: Parameter) -> dict[str, Parameter]:
    """Those of a kernel that `walk_pairs` launches."""
    tensors = {"neighbors": any_view(2), "source": view(2), "target": target, **further}
    return tensors | {"pairs": int64, "atoms": int32, "width": int64, "pack": int32, "run": int32, "directed": int32}


def _slab_width(atom_rows: Tensor, tables: int) -> int:
    """How many features one launch takes. If the atoms' rows would not stay in L2, whole lines of them that do."""
    atoms, width = atom_rows.shape
    lines = SLAB_BYTES // (LINE_BYTES * max(atoms, 1) * tables)
    return lines * LINE_BYTES // atom_rows.itemsize if lines and tables * atom_rows.nbytes > CACHED_BYTES else width


def walk_pairs(
    gpu: Gpu,
    symbol: str,
    tensors: tuple[Tensor, ...],
    atom_rows: Tensor,
    pack: int,
    run: int,
    directed: int,
    tables: int = 1,
) -> None:
    """Launch a thread for each `pack` features of each `run` pairs, or of fewer where that would leave the GPU idle.

    `tensors` are the neighbors, the source, the target and any further rows. `tables` of them are as large as
    `atom_rows`, and are reached at random.
    """
    neighbors, *rows = tensors
    pairs, (atoms, features), slab = neighbors.shape[1], atom_rows.shape, _slab_width(atom_rows, tables)
    while run > SHORTEST_RUN and pairs * (slab // pack) < run * gpu.limits.multiprocessors * THREADS_TO_FILL:
        run //= 2
    for start in range(0, features, slab):
        width = min(slab, features - start)
        parts = rows if width == features else [each.narrow(1, start, width) for each in rows]
        grid = geometry(ceil_div(pairs, run) * width // pack)
        gpu.launch(symbol, *grid, neighbors, *parts, pairs, atoms, width, pack, run, directed)
