from typing import Any

import torch
from torch import Tensor

import opkit
from opkit.core.custom import Call, Gpu, any_view, int32, int64, pointers, view
from opkit.kernels.neighbors.launches import THREADS, looping_blocks

PTX = "pair_gradients"
FORWARD = "pair_gradients_forward"
BACKWARD = "pair_gradients_backward"

_SHARED = (
    {"pairs": any_view(2), "shifts": view(2, torch.int32), "positions": view(2), "cell": view(3), "batch": any_view(1)}
    | {"box": any_view(2), "room": int64, "atoms": int32, "cells": int32}
    | {**pointers("of_atoms of_cells cell_parts forces"), "by_distances": view(1)}
)
KERNELS = {
    FORWARD: _SHARED | {"by_deltas": view(2)},
    BACKWARD: _SHARED | {"motion": view(2), "strain": view(3), "grad_by_deltas": view(2), "grad_by_distances": view(1)},
}


def _by_first(gpu: Gpu, pairs: Tensor, rows: Tensor, zeros: Tensor) -> Tensor:
    with opkit.backend("emulator" if gpu.emulated else "auto"):
        return opkit.pass_messages(pairs, rows, zeros, directed=True)


def _sums(gpu: Gpu, t: Call, symbol: str, *arguments: Any) -> tuple[Tensor, Tensor]:
    """Launch a kernel that gives each pair a force, and sum those for the atoms and for the cells."""
    room, atoms, cells, blocks = t.sizes.P, t.sizes.A, t.sizes.B, looping_blocks(gpu, t.sizes.P)
    one_cell, many_cells = cells == 1, cells > 1
    in_order = torch.are_deterministic_algorithms_enabled() and atoms > 0
    totals = gpu.scratch((atoms, 3), gpu.real, zero=True)
    moments = gpu.scratch((blocks if one_cell else cells, 3, 3), gpu.real, zero=many_cells)
    forces = gpu.scratch((room, 3), gpu.real) if in_order else None
    box = t.cell[0] if cells and t.shifts is None else None
    listed = t.pairs, t.shifts, t.positions, t.cell, t.batch if cells else None, box, room, atoms, cells
    atomically = (None, None) if in_order else (totals, moments if many_cells else None)
    sums = *atomically, moments if one_cell else None, forces
    gpu.launch(symbol, blocks, THREADS, *listed, *sums, t.by_distances, *arguments)
    if forces is not None:
        moving = t.pairs.masked_fill(t.pairs[0] == t.pairs[1], -1)
        on_first, on_second = (_by_first(gpu, each, forces, totals) for each in (moving, moving.flip(0)))
        totals = on_first - on_second if t.shifts is None else on_second - on_first
        if many_cells:
            structures = t.batch[t.pairs[0].clamp(0, atoms - 1)].expand(2, room)
            terms = (t.shifts[:, :, None] * forces[:, None]).reshape(room, 9)
            moments = _by_first(gpu, structures, terms, moments.view(cells, 9)).view(cells, 3, 3)
    return totals, moments.sum(0, keepdim=True) if one_cell else moments


def forward(gpu: Gpu, t: Call) -> None:
    t.by_positions, t.by_cell = _sums(gpu, t, FORWARD, t.by_deltas)


def backward(gpu: Gpu, t: Call) -> None:
    arguments = t.grad_by_positions, t.grad_by_cell, t.grad_by_deltas, t.grad_by_distances
    t.grad_positions, t.grad_cell = _sums(gpu, t, BACKWARD, *arguments)
