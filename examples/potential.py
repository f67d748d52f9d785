"""Train a message-passing potential on Lennard-Jones crystals, run dynamics with it, and plot loss and energy."""

import argparse
import math
import sys
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

import opkit

# Lengths, energies and masses are in Lennard-Jones units.
CUTOFF, CUBE_SIDE, TEMPERATURE, TIME_STEP = 2.0, 1.58, 0.2, 0.005
STRAIN, JITTER = 0.02, 0.04
FEATURES, GAUSSIANS, LAYERS = 48, 24, 2
BATCH, LEARNING_RATE = 8, 1e-2
USUAL_PAIRS, ROOM_PER_ATOM = 32, 64


class Crystals(NamedTuple):
    positions: Tensor  # [atoms, 3]
    cells: Tensor  # [crystals, 3, 3]
    batch: Tensor  # [atoms]: the crystal of each

    def totals(self, of_atoms: Tensor) -> Tensor:
        return of_atoms.new_zeros(len(self.cells)).index_add(0, self.batch, of_atoms)


def joined(crystals: Sequence[Crystals]) -> Crystals:
    positions, cells, batches = zip(*crystals, strict=True)
    return Crystals(torch.cat(positions), torch.cat(cells), torch.cat([each + i for i, each in enumerate(batches)]))


Potential = Callable[[Crystals], Tensor]  # gives each crystal's energy


def fade(distances: Tensor) -> Tensor:
    """Falls smoothly to 0 at the cutoff, so that the energy does not jump when a pair crosses it."""
    return (1 - (distances / CUTOFF) ** 6).clamp(min=0).square()


@opkit.fuse
def radial_basis(distances: Tensor, centres: Tensor) -> Tensor:
    return torch.exp(-((10 * (distances - centres)) ** 2)) * fade(distances)


@opkit.fuse
def shifted_softplus(x: Tensor) -> Tensor:
    return nn.functional.softplus(x) - math.log(2)


def lennard_jones(crystals: Crystals) -> Tensor:
    positions, cells, batch = crystals
    pairs, _, _, distances, _ = opkit.neighbor_list(positions, CUTOFF, cells, batch=batch, half=True)
    energies = 4 * (distances**-12 - distances**-6) * fade(distances)
    return crystals.totals(energies.new_zeros(len(positions)).index_add(0, pairs[0], energies))


class LearnedPotential(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Parameter(torch.randn(FEATURES) / 2)
        self.filters = nn.ModuleList(nn.Linear(GAUSSIANS, FEATURES, bias=False) for _ in range(LAYERS))
        self.updates = nn.ModuleList(nn.Linear(FEATURES, FEATURES) for _ in range(LAYERS))
        self.readout = nn.Linear(FEATURES, 1)

    def forward(self, crystals: Crystals) -> Tensor:
        positions, cells, batch = crystals
        # A list of a fixed length does not wait for the GPU, so a CUDA graph can capture it.
        room = ROOM_PER_ATOM * len(positions) // 2
        pairs, _, _, distances, count = opkit.neighbor_list(
            positions, CUTOFF, cells, batch=batch, half=True, max_num_pairs=room
        )
        # Masking after the filters would be too late: their weights' gradients would get 0 x NaN from the padding.
        distances = distances.masked_fill(pairs[0] < 0, CUTOFF)
        basis = radial_basis(distances[:, None], torch.linspace(0.7, CUTOFF, GAUSSIANS, device=positions.device))

        states = self.embedding.expand(len(positions), FEATURES)
        for radial_filter, update in zip(self.filters, self.updates, strict=True):
            messages = opkit.filter_messages(pairs, radial_filter(basis), states, directed=False)
            states = states + shifted_softplus(update(messages / math.sqrt(USUAL_PAIRS)))
        return crystals.totals(self.readout(states)[:, 0]).where(count <= room, torch.nan)  # NaN if pairs are missing


def predict(potential: Potential, crystals: Crystals, create_graph: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """The energies, forces and stresses. A stress is the energy's gradient by a strain, over the volume."""
    positions, strains = crystals.positions.detach().requires_grad_(), torch.zeros_like(crystals.cells).requires_grad_()
    strained = positions + (positions[:, :, None] * strains[crystals.batch]).sum(1)
    energies = potential(Crystals(strained, crystals.cells + crystals.cells @ strains, crystals.batch))
    gradient, virials = torch.autograd.grad(energies.sum(), (positions, strains), create_graph=create_graph)
    a, b, c = crystals.cells.unbind(1)
    volumes = (torch.linalg.cross(a, b) * c).sum(1).abs()
    return energies if create_graph else energies.detach(), -gradient, virials / volumes[:, None, None]


class Dynamics:
    """Velocity Verlet. A step changes its tensors in place, so a CUDA graph of it can be replayed."""

    def __init__(self, potential: Potential, crystals: Crystals) -> None:
        self.potential, self.crystals = potential, crystals._replace(positions=crystals.positions.clone())
        self.velocities = math.sqrt(TEMPERATURE) * torch.randn_like(crystals.positions)
        self.potential_energies, self.forces, _ = predict(potential, crystals)

    def step(self) -> None:
        self.velocities.add_(self.forces, alpha=TIME_STEP / 2)
        self.crystals.positions.add_(self.velocities, alpha=TIME_STEP)
        energies, forces, _ = predict(self.potential, self.crystals)
        self.potential_energies.copy_(energies)
        self.forces.copy_(forces)
        self.velocities.add_(self.forces, alpha=TIME_STEP / 2)

    def energies(self) -> Tensor:
        """Potential and total, for one atom."""
        potential = self.potential_energies.sum()
        return torch.stack([potential, potential + self.velocities.square().sum() / 2]) / len(self.velocities)


def captured(step: Callable[[], None]) -> Callable[[], None]:
    """Take one step, which builds and loads the kernels, and return the replay of a CUDA graph of the next."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay


def draw_crystal(cubes: Sequence[int], device: str) -> Crystals:
    """So many face-centred cubes along each axis, strained and shaken. One cube is shorter than the cutoff."""
    corners = torch.cartesian_prod(*(torch.arange(count) for count in cubes))
    sites = (corners[:, None] + torch.tensor([[0, 0, 0], [0, 1, 1], [1, 0, 1], [1, 1, 0]]) / 2).flatten(0, 1)
    cube = CUBE_SIDE * (torch.eye(3) + STRAIN * torch.randn(3, 3))
    positions, cell = sites @ cube + JITTER * torch.randn_like(sites), torch.tensor(cubes)[:, None] * cube
    return Crystals(positions.to(device), cell[None].to(device), torch.zeros(len(sites), device=device).long())


def train(model: LearnedPotential, crystals: Sequence[Crystals], steps: int) -> list[float]:
    batches = [joined(crystals[start : start + BATCH]) for start in range(0, len(crystals), BATCH)]
    truths = [predict(lennard_jones, batch) for batch in batches]
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    losses = []
    for index in torch.randint(len(batches), (steps,)).tolist():
        found = predict(model, batches[index], create_graph=True)
        energy, force, stress = (ours - true for ours, true in zip(found, truths[index], strict=True))
        loss = (
            (energy / batches[index].batch.bincount()).square().mean() + force.square().mean() + stress.square().mean()
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    return losses


def simulate(model: LearnedPotential, crystal: Crystals, steps: int) -> Tensor:
    """The potential and total energy after each step: [steps, 2]."""
    dynamics = Dynamics(model.requires_grad_(False), crystal)
    step = captured(dynamics.step) if crystal.positions.is_cuda else dynamics.step
    history = []
    for _ in range(steps):
        step()
        history.append(dynamics.energies())
    return torch.stack(history).cpu()


def plot(losses: Sequence[float], energies: Tensor, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    training, dynamics = figure.subplots(1, 2)
    training.semilogy(losses)
    training.set(title="Training on energies, forces and stresses", xlabel="Step", ylabel="Mean squared error")
    dynamics.plot(energies.tolist(), label=["potential", "total"])
    dynamics.set(title="Dynamics with the learned potential", xlabel="Step", ylabel="Energy per atom")
    dynamics.legend()
    figure.savefig(path, dpi=120, format="png")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--side", type=int, default=2, help="a crystal has up to side^3 cubes of 4 atoms")
    parser.add_argument("--crystals", type=int, default=128, help="to train on")
    parser.add_argument("--training-steps", type=int, default=400, help=f"of {BATCH} crystals each")
    parser.add_argument("--dynamics-steps", type=int, default=500, help="of a crystal that training did not see")
    parser.add_argument("--seed", type=int, default=0, help="of the crystals and the weights")
    parser.add_argument("--plot", type=Path, default=Path("potential.png"), help="the picture to write")
    args = parser.parse_args(argv)
    if min(args.side, args.crystals, args.training_steps, args.dynamics_steps) < 1:
        parser.error("the sizes must be at least 1")
    if not args.plot.parent.is_dir() or args.plot.suffix.lower() != ".png":
        parser.error(f"--plot must name a .png file in a folder that exists, not {args.plot}")
    if not find_spec("matplotlib"):
        sys.exit("This example needs matplotlib: pip install -e '.[examples]'")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(args.seed)
    model = LearnedPotential().to(device)
    crystals = [draw_crystal(cubes, device) for cubes in torch.randint(1, args.side + 1, (args.crystals, 3)).tolist()]
    losses = train(model, crystals, args.training_steps)
    print(f"Training on {device}: loss {losses[0]:.3g} -> {losses[-1]:.3g}", flush=True)
    energies = simulate(model, draw_crystal([args.side] * 3, device), args.dynamics_steps)
    potential, total = (energies.amax(0) - energies.amin(0)).tolist()
    print(f"Dynamics: an atom's potential energy varies by {potential:.2g}, and its total energy by {total:.2g}")
    plot(losses, energies, args.plot)
    print(f"Wrote {args.plot}")


if __name__ == "__main__":
    main()
