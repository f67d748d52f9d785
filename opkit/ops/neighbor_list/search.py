"""The search in torch. Only occupied bins take time or memory, and all structures are searched together."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from opkit.kernels.neighbors.formulas import listed, shifted

from .lattice import DOUBT, Binned, combined

_PIECE = 2**17  # items at a time, which keeps the temporaries in a CPU's cache
_MIXERS = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x369DEA0F31A53F85


def _keys(groups: Tensor, bins: Tensor) -> Tensor:
    """They wrap around, so a far bin or another group may share one. What that brings is turned down later."""
    return groups + (bins * bins.new_tensor(_MIXERS)).sum(1)


def _spread(starts: Tensor, counts: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Each row with each of its `counts` numbers from `starts` on, in pieces."""
    pieces = (counts.cumsum(0) // _PIECE).unique_consecutive(return_counts=True)[1]
    first = 0
    for size in listed(pieces):
        count, start = counts[first : first + size], starts[first : first + size]
        rows = torch.repeat_interleave(count)
        yield rows + first, torch.arange(len(rows), device=rows.device) + (start - count.cumsum(0) + count)[rows]
        first += size


def _near(atoms: Binned) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """The pairs that may be close, each in one direction: their places in `atoms`, and the reduced cell's images."""
    lattices = atoms.lattices
    keys, order = _keys(atoms.groups, atoms.bins).sort(stable=True)
    offsets, sides = atoms.offsets[order], 2 * lattices.reach + 1
    # Steps are numbered with the first axis fastest. Those before the middle one would give the same pairs reversed.
    middles = (sides.prod(1) // 2)[atoms.structures[order]]
    for places, numbers in _spread(middles, middles + 1):
        own = order[places]
        structures = atoms.structures[own]
        side, counts = sides[structures], lattices.counts[structures]
        steps = (
            torch.stack([numbers, numbers // side[:, 0], numbers // (side[:, 0] * side[:, 1])], 1) % side - side // 2
        )
        bins = atoms.bins[own] + steps
        images = (bins // counts.clamp(min=1)).where(counts > 0, 0)
        wanted = _keys(atoms.groups[own], bins - images * counts)
        starts = torch.searchsorted(keys, wanted).where(numbers != middles[places], places + 1)
        origins = offsets[places] - combined(steps, lattices.edges[structures])
        for visits, others in _spread(starts, torch.searchsorted(keys, wanted, right=True) - starts):
            x, y, z = (offsets.index_select(0, others) - origins.index_select(0, visits)).square().unbind(1)
            near = (x + y + z < (1 + DOUBT) ** 2).nonzero().squeeze(1)
            yield own[visits[near]], order[others[near]], images[visits[near]]


def _least_square(cutoff: float) -> float:
    """The least number whose rounded root reaches the cutoff. torch's root on a CPU may be a last bit off a GPU's."""
    square = cutoff * cutoff
    while math.sqrt(square) < cutoff:
        square = math.nextafter(square, math.inf)
    while math.sqrt(below := math.nextafter(square, 0)) >= cutoff:
        square = below
    return square


def find_pairs(
    atoms: Binned, positions: Tensor, cell: Tensor | None, cutoff: float, full: int
) -> tuple[Tensor, Tensor]:
    """The pairs [2, P], sorted, and their shifts [P, 3]."""
    points, found = positions[atoms.indices].double(), [atoms.indices.new_zeros(0, 5, dtype=torch.int32)]
    for first, second, images in _near(atoms):
        structures = atoms.structures[first]
        shifts = combined(images, atoms.lattices.makeup[structures]) + atoms.wraps[first] - atoms.wraps[second]
        x, y, z = shifted(points, first, second, shifts, cell, structures).unbind(1)
        close = x * x + y * y + z * z < _least_square(cutoff)
        rows = torch.cat([atoms.indices[first, None], atoms.indices[second, None], shifts], 1).int()
        found.append(rows[close & (atoms.groups[first] == atoms.groups[second])])
    rows = torch.cat(found)
    mirrored = torch.cat([rows[:, :2].flip(1), -rows[:, 2:]], 1)
    if full:
        rows = torch.cat([rows, mirrored])
    else:  # the first of these that is not 0 must be positive
        signs = torch.cat([rows[:, 1:2] - rows[:, :1], rows[:, 2:]], 1).sign()
        rows = rows.where((signs * signs.new_tensor([8, 4, 2, 1])).sum(1, keepdim=True) > 0, mirrored)
    rows = rows[(rows[:, 0].long() << 32 | rows[:, 1]).argsort(stable=True)]
    return rows[:, :2].T.long(), rows[:, 2:]
