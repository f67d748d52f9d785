from typing import Any

import torch

from opkit.core import ceil_div
from opkit.core.custom import Call, Gpu, any_view, float64, int32, int64, pointer, pointers, view
from opkit.errors import InputError
from opkit.kernels.neighbors.launches import SEARCH_THREADS, THREADS, looping_blocks, team_size_for

from .lattice import BAD_INPUT, binned

PTX = "neighbor_list"
FORWARD = "neighbor_list_search"  # the longest of several

LATTICE_BYTES, LATTICE_THREADS = 256, 32
# The first search notes this many times an atom's share of the list, or in a list of the exact length so many
# neighbours. Only atoms with more are searched again.
NOTED_SHARES, NOTED_IF_EXACT, MOST_NOTED = 2, 128, 2**20

_TABLE = {**pointers("owners sizes"), "slots": int64}
_TEAMS = pointers("teams team_count")
_NOTES = {**pointers("found notes"), "noted": int32}
KERNELS = {
    "neighbor_list_lattices": (
        {"cell": any_view(3), "pbc": any_view(2), "open_axes": int32, "cutoff": float64, "structures": int32}
        | pointers("lattices bad")
    ),
    "neighbor_list_insert": (
        {"positions": view(2), "batch": any_view(1), "own_cells": int32, "cutoff": float64, "count": int32}
        | {"structures": int32, "lattices": pointer, **_TABLE, **pointers("bins atoms placed homes bad")}
    ),
    "neighbor_list_group": {**pointers("homes ends"), "count": int32, **pointers("grouped found bad")},
    "neighbor_list_sort": (
        {**pointers("homes ends"), "slots": int64, **pointers("grouped placed sorted"), "team_size": int32, **_TEAMS}
        | {"bad": pointer}
    ),
    FORWARD: (
        {"cutoff": float64, "full": int32, "lattices": pointer, **_TABLE, **pointers("bins atoms sorted"), **_TEAMS}
        | {**_NOTES, "seconds": pointer, "room": int64}
    ),
    "neighbor_list_measure": (
        {**pointers("lattices atoms"), **_NOTES, "count": int32, "span": int32}
        | {**pointers("pairs shifts deltas distances"), "room": int64, "pair_count": pointer}
    ),
}


def _refuse(gpu: Gpu, t: Call) -> None:
    """The kernels tell only that the input is bad. The formula finds the reason."""
    cell = None if t.cell is None else t.cell.to(gpu.real)
    binned(t.positions, cell, t.pbc, t.batch, t.cutoff, t.open_axes, t.own_cells)
    raise InputError("neighbor_list: a cell or a position lies at the very limit of what is allowed")


def forward(gpu: Gpu, t: Call) -> None:
    count, slots, structures = t.sizes.A, 2 * t.sizes.A + 1, 1 if t.cell is None else t.sizes.B
    noted = NOTED_IF_EXACT if t.exact else min(ceil_div(NOTED_SHARES * t.room, 4 * max(count, 1)) * 4, MOST_NOTED)
    zeros = gpu.scratch(2 * slots + 2, torch.int32, zero=True)
    owners, sizes, team_count, bad = zeros.split_with_sizes([slots, slots, 1, 1])
    lattices, found = gpu.scratch(structures * LATTICE_BYTES, torch.uint8), gpu.scratch(count + 1, torch.int64)
    bins, atoms, placed, homes, grouped, ordered, teams, notes = (
        gpu.scratch(count * size, torch.uint8) for size in (32, 16 + 4 * gpu.real.itemsize, 16, 8, 4, 16, 8, 8 * noted)
    )

    def for_each(name: str, items: int, *arguments: Any, threads: int = THREADS) -> None:
        gpu.launch(f"neighbor_list_{name}", ceil_div(items, threads), threads, *arguments)

    table, team_size, own_cells = (owners, sizes, slots), team_size_for(gpu, count), t.own_cells * (t.cell is not None)
    cells = t.cell, None if t.cell is None else t.pbc, t.open_axes, t.cutoff
    for_each("lattices", structures, *cells, structures, lattices, bad, threads=LATTICE_THREADS)
    system = t.positions, t.batch, own_cells, t.cutoff, count, structures, lattices
    for_each("insert", count, *system, *table, bins, atoms, placed, homes, bad)
    sizes.cumsum_(0)
    for_each("group", count + 1, homes, sizes, count, grouped, found, bad)
    for_each("sort", count, homes, sizes, slots, grouped, placed, ordered, team_size, teams, team_count, bad)
    search = t.cutoff, t.full, lattices, *table, bins, atoms, ordered, teams, team_count, found, notes, noted
    blocks = looping_blocks(gpu, 32 * count)
    gpu.launch(FORWARD, blocks, SEARCH_THREADS, *search, None, 0)
    found.cumsum_(0)
    if t.exact:
        if (total := int(found[-1])) == BAD_INPUT:
            _refuse(gpu, t)
        t.found(P=total)
    if noted < (room := t.sizes.P):
        gpu.launch(FORWARD, blocks, SEARCH_THREADS, *search, t.pairs[1], room)
    blocks = looping_blocks(gpu, max(32 * count // team_size, room // 32))
    lists = t.pairs, t.shifts, t.deltas, t.distances, room, t.count
    gpu.launch("neighbor_list_measure", blocks, THREADS, lattices, atoms, found, notes, noted, count, team_size, *lists)
