import torch
from torch import Tensor
from torch.nn.functional import pad

from opkit.core import is_symbolic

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


def _separations(positions: Tensor, box: Tensor | None, neighbors: Tensor) -> tuple[Tensor, Tensor]:
    """Padding points at an extra atom at the origin, so that no NaN enters a derivative."""
    padded = pad(positions, (0, 0, 0, 1))
    if box is not None:  # a bad box has no pairs
        box = box.where(neighbors[0].ge(0).any(), 1)
    return geometry.minimum_image(padded[neighbors[0]] - padded[neighbors[1]], box)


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
    deltas, padding = _separations(positions, box_vectors, neighbors)[0], neighbors[0] < 0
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
    deltas, images = _separations(positions, box_vectors, neighbors)
    distances, padding = geometry.lengths(deltas), neighbors[0] < 0
    slopes = grad_distances.masked_fill(distances == 0, 0) / distances.masked_fill(distances == 0, 1)
    forces = grad_deltas.masked_fill(padding[:, None], 0) + slopes[:, None] * deltas
    # Padding adds its zeros to many atoms: on a GPU, atomics at one address would take their turns.
    slots, rows = torch.arange(padding.shape[0], device=padding.device), positions.shape[0] + 1
    first, second = neighbors.where(~padding, slots % rows)
    totals = positions.new_zeros(rows, 3).index_add(0, first, forces).index_add(0, second, -forces)
    return totals[:-1], None if box_vectors is None else -images.mT @ forces, None
