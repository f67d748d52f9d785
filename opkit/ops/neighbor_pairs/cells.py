"""A cell list in torch operations. Only occupied cells take time or memory, however far apart they lie."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from opkit.ops.neighbor_pairs.geometry import are_close

# At a time. These keep the temporaries in a CPU's cache, and bound them where atoms are dense.
_ATOMS, _CANDIDATES = 2**13, 2**20
_MARGIN = 2e-3  # by which a cell is wider than the cutoff, for rounding


def _coordinates(positions: Tensor, box: Tensor | None, cutoff: float) -> tuple[Tensor, list[float]]:
    """Each atom's cell as whole numbers in fp64, and the number of cells along each axis."""
    if box is None:
        return (positions.double() / (cutoff * (1 + _MARGIN))).floor(), [torch.inf] * 3
    inverse = box.double().inverse()
    width = cutoff * (1 + _MARGIN) + 2**-21 * box.double().abs().sum()  # an image's rounding grows with the box
    counts = (inverse.norm(dim=0) * width).reciprocal().floor().clamp(min=1)
    return (positions.double() @ inverse * counts).floor().remainder(counts), counts.tolist()


def _compacted(coordinates: Tensor, count: float) -> tuple[Tensor, int]:
    """Small integers, and their number. Around that circle, the same cells are neighbours as before."""
    values, which = coordinates.unique(return_inverse=True)
    steps = torch.cat([values.diff(), values[:1] + count - values[-1:]]).nan_to_num(2).clamp(1, 2).long()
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
        pieces = (counts.sum(1).cumsum(0) // _CANDIDATES).unique_consecutive(return_counts=True)[1].tolist()
        for own, start, count in zip(*(each.split(pieces) for each in (places, starts, counts)), strict=True):
            start, count = start.flatten(), count.flatten()
            runs = torch.repeat_interleave(count)
            others = torch.arange(len(runs), device=runs.device) + (start - count.cumsum(0) + count)[runs]
            yield order[own][runs // len(offsets)], order[others]


def find_pairs(positions: Tensor, box: Tensor | None, batch: Tensor | None, cutoff: float) -> Tensor:
    """All pairs within the cutoff as [2, found], sorted, with the larger index first."""
    coordinates, counts = _coordinates(positions, box, cutoff)
    atoms = coordinates.isfinite().all(1).nonzero().squeeze(1)
    found = [atoms[:0]]
    if len(atoms):
        cells, sizes = zip(*map(_compacted, coordinates[atoms].unbind(1), counts), strict=True)
        groups = torch.zeros_like(atoms) if batch is None else batch[atoms].unique(return_inverse=True)[1]
        placed = positions[atoms]
        for one, other in _candidates(torch.stack(cells, 1), list(sizes), groups):
            kept = are_close(placed, one, other, box, cutoff).nonzero().squeeze(1)
            one, other = one[kept], other[kept]
            pairs = atoms[one.maximum(other)] << 32 | atoms[one.minimum(other)]
            found.append(pairs if batch is None else pairs[groups[one] == groups[other]])  # keys may wrap around
    pairs = torch.cat(found).sort().values
    return torch.stack([pairs >> 32, pairs & 0xFFFFFFFF])
