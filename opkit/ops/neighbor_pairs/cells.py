"""A cell list in torch operations. Only occupied cells take time or memory, however far apart they lie."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from opkit.kernels.neighbors.formulas import listed

from .geometry import are_close

# At a time. These keep the temporaries in a CPU's cache, and bound them where atoms are dense.
_ATOMS, _CANDIDATES = 2**13, 2**20
_MOST_CELLS = 2**62  # a longer axis, or one with no box, wraps around here; no atom's cell lies that far out
_ISOLATED = 2.0**54  # from this many cutoffs on, a coordinate is over a cutoff from every other number
_PLAIN_CELLS = 2.0**36  # up to this many cells from the origin, a product's rounding lies within a cell's margin


def _grid(box: Tensor | None, unit: float, like: Tensor) -> tuple[Tensor, Tensor]:
    """The matrix from positions to cells, and the number of cells along each axis. cells.cuh has the same."""
    identity = torch.eye(3, dtype=torch.float64, device=like.device)
    sides = identity if box is None else box.double()
    rounding = 0.0 if box is None else 2.0**-49 if like.dtype == torch.float64 else 2.0**-22
    # An image's rounding grows with the box. Without the limit, a huge box would have huge cells.
    doubt = (1e-3 + (rounding * sides.abs() / unit).sum()).clamp(max=0.125)
    # The box's inverse, with each column scaled to a diagonal of 1 so that no side's length overflows it.
    tilts = sides.tril(-1) / sides.diagonal()[:, None]
    normals = identity - tilts + tilts @ tilts
    least = unit * (1 + 2 * doubt) * normals.norm(dim=0)
    counts = (sides.diagonal() / least).floor().nan_to_num(1).clamp(_MOST_CELLS if box is None else 1, _MOST_CELLS)
    steps = (sides.diagonal() / counts).where(counts < _MOST_CELLS, least)
    return (normals / steps).where(counts > 1, 0), counts.long()


def _halves(values: Tensor) -> tuple[Tensor, Tensor]:
    """Two parts of half the digits each, so that fp64 holds a product of parts."""
    high = (values.view(torch.int64) & -(2**27)).view(torch.float64)
    return high, values - high


def _floor_of_product(positions: Tensor, to_cells: Tensor) -> Tensor:
    """As int64. Far from the origin the terms' fractions are summed on their own, where rounding would lose them."""
    cells = (positions @ to_cells).floor().long()
    far = (positions.abs() @ to_cells.abs() > _PLAIN_CELLS).any(1).nonzero().squeeze(1)
    parts = itertools.product(_halves(positions[far]), _halves(to_cells))
    terms = torch.cat([part[:, :, None] * factors for part, factors in parts], 1)
    return cells.index_put((far,), terms.long().sum(1) + terms.frac().sum(1).floor().long())


def _cells(positions: Tensor, box: Tensor | None, groups: Tensor, cutoff: float) -> tuple[Tensor, list[int], Tensor]:
    """For finite positions: each atom's cell, the number of cells along each axis, and groups that no pair spans."""
    unit = max(cutoff, 2 * torch.finfo(positions.dtype).tiny ** 0.5)  # below it the formula's squares underflow
    to_cells, counts = _grid(box, unit, positions)
    positions = positions.double()
    isolated = positions.abs() >= _ISOLATED * unit
    if isolated.any():
        for shared in positions.where(isolated, 0).unbind(1):
            groups = _ranks(groups * len(groups) + _ranks(shared))
    cells = _floor_of_product(positions.masked_fill(isolated, 0), to_cells) % counts
    columns, sizes = zip(*map(_compacted, cells.unbind(1), listed(counts)), strict=True)
    return torch.stack(columns, 1), list(sizes), groups


def _ranks(values: Tensor) -> Tensor:
    ranks: Tensor = values.unique(return_inverse=True)[1]
    return ranks


def _compacted(coordinates: Tensor, count: int) -> tuple[Tensor, int]:
    """Small integers, and their number. Around that circle, the same cells are neighbours as before."""
    values, which = coordinates.unique(return_inverse=True)
    steps = torch.cat([values.diff(), values[:1] + count - values[-1:]]).clamp(max=2)
    return (steps.cumsum(0) - steps)[which], int(steps.sum())


def _candidates(cells: Tensor, sizes: list[int], groups: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Pairs of atoms in the same or neighbouring cells, each once."""

    def keys_of(cells: Tensor, groups: Tensor) -> Tensor:
        return ((groups * sizes[0] + cells[..., 0]) * sizes[1] + cells[..., 1]) * sizes[2] + cells[..., 2]

    keys, order = keys_of(cells, groups).sort()
    offsets = cells.new_tensor(list(itertools.product(*({0, 1 % size, size - 1} for size in sizes))))
    for places in torch.arange(len(keys), device=keys.device).split(_ATOMS):
        _, which, sharing = keys[places].unique_consecutive(return_inverse=True, return_counts=True)
        one_each = order[places[sharing.cumsum(0) - 1], None]
        wanted = keys_of((cells[one_each] + offsets) % cells.new_tensor(sizes), groups[one_each])
        starts, ends = (torch.searchsorted(keys, wanted, right=right)[which] for right in (False, True))
        counts = (ends.minimum(places[:, None]) - starts).clamp(min=0)
        pieces = listed((counts.sum(1).cumsum(0) // _CANDIDATES).unique_consecutive(return_counts=True)[1])
        for own, start, count in zip(*(each.split(pieces) for each in (places, starts, counts)), strict=True):
            start, count = start.flatten(), count.flatten()
            runs = torch.repeat_interleave(count)
            others = torch.arange(len(runs), device=runs.device) + (start - count.cumsum(0) + count)[runs]
            yield order[own][runs // len(offsets)], order[others]


def find_pairs(positions: Tensor, box: Tensor | None, batch: Tensor | None, cutoff: float) -> Tensor:
    """All pairs within the cutoff as [2, found], sorted, with the larger index first."""
    atoms = positions.isfinite().all(1).nonzero().squeeze(1)
    found = [atoms[:0]]
    if len(atoms):
        placed, groups = positions[atoms], torch.zeros_like(atoms) if batch is None else _ranks(batch[atoms])
        for one, other in _candidates(*_cells(placed, box, groups, cutoff)):
            kept = are_close(placed, one, other, box, cutoff).nonzero().squeeze(1)
            one, other = one[kept], other[kept]
            pairs = atoms[one.maximum(other)] << 32 | atoms[one.minimum(other)]
            found.append(pairs if batch is None else pairs[groups[one] == groups[other]])  # keys may wrap around
    pairs = torch.cat(found).sort().values
    return torch.stack([pairs >> 32, pairs & 0xFFFFFFFF])
