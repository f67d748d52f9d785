from typing import Any

import torch
from torch import Tensor

import opkit
from opkit.core import ceil_div
from opkit.core.custom import Call, Gpu, any_view, int32, int64, pointer, pointers, real, view
from opkit.errors import InputError
from opkit.kernels.neighbors.launches import SEARCH_THREADS, THREADS, looping_blocks, team_size_for

from . import geometry

PTX = "neighbor_pairs"
FORWARD = "neighbor_pairs_search"  # the longest of several
BACKWARD = "neighbor_pairs_backward"

GRID_BYTES = 512
NOTED_SHARES = 3  # the first search notes this many times an atom's share of the list, so a second is rarely needed

_SYSTEM = {"positions": view(2), "box": any_view(2), "batch": any_view(1), "cutoff": real}
_TABLE = {**pointers("owners sizes"), "slots": int64}
_TEAMS = pointers("teams team_count")
_NOTES = {**pointers("found notes"), "noted": int32}
_LISTS = {**pointers("indices deltas distances"), "room": int64, "count": pointer}
KERNELS = {
    "neighbor_pairs_insert": (
        {**_SYSTEM, "atoms": int32, **_TABLE, **pointers("grid cells points placed homes any_stray")}
    ),
    "neighbor_pairs_group": {**pointers("homes ends"), "atoms": int32, **pointers("grouped found any_stray grid")},
    "neighbor_pairs_sort": (
        {**pointers("homes ends"), "slots": int64, **pointers("grouped placed sorted"), "team_size": int32, **_TEAMS}
    ),
    FORWARD: (
        {"cutoff": real, "grid": pointer, **_TABLE, **pointers("cells points sorted"), **_TEAMS, **_NOTES}
        | {"seconds": pointer, "room": int64}
    ),
    "neighbor_pairs_measure": {**pointers("grid points"), **_NOTES, "atoms": int32, "span": int32, **_LISTS},
    "neighbor_pairs_every": {**_SYSTEM, **_LISTS},
    BACKWARD: (
        {"positions": view(2), "box": any_view(2), "indices": view(2, torch.int32), "grad_deltas": view(2)}
        | {"grad_distances": view(1), "room": int64, **pointers("totals forces box_parts")}
    ),
}


def _cell_list(gpu: Gpu, t: Call, lists: tuple[Any, ...]) -> None:
    atoms, room, slots = t.sizes.A, t.sizes.P, 2 * t.sizes.A + 1
    team_size = team_size_for(gpu, atoms)
    noted = min(ceil_div(NOTED_SHARES * room, 8 * max(atoms, 1)) * 8, atoms)  # whole sectors
    zeros = gpu.scratch(2 * slots + 2, torch.int32, zero=True)
    owners, sizes, team_count, any_stray = zeros.split_with_sizes([slots, slots, 1, 1])
    grid, found = gpu.scratch(GRID_BYTES, torch.uint8), gpu.scratch(atoms, torch.int64)
    cells, points, placed, homes, grouped, ordered, teams, notes = (
        gpu.scratch(atoms * size, torch.uint8) for size in (32, 4 * gpu.real.itemsize, 16, 8, 4, 16, 8, 4 * noted)
    )

    def launch(name: str, blocks: int, *arguments: Any, threads: int = THREADS) -> None:
        gpu.launch(f"neighbor_pairs_{name}", blocks, threads, *arguments)

    system, table = (t.positions, t.box_vectors, t.batch, t.cutoff), (owners, sizes, slots)
    # Each block first works out the grid, so there are no more than run at once.
    launch(
        "insert", looping_blocks(gpu, atoms, 3), *system, atoms, *table, grid, cells, points, placed, homes, any_stray
    )
    sizes.cumsum_(0)
    launch("group", ceil_div(atoms, THREADS), homes, sizes, atoms, grouped, found, any_stray, grid)
    launch(
        "sort", ceil_div(atoms, THREADS), homes, sizes, slots, grouped, placed, ordered, team_size, teams, team_count
    )
    search = t.cutoff, grid, *table, cells, points, ordered, teams, team_count, found, notes, noted
    blocks = looping_blocks(gpu, 32 * atoms)
    launch("search", blocks, *search, None, room, threads=SEARCH_THREADS)
    found.cumsum_(0)
    if noted < atoms:
        launch("search", blocks, *search, t.neighbors[1], room, threads=SEARCH_THREADS)
    blocks = looping_blocks(gpu, max(32 * atoms // team_size, room // 32))
    launch("measure", blocks, grid, points, found, notes, noted, atoms, team_size, *lists)


def forward(gpu: Gpu, t: Call) -> None:
    if t.check_errors and not gpu.emulated and torch.cuda.is_current_stream_capturing():
        raise InputError("neighbor_pairs: check_errors waits for the GPU, so a CUDA graph cannot capture it")
    lists = t.neighbors, t.deltas, t.distances, t.sizes.P, t.count
    if t.every_pair:
        t.count.zero_()
        system = t.positions, t.box_vectors, t.batch, t.cutoff
        gpu.launch("neighbor_pairs_every", looping_blocks(gpu, t.sizes.P), THREADS, *system, *lists)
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
    room, blocks = t.sizes.P, looping_blocks(gpu, t.sizes.P)
    totals = None if t.grad_positions is None else gpu.scratch((t.sizes.A, 3), gpu.real, zero=True)
    in_order = totals is not None and torch.are_deterministic_algorithms_enabled()
    forces = gpu.scratch((room, 3), gpu.real) if in_order else None
    box_parts = None if t.grad_box_vectors is None else gpu.scratch((blocks, 3, 3), gpu.real)
    reads = t.positions, t.box_vectors, t.neighbors, t.grad_deltas, t.grad_distances
    gpu.launch(BACKWARD, blocks, THREADS, *reads, room, None if in_order else totals, forces, box_parts)
    if totals is not None:
        summed = totals if forces is None else _summed_in_order(gpu, t.neighbors, forces, totals)
        t.grad_positions = summed.to(gpu.dtype)
    if box_parts is not None:
        t.grad_box_vectors = box_parts.sum(0).to(t.grad_box_vectors.dtype)
