"""The separations of listed pairs and their gradients, in torch. geometry.cuh has the same separations, to the bit."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad


def listed(values: Tensor) -> list[Any]:
    """`values.tolist()` for a few values. Under torch.func, torch 2.7 has none."""
    return [listed(each) if each.dim() else each.item() for each in values]


def rows_at(table: Tensor, index: Tensor) -> Tensor:
    """`table.index_select(0, index)`, whose backward torch 2.11 cannot trace under torch.func with symbolic sizes."""
    return table.gather(0, index[:, None].expand(-1, table.shape[1]))


def minimum_image(deltas: Tensor, box: Tensor | None) -> tuple[Tensor, Tensor]:
    """The shortest deltas, and how many of each box vector were taken from them."""
    if box is None:
        return deltas, torch.zeros_like(deltas)
    counts = []
    for axis in (2, 1, 0):
        counts.append((deltas[:, axis] / box[axis, axis : axis + 1]).detach().round())
        deltas = deltas - counts[-1][:, None] * box[axis]
    return deltas, torch.stack(counts[::-1], 1)


def lengths(deltas: Tensor) -> Tensor:
    """Every derivative is 0 where atoms coincide."""
    x, y, z = deltas.unbind(1)
    squares = x * x + y * y + z * z
    return squares.masked_fill(squares == 0, 1).sqrt().masked_fill(squares == 0, 0)


class Separations(NamedTuple):
    deltas: Tensor  # [P, 3], and 0 for padding
    shifts: Tensor  # how many of each cell vector they hold
    kept: Tensor  # [P]: False for padding
    cells: Tensor | None  # each pair's, if there are several


def separations(
    pairs: Tensor, shifts: Tensor | None, positions: Tensor, cell: Tensor | None, batch: Tensor | None
) -> Separations:
    """As neighbor_list has them, in fp64, or with no `shifts` as neighbor_pairs has. `cell` is [B, 3, 3].

    Padding points at an extra atom at the origin, so that no NaN enters a derivative.
    """
    atoms, pairs, cells = positions.shape[0], pairs.long(), None
    kept = ((pairs >= 0) & (pairs < atoms)).all(0)
    if cell is not None and batch is not None:
        cells = pad(batch.long(), (0, 1))[pairs[0].where(kept, atoms)]
        kept = kept & (cells >= 0) & (cells < cell.shape[0])
        cells = cells.where(kept, 0)
    if cell is not None:  # a bad cell has no pairs
        cell = cell.where(kept.any(), 1)
    padded, (first, second) = pad(positions, (0, 0, 0, 1)), pairs.where(kept, atoms)
    if shifts is None:
        deltas, images = minimum_image(padded[first] - padded[second], None if cell is None else cell[0])
        return Separations(deltas, -images, kept, None)
    shifts = shifts.where(kept[:, None], 0).double()
    return Separations(shifted(padded, first, second, shifts, cell, cells), shifts, kept, cells)


def shifted(
    positions: Tensor, first: Tensor, second: Tensor, shifts: Tensor, cell: Tensor | None, cells: Tensor | None
) -> Tensor:
    """From each first atom to an image of the second, in fp64. `cells` picks each pair's of `cell` [B, 3, 3]."""
    positions = positions.double()
    deltas = rows_at(positions, second) - rows_at(positions, first)
    if cell is None:
        return deltas
    vectors = [each if cells is None else rows_at(each, cells) for each in cell.double().unbind(1)]
    a, b, c = (shifts[:, axis, None] * vector for axis, vector in enumerate(vectors))
    return deltas + (a + b + c)


def gradients(
    pairs: Tensor,
    shifts: Tensor | None,
    positions: Tensor,
    cell: Tensor | None,
    batch: Tensor | None,
    grad_deltas: Tensor,
    grad_distances: Tensor,
) -> tuple[Tensor, Tensor | None]:
    """Those of the positions and of the cell."""
    deltas, steps, kept, cells = separations(pairs, shifts, positions, cell, batch)
    distances = lengths(deltas)
    slopes = grad_distances.masked_fill(distances == 0, 0) / distances.masked_fill(distances == 0, 1)
    forces = (grad_deltas.where(kept[:, None], 0) + slopes[:, None] * deltas).to(positions.dtype)
    # Padding adds its zeros to many atoms: on a GPU, atomics at one address would take their turns.
    slots, rows = torch.arange(kept.shape[0], device=kept.device), positions.shape[0] + 1
    first, second = pairs.where(kept, slots % rows)
    head, tail = (first, second) if shifts is None else (second, first)
    moving = forces.masked_fill((first == second)[:, None], 0)  # an atom's own image moves with it
    totals = positions.new_zeros(rows, 3).index_add(0, head, moving).index_add(0, tail, -moving)[:-1]
    if cell is None:
        return totals, None
    steps = steps.to(forces.dtype)
    if cells is None:
        return totals, (steps.mT @ forces)[None]
    return totals, forces.new_zeros(cell.shape).index_add(0, cells, steps[:, :, None] * forces[:, None])
