"""The row of `opkit bench potential`: the forces of the model in examples/potential.py, and a step on them."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import opkit
from opkit.core import Sample, Workload, reals

ATOMS, DENSITY, CUTOFF, ROOM_PER_ATOM = 20_000, 1.0, 2.0, 18
FEATURES, GAUSSIANS, LAYERS, USUAL_PAIRS = 48, 24, 2, 32


def radial_basis(distances: Tensor, centres: Tensor) -> Tensor:
    return torch.exp(-((10 * (distances - centres)) ** 2)) * (1 - (distances / CUTOFF) ** 6).clamp(min=0).square()


def shifted_softplus(x: Tensor) -> Tensor:
    return nn.functional.softplus(x) - math.log(2)


class Forces(nn.Module):
    """torch has no neighbour list, so the `plain` model takes its pairs and shifts from opkit too."""

    def __init__(self, plain: bool) -> None:
        super().__init__()
        self.plain = plain
        self.embedding = nn.Parameter(torch.randn(FEATURES) / 2)
        self.filters = nn.ModuleList(nn.Linear(GAUSSIANS, FEATURES, bias=False) for _ in range(LAYERS))
        self.updates = nn.ModuleList(nn.Linear(FEATURES, FEATURES) for _ in range(LAYERS))
        self.readout = nn.Linear(FEATURES, 1, bias=False)
        self.basis = radial_basis if plain else opkit.fuse(radial_basis)
        self.activation = shifted_softplus if plain else opkit.fuse(shifted_softplus)

    def forward(self, positions: Tensor, cell: Tensor) -> Tensor:
        training = torch.is_grad_enabled()
        with torch.enable_grad():
            positions = positions.detach().requires_grad_()
            distances, convolve = (_plain_pairs if self.plain else _pairs)(positions, cell)
            centres = torch.linspace(0.7, CUTOFF, GAUSSIANS, device=positions.device, dtype=positions.dtype)
            basis, states = self.basis(distances[:, None], centres), self.embedding.expand(len(positions), FEATURES)
            for radial_filter, update in zip(self.filters, self.updates, strict=True):
                states = states + self.activation(update(convolve(radial_filter(basis), states) / USUAL_PAIRS**0.5))
            return -torch.autograd.grad(self.readout(states).sum(), positions, create_graph=training)[0]


Convolve = Callable[[Tensor, Tensor], Tensor]


def _list(positions: Tensor, cell: Tensor) -> tuple[Tensor, ...]:
    return opkit.neighbor_list(positions, CUTOFF, cell, half=True, max_num_pairs=ROOM_PER_ATOM * len(positions))


def _pairs(positions: Tensor, cell: Tensor) -> tuple[Tensor, Convolve]:
    pairs, _, _, distances, _ = _list(positions, cell)
    return distances.masked_fill(pairs[0] < 0, CUTOFF), partial(opkit.filter_messages, pairs, directed=False)


def _plain_pairs(positions: Tensor, cell: Tensor) -> tuple[Tensor, Convolve]:
    """Padding has the filter 0. It points at many atoms, since atomics at one would take their turns."""
    pairs, shifts, *_ = _list(positions.detach(), cell)
    slots = torch.arange(len(shifts), device=pairs.device)
    first, second = pairs.where(pairs >= 0, torch.stack([slots, slots + 1]) % len(positions))
    deltas = positions.index_select(0, second) - positions.index_select(0, first) + shifts.to(cell.dtype) @ cell

    def convolve(filters: Tensor, states: Tensor) -> Tensor:
        sums = torch.zeros_like(states).index_add(0, first, filters * states.index_select(0, second))
        return sums.index_add(0, second, filters * states.index_select(0, first))

    return deltas.norm(dim=1).masked_fill(pairs[0] < 0, CUTOFF), convolve


def potential(atoms: int = ATOMS) -> list[Workload]:
    """torch.compile cannot differentiate its own backward, so eager torch is the only peer."""
    side = (atoms / DENSITY) ** (1 / 3)
    positions = Sample((atoms, 3), torch.float32, reals(0, side), requires_grad=False)
    row = Workload(
        f"{atoms} atoms fp32, forces",
        (positions, lambda device: side * torch.eye(3, device=device)),
        function=partial(Forces, plain=False),
        baseline=partial(Forces, plain=True),
        module_dtype=torch.float32,
        target=(1.0, 2.0),
        peers=("eager",),
        floor=False,
    )
    return [row]
