from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from opkit.errors import InputError
from opkit.kernels.neighbors import formulas

from .lattice import BAD_INPUT, binned
from .search import find_pairs


def forward(
    positions: Tensor,
    cell: Tensor | None,
    pbc: Tensor | None,
    batch: Tensor | None,
    cutoff: float,
    open_axes: int,
    own_cells: int,
    full: int,
    exact: int,
    room: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    points, vectors = positions.detach(), None if cell is None else cell.detach()
    try:
        atoms = binned(points, vectors, pbc, batch, cutoff, open_axes, own_cells)
    except InputError:
        if exact:
            raise
        pairs, shifts = points.new_zeros(2, 0, dtype=torch.int64), points.new_zeros(0, 3, dtype=torch.int32)
        count = BAD_INPUT
    else:
        pairs, shifts = find_pairs(atoms, points, vectors, cutoff, full)
        count = len(shifts)
    if not exact:  # a negative width cuts
        pairs, shifts = pad(pairs, (0, room - len(shifts)), value=-1), pad(shifts, (0, 0, 0, room - len(shifts)))
    cell = cell if cell is not None and len(cell) else None
    deltas, _, kept, _ = formulas.separations(pairs, shifts, positions, cell, batch if own_cells else None)
    distances = formulas.lengths(deltas).where(kept, torch.nan)
    return pairs, shifts, deltas.where(kept[:, None], torch.nan), distances, pairs.new_tensor([count])


def backward(
    grad_deltas: Tensor,
    grad_distances: Tensor,
    positions: Tensor,
    cell: Tensor | None,
    batch: Tensor | None,
    pairs: Tensor,
    shifts: Tensor,
    cutoff: float,
    open_axes: int,
    own_cells: int,
    *others: Any,
) -> tuple[Tensor, Tensor | None, None, None]:
    batch = batch if own_cells else None
    return *formulas.gradients(pairs, shifts, positions, cell, batch, grad_deltas, grad_distances), None, None
