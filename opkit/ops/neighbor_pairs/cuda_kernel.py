from typing import Any

import torch
from torch import Tensor

import opkit
from opkit.core.axes import ceil_div
from opkit.core.custom import Call, Gpu, Variant, any_view, int32, int64, pointer, real, view
from opkit.errors import InputError
from opkit.ops.neighbor_pairs import geometry

PTX = "neighbor_pairs"
FORWARD = "neighbor_pairs_search"  # the longest of several
BACKWARD = "neighbor_pairs_backward"

THREADS, SEARCH_THREADS = 256, 128
GRID_BYTES = 256
BATCH = 4  # candidates that a thread loads at once
SEARCHES_PER_MULTIPROCESSOR = 1024  # with fewer atoms, each one's 27 cells are shared among several threads
BLOCKS_PER_MULTIPROCESSOR = 32


def _pointers(names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), pointer)


_SYSTEM = {"positions": view(2), "box": any_view(2), "batch": any_view(1), "cutoff": real}
_TABLE = {**_pointers("owners sizes"), "slots": int64}
_PARTS = {"atoms": int32, "parts": int32}
_LISTS = {**_pointers("indices deltas distances"), "room": int64, "count": pointer}
KERNELS = {
    "neighbor_pairs_insert": {**_SYSTEM, "atoms": int32, **_TABLE, **_pointers("grid cells placed homes")},
    "neighbor_pairs_group": {**_pointers("homes ends"), "atoms": int32, "grouped": pointer},
    "neighbor_pairs_sort": {**_pointers("homes ends grouped placed"), **_PARTS, **_pointers("sorted found")},
    "neighbor_pairs_search": (
        {"positions": view(2), "cutoff": real, "grid": pointer, **_TABLE}
        | {**_pointers("cells sorted found seconds"), "room": int64}
    ),
    "neighbor_pairs_measure": {"positions": view(2), **_pointers("grid found"), **_PARTS, **_LISTS},
    "neighbor_pairs_every": {**_SYSTEM, **_LISTS},
    BACKWARD: (
        {"positions": view(2), "box": any_view(2), "indices": view(2, torch.int32), "grad_deltas": view(2)}
        | {"grad_distances": view(1), "room": int64, **_pointers("totals forces box_parts")}
    ),
}


def variants(dtype: torch.dtype) -> list[Variant]:
    return [Variant("", {"batch": BATCH})]


def _blocks(gpu: Gpu, threads: int) -> int:
    """For a kernel that loops. One block at least, as it also writes the count."""
    return min(max(ceil_div(threads, THREADS), 1), BLOCKS_PER_MULTIPROCESSOR * gpu.limits.multiprocessors)


def _cell_list(gpu: Gpu, t: Call, lists: tuple[Any, ...]) -> None:
    atoms, room, slots = t.sizes.A, t.sizes.P, 2 * t.sizes.A + 1
    wanted = SEARCHES_PER_MULTIPROCESSOR * gpu.limits.multiprocessors
    parts = next((parts for parts in (1, 3) if atoms * parts >= wanted), 9)
    owners, sizes = gpu.scratch((2, slots), torch.int32, zero=True)
    grid, cells, placed, homes, grouped, ordered = (
        gpu.scratch(size, torch.uint8)
        for size in (GRID_BYTES, 32 * atoms, 16 * atoms, 8 * atoms, 4 * atoms, 16 * (atoms + BATCH))
    )
    found, blocks = gpu.scratch(atoms * parts, torch.int64), max(ceil_div(atoms, THREADS), 1)

    system, table = (t.positions, t.box_vectors, t.batch, t.cutoff), (owners, sizes, slots)
    gpu.launch("neighbor_pairs_insert", blocks, THREADS, *system, atoms, *table, grid, cells, placed, homes)
    sizes.cumsum_(0)
    gpu.launch("neighbor_pairs_group", blocks, THREADS, homes, sizes, atoms, grouped)
    gpu.launch("neighbor_pairs_sort", blocks, THREADS, homes, sizes, grouped, placed, atoms, parts, ordered, found)
    search = FORWARD, (ceil_div(atoms, SEARCH_THREADS), parts), SEARCH_THREADS, t.positions, t.cutoff, grid, *table
    gpu.launch(*search, cells, ordered, found, None, room)
    found.cumsum_(0)
    gpu.launch(*search, cells, ordered, found, t.neighbors[1], room)
    blocks = _blocks(gpu, max(32 * atoms, room))
    gpu.launch("neighbor_pairs_measure", blocks, THREADS, t.positions, grid, found, atoms, parts, *lists)


def forward(gpu: Gpu, t: Call) -> None:
    if t.check_errors and not gpu.emulated and torch.cuda.is_current_stream_capturing():
        raise InputError("neighbor_pairs: check_errors waits for the GPU, so a CUDA graph cannot capture it")
    lists = t.neighbors, t.deltas, t.distances, t.sizes.P, t.count
    if t.every_pair:
        t.count.zero_()
        system = t.positions, t.box_vectors, t.batch, t.cutoff
        gpu.launch("neighbor_pairs_every", _blocks(gpu, t.sizes.P), THREADS, *system, *lists)
    else:
        _cell_list(gpu, t, lists)
    if t.check_errors:
        if (count := int(t.count)) < 0:
            geometry.check_box(t.box_vectors.to("cpu", gpu.real), t.cutoff)
        geometry.check_count(count, t.sizes.P)


def _summed_in_order(gpu: Gpu, neighbors: Tensor, forces: Tensor, zeros: Tensor) -> Tensor:
    with opkit.backend("emulator" if gpu.emulated else "auto"):
        on_first = opkit.pass_messages(neighbors, forces, zeros, directed=True)
        return on_first - opkit.pass_messages(neighbors.flip(0), forces, zeros, directed=True)


def backward(gpu: Gpu, t: Call) -> None:
    room, blocks = t.sizes.P, _blocks(gpu, t.sizes.P)
    totals = None if t.grad_positions is None else gpu.scratch((t.sizes.A, 3), gpu.real, zero=True)
    in_order = totals is not None and torch.are_deterministic_algorithms_enabled()
    forces = gpu.scratch((room, 3), gpu.real) if in_order else None
    box_parts = None if t.grad_box_vectors is None else gpu.scratch((blocks, 3, 3), gpu.real)
    reads = t.positions, t.box_vectors, t.neighbors, t.grad_deltas, t.grad_distances
    gpu.launch(BACKWARD, blocks, THREADS, *reads, room, None if in_order else totals, forces, box_parts)
    if totals is not None:
        t.grad_positions = (totals if forces is None else _summed_in_order(gpu, t.neighbors, forces, totals)).to(
            gpu.dtype
        )
    if box_parts is not None:
        t.grad_box_vectors = box_parts.sum(0).to(t.grad_box_vectors.dtype)
