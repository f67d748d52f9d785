"""The rows of `opkit bench neighbor_pairs`: uniform atoms in a periodic cube, with about 26 pairs each."""

from dataclasses import replace

import torch
from torch import Tensor

from opkit.core import Sample, Workload, reals

from .cpu_kernel import forward

DENSITY, CUTOFF, ROOM_PER_ATOM = 0.1, 5.0, 30


def in_order(neighbors: Tensor, deltas: Tensor, distances: Tensor, count: Tensor) -> tuple[Tensor, ...]:
    order = (neighbors[0].long() << 32 | neighbors[1]).argsort(stable=True)
    return neighbors[:, order], deltas[order], distances[order], count


def baseline(positions: Tensor, cutoff: float, room: int, box: Tensor) -> tuple[Tensor, ...]:
    *pairs, count = forward(positions, box, None, cutoff, room, 0, 0)
    return *pairs, count.int()


def workload(atoms: int, speed_up: float) -> Workload:
    side = (atoms / DENSITY) ** (1 / 3)

    def box(device: torch.device) -> Tensor:
        return torch.eye(3, device=device).mul(side)

    return Workload(
        f"{atoms} atoms fp32 periodic",
        (Sample((atoms, 3), torch.float32, reals(0, side), requires_grad=False), CUTOFF, ROOM_PER_ATOM * atoms, box),
        baseline=baseline,
        canonical=in_order,
        backward=False,
        target=(speed_up, 1.0),
        peers=("vesin",),
        further_peers=("opkit.suite.vesin:NEIGHBOR_PAIRS",),
    )


WORKLOADS = [
    workload(2_000, 1.0),
    workload(20_000, 1.5),
    workload(100_000, 1.0),
    workload(1_000_000, 2.5),
    # A small molecule's list, whose time is mostly the host's.
    replace(workload(300, 1.0), peers=(), host_target=(3.5, 3.5)),
]
