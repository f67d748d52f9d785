"""The rows of `opkit bench neighbor_list`: full lists of one large cube, and of many small crystals."""

from functools import cache, partial

import torch
from torch import Tensor

from opkit.core import Sample, Workload, reals

from .cpu_kernel import forward

DENSITY, CUTOFF, ROOM_PER_ATOM = 0.1, 5.0, 56
CRYSTALS, CRYSTAL_DENSITY, CRYSTAL_CUTOFF, CRYSTAL_ROOM = 256, 0.07, 6.0, 600_000


def in_order(pairs: Tensor, shifts: Tensor, *measured: Tensor) -> tuple[Tensor, ...]:
    deltas, distances, count = measured
    order = torch.arange(len(shifts), device=shifts.device)
    for key in (*shifts.unbind(1), pairs[0] << 32 | pairs[1]):
        order = order[key[order].argsort(stable=True)]
    return pairs[:, order], shifts[order], deltas[order], distances[order], count


def baseline(
    positions: Tensor, cutoff: float, cell: Tensor, *, max_num_pairs: int, batch: Tensor | None = None
) -> tuple[Tensor, ...]:
    own_cells = int(cell.dim() == 3)
    results = forward(positions, cell.view(-1, 3, 3), None, batch, cutoff, 0, own_cells, 1, 0, max_num_pairs)
    return tuple(each.to(positions.dtype) if each.is_floating_point() else each for each in results)


@cache
def _crystals() -> dict[str, Tensor]:
    """Each has 2 to 64 atoms in a triclinic cell of its own."""
    generator = torch.Generator().manual_seed(0)
    sizes = torch.randint(2, 65, (CRYSTALS,), generator=generator)
    shapes = torch.eye(3) + 0.5 * (torch.rand(CRYSTALS, 3, 3, generator=generator) - 0.5)
    cell = shapes * (sizes / CRYSTAL_DENSITY / shapes.det()).pow(1 / 3)[:, None, None]
    batch = torch.repeat_interleave(sizes)
    positions = (torch.rand(len(batch), 1, 3, generator=generator) @ cell[batch])[:, 0]
    return {"positions": positions, "cell": cell, "batch": batch}


def _of_crystals(name: str, device: torch.device) -> Tensor:
    return _crystals()[name].to(device, copy=True)


_row = partial(
    Workload,
    baseline=baseline,
    canonical=in_order,
    backward=False,
    peers=("vesin",),
    further_peers=("opkit.suite.vesin:NEIGHBOR_LIST",),
)


def cube(atoms: int, speed_up: float) -> Workload:
    side = (atoms / DENSITY) ** (1 / 3)
    positions = Sample((atoms, 3), torch.float32, reals(0, side), requires_grad=False)
    return _row(
        f"{atoms} atoms fp32 periodic",
        (positions, CUTOFF, lambda device: side * torch.eye(3, device=device)),
        {"max_num_pairs": ROOM_PER_ATOM * atoms},
        target=(speed_up, 1.0),
    )


WORKLOADS = [
    cube(20_000, 1.5),
    cube(1_000_000, 2.0),
    _row(
        f"{CRYSTALS} crystals of 2 to 64 atoms fp32",
        (partial(_of_crystals, "positions"), CRYSTAL_CUTOFF, partial(_of_crystals, "cell")),
        {"batch": partial(_of_crystals, "batch"), "max_num_pairs": CRYSTAL_ROOM},
        target=(20.0, 1.0),
    ),
]
