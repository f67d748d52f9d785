import torch
from torch import Tensor
from torch.nn.functional import pad

from opkit.core import is_symbolic
from opkit.kernels.neighbors import formulas

from . import cells, geometry

# Up to this many atoms all pairs are tried. No shape then depends on the values, so vmap works over torch.func,
# and a traced graph is right for any number of atoms.
_FEW_ATOMS = 64


def _among_few(positions: Tensor, box: Tensor | None, batch: Tensor | None, cutoff: float) -> Tensor:
    """The order is that of torch.tril_indices, which would fix a symbolic size."""
    atoms = positions.shape[0]
    slots = torch.arange(atoms * (atoms - 1) // 2, device=positions.device)
    first = (0.5 + (0.25 + 2 * slots.double()).sqrt()).long()
    second = slots - first * (first - 1) // 2
    pairs = torch.stack([first, second])
    kept = geometry.are_close(positions, first, second, box, cutoff)
    return pairs.where(kept if batch is None else kept & (batch[first] == batch[second]), -1)


def _search(
    positions: Tensor, box: Tensor | None, batch: Tensor | None, cutoff: float, room: int, every_pair: int
) -> tuple[Tensor, Tensor]:
    """The padded list and the count."""
    valid = positions.new_ones((), dtype=torch.bool)
    if box is not None:
        valid = torch.stack(list(geometry.box_rules(box, cutoff).values())).all()
    if (atoms := positions.shape[0]) <= _FEW_ATOMS:
        found = _among_few(positions, box, batch, cutoff).where(valid, -1)
        neighbors = found if every_pair else found[:, (found[0] < 0).argsort(stable=True)]
    else:
        found = neighbors = cells.find_pairs(positions, box, batch, cutoff) if valid else valid.new_zeros(2, 0).long()
        if every_pair:
            neighbors = found.new_full((2, atoms * (atoms - 1) // 2), -1, dtype=torch.int32)
            neighbors[:, found[0] * (found[0] - 1) // 2 + found[1]] = found.int()
    if not every_pair:
        neighbors = pad(neighbors.int(), (0, room), value=-1).narrow_copy(1, 0, room)  # no branch on which is longer
    return neighbors.int(), (found[0] >= 0).sum(0, keepdim=True).clamp(max=geometry.MOST_PAIRS).where(valid, -1)


def forward(
    positions: Tensor,
    box_vectors: Tensor | None,
    batch: Tensor | None,
    cutoff: float,
    room: int,
    every_pair: int,
    check_errors: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    box = None if box_vectors is None else box_vectors.detach()
    if box is not None and (check_errors or (box.is_cpu and not is_symbolic(positions.shape[0]))):
        geometry.check_box(box, cutoff)
    neighbors, count = _search(positions.detach(), box, batch, cutoff, room, every_pair)
    if check_errors:
        geometry.check_count(count, neighbors.shape[1])
    cell = None if box_vectors is None else box_vectors[None]
    deltas, padding = formulas.separations(neighbors, None, positions, cell, None).deltas, neighbors[0] < 0
    distances = geometry.lengths(deltas).masked_fill(padding, torch.nan)
    return neighbors, deltas.masked_fill(padding[:, None], torch.nan), distances, count


def backward(
    grad_deltas: Tensor,
    grad_distances: Tensor,
    positions: Tensor,
    box_vectors: Tensor | None,
    neighbors: Tensor,
    cutoff: float,
    room: int,
    every_pair: int,
    check_errors: int,
) -> tuple[Tensor, Tensor | None, None]:
    box = None if box_vectors is None else box_vectors[None]
    of_positions, of_box = formulas.gradients(neighbors, None, positions, box, None, grad_deltas, grad_distances)
    return of_positions, None if of_box is None else of_box[0], None
