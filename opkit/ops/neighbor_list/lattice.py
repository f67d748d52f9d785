"""Each structure's bins, and the bin of each atom, in torch. lattice.cuh has the same, and the same limits."""

from typing import NamedTuple

import torch
from torch import Tensor

from opkit.errors import InputError
from opkit.kernels.neighbors.formulas import listed

BAD_INPUT = 2**63 - 1  # as the count
DOUBT = 1e-4  # in cutoffs: more than an offset within a bin can err
LEAST_VOLUME = 2.0**-30  # over the product of the periodic vectors' lengths
MOST_IMAGES = 2**20  # of a cell, that must be searched for one atom
FARTHEST = 2.0**32  # cutoffs from the origin
MOST_SHIFT = 2**29  # so that three add up in int32
_MOST_BINS = 2.0**40  # no atom lies near enough to the far side of a longer axis to see an image
_MOST_SWEEPS = 200
_WIDTH = 1 + 2 * DOUBT


class Lattices(NamedTuple):
    """The bins divide a reduced cell, so skew costs nothing. Each is over a cutoff high, unless the cell is not."""

    to_bins: Tensor  # [B, 3, 3], with a row for each axis
    counts: Tensor  # [B, 3]; 0 for an axis that does not wrap around
    makeup: Tensor  # [B, 3, 3]: how many of each given vector a reduced one is
    edges: Tensor  # [B, 3, 3]: of a bin, in cutoffs
    reach: Tensor  # [B, 3]: the bins on each side that may hold a neighbour


class Binned(NamedTuple):
    """The atoms that are finite."""

    lattices: Lattices
    indices: Tensor
    groups: Tensor  # what the atoms of a pair share
    structures: Tensor  # their lattices
    bins: Tensor  # [., 3]
    offsets: Tensor  # [., 3]: from the bin's corner, in cutoffs
    wraps: Tensor  # [., 3]: the cell vectors by which each lies outside the reduced cell


def combined(amounts: Tensor, rows: Tensor) -> Tensor:
    """Each of `amounts` [N, 3] times its matrix. Unlike a product of matrices, it takes integers on any device."""
    return (amounts[:, :, None] * rows).sum(1)


def _reduced(vectors: Tensor, periodic: Tensor) -> tuple[Tensor, Tensor]:
    """A Minkowski basis and its makeup. An axis is shortened by a multiple of one other axis, or by one of each."""
    axes = torch.cat([vectors, periodic.double().diag_embed()], 2)
    ones = vectors.new_tensor([[1, 1], [1, -1], [-1, 1], [-1, -1]]).expand(len(axes), 4, 2)
    settled = 0
    for turn in range(3 * _MOST_SWEEPS):  # each shortens the first axis, and puts it last
        own, others = axes[:, :1], axes[:, 1:]
        multiples = (own * others)[..., :3].sum(2) / others[..., :3].square().sum(2)
        trials = own - torch.cat([multiples.nan_to_num(0, 0, 0).round().diag_embed(), ones], 1) @ others
        least, best = trials[..., :3].square().sum(2, keepdim=True).min(1, keepdim=True)
        shorter = least < own[..., :3].square().sum(2, keepdim=True) * (1 - 1e-9)
        axes = torch.cat([others, trials.take_along_dim(best, 1).where(shorter, own)], 1)
        settled = 0 if shorter.any() else settled + 1
        if settled >= 3 and turn % 3 == 2:
            break
    return axes[..., :3], axes[..., 3:]


def _completed(vectors: Tensor, periodic: Tensor) -> tuple[Tensor, Tensor]:
    """With each other axis one bin long, at right angles to the rest. And each periodic axis's squared height."""
    free = torch.eye(3, dtype=vectors.dtype, device=vectors.device).expand_as(vectors)  # projects on what is left

    def take(part: Tensor, taken: Tensor) -> Tensor:
        nonlocal free
        square = part.square().sum(1)
        free = (free - part[:, :, None] * part[:, None] / square[:, None, None]).where(taken[:, None, None], free)
        return square

    heights = [take(combined(vectors[:, k], free), periodic[:, k]) for k in range(3)]
    rows = list(vectors.unbind(1))
    for k in range(3) if not periodic.all() else ():
        best = free.take_along_dim(free.square().sum(2, keepdim=True).argmax(1, keepdim=True), 1)[:, 0]
        rows[k] = rows[k].where(periodic[:, k, None], best * (_WIDTH / take(best, ~periodic[:, k]).sqrt())[:, None])
    return torch.stack(rows, 1), torch.stack(heights, 1)


def _require(holds: Tensor, cell: Tensor, what: str) -> None:
    if not holds.all():
        index = int((~holds).nonzero()[0])
        raise InputError(f"neighbor_list: cell{f' {index}' * (len(cell) > 1)} {what}: it is {listed(cell[index])}")


def _lattices(cell: Tensor, periodic: Tensor, cutoff: float) -> Lattices:
    given = cell.double() / cutoff
    squares = given.square().sum(2)
    _require((squares < 2.0**600).all(1), cell, "must be finite")
    vectors, makeup = _reduced(given.where(periodic[:, :, None], 0), periodic)
    vectors, heights = _completed(vectors, periodic)
    volumes = (heights / squares).where(periodic, 1).prod(1)
    _require(volumes > LEAST_VOLUME**2, cell, "has no volume along its periodic axes")
    normals = torch.linalg.cross(vectors.roll(-1, 1), vectors.roll(-2, 1))
    duals = normals / (normals * vectors).sum(2, keepdim=True)
    per_height = duals.norm(dim=2)
    bins = (1 / (per_height * _WIDTH)).floor().clamp(min=1)
    reach = ((1 + DOUBT) * bins * per_height).ceil()
    too_small = f"is so small that the cutoff {cutoff} spans over {MOST_IMAGES} of its images"
    _require((2 * reach + 1).prod(1) <= MOST_IMAGES, cell, too_small)
    _require(combined(reach, makeup.abs()).sum(1) < MOST_SHIFT, cell, "is so skewed that its shifts would overflow")
    counts = bins.where(periodic & (bins < _MOST_BINS), 0).long()
    return Lattices(
        duals * bins[..., None] / cutoff, counts, makeup.round().long(), vectors / bins[..., None], reach.long()
    )


def binned(
    positions: Tensor,
    cell: Tensor | None,
    pbc: Tensor | None,
    batch: Tensor | None,
    cutoff: float,
    open_axes: int,
    own_cells: int,
) -> Binned:
    """Raises InputError for bad input. Bit k of `open_axes` says that axis k is periodic in no structure."""
    if cell is None:
        cell, pbc, open_axes, own_cells = positions.new_zeros(1, 3, 3), None, 0b111, 0
    periodic = torch.tensor([not open_axes >> k & 1 for k in range(3)], device=cell.device).expand(len(cell), 3)
    lattices = _lattices(cell, periodic if pbc is None else periodic & pbc, cutoff)
    groups = positions.new_zeros(len(positions), dtype=torch.int64) if batch is None else batch.long()
    structures = groups if own_cells else torch.zeros_like(groups)
    if (lacking := (structures < 0) | (structures >= len(cell))).any():
        found = int(structures[lacking][0])
        raise InputError(f"neighbor_list: batch holds {found}, which has no cell: there are {len(cell)}")

    indices = positions.isfinite().all(1).nonzero().squeeze(1)
    points, structures = positions[indices].double(), structures[indices]
    places = combined(points, lattices.to_bins.mT[structures])
    whole, counts = places.floor(), lattices.counts[structures]
    turns = (whole / counts).floor().where(counts > 0, 0)
    wraps = combined(turns, lattices.makeup[structures])
    if (far := ~((points.abs() < FARTHEST * cutoff) & (wraps.abs() < MOST_SHIFT)).all(1)).any():
        atom = int(indices[far][0])
        raise InputError(
            f"neighbor_list: atom {atom} lies over 2^32 cutoffs or 2^29 cell vectors from the origin, "
            f"at {listed(positions[atom])}"
        )
    offsets = combined(places - whole, lattices.edges[structures])
    bins = whole.long() - turns.long() * counts
    return Binned(lattices, indices, groups[indices], structures, bins, offsets, wraps.round().long())
