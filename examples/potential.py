"""Train a message-passing potential on Lennard-Jones clusters, run dynamics with it, and plot loss and energy."""

import argparse
import math
import sys
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn

import opkit

# Lengths, energies and masses are in Lennard-Jones units.
CUTOFF, SPACING, TEMPERATURE, TIME_STEP = 2.5, 1.1, 0.2, 0.005
FEATURES, GAUSSIANS, LAYERS = 48, 24, 2
BATCH, LEARNING_RATE = 8, 1e-2

Potential = Callable[[Tensor], Tensor]  # from positions [clusters, atoms, 3] to energies [clusters]


def fade(distances: Tensor) -> Tensor:
    """Falls smoothly to 0 at the cutoff, so that the energy does not jump when a pair crosses it."""
    return (1 - (distances / CUTOFF) ** 6).clamp(min=0).square()


def lennard_jones(positions: Tensor) -> Tensor:
    first, second = torch.tril_indices(positions.shape[1], positions.shape[1], -1, device=positions.device)
    distances = (positions[:, first] - positions[:, second]).norm(dim=-1)
    energies: Tensor = 4 * (distances**-12 - distances**-6) * fade(distances)
    return energies.sum(1)


class LearnedPotential(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Parameter(torch.randn(FEATURES) / 2)
        self.filters = nn.ModuleList(nn.Linear(GAUSSIANS, FEATURES, bias=False) for _ in range(LAYERS))
        self.updates = nn.ModuleList(nn.Sequential(nn.Linear(FEATURES, FEATURES), nn.SiLU()) for _ in range(LAYERS))
        self.readout = nn.Linear(FEATURES, 1)

    def forward(self, positions: Tensor) -> Tensor:
        clusters, atoms, _ = positions.shape
        cluster_of = torch.arange(clusters * atoms, device=positions.device) // atoms
        room = clusters * math.comb(atoms, 2)
        neighbors, _, distances, _ = opkit.neighbor_pairs(positions.flatten(0, 1), CUTOFF, room, batch=cluster_of)
        # Masking after the filters would be too late: their weights' gradients would get 0 x NaN from the padding.
        distances = distances.masked_fill(neighbors[0] < 0, CUTOFF).unsqueeze(1)
        centres = torch.linspace(0.6, CUTOFF, GAUSSIANS, device=positions.device)
        basis = torch.exp(-((8 * (distances - centres)) ** 2)) * fade(distances)

        states = self.embedding.expand(clusters * atoms, FEATURES)
        for radial_filter, update in zip(self.filters, self.updates, strict=True):
            messages = radial_filter(basis) * opkit.gather_messages(neighbors, states)
            states = update(opkit.pass_messages(neighbors, messages, states))
        energies: Tensor = self.readout(states)
        return energies.view(clusters, atoms).sum(1)


def energies_and_forces(potential: Potential, positions: Tensor, create_graph: bool = False) -> tuple[Tensor, Tensor]:
    positions = positions.detach().requires_grad_()
    energies = potential(positions)
    (gradient,) = torch.autograd.grad(energies.sum(), positions, create_graph=create_graph)
    return energies if create_graph else energies.detach(), -gradient


class Dynamics:
    """Velocity Verlet. A step changes its tensors in place, so a CUDA graph of it can be replayed."""

    def __init__(self, potential: Potential, positions: Tensor) -> None:
        self.potential, self.positions = potential, positions.clone()
        self.velocities = math.sqrt(TEMPERATURE) * torch.randn_like(positions)
        self.potential_energies, self.forces = energies_and_forces(potential, positions)

    def step(self) -> None:
        self.velocities.add_(self.forces, alpha=TIME_STEP / 2)
        self.positions.add_(self.velocities, alpha=TIME_STEP)
        energies, forces = energies_and_forces(self.potential, self.positions)
        self.potential_energies.copy_(energies)
        self.forces.copy_(forces)
        self.velocities.add_(self.forces, alpha=TIME_STEP / 2)

    def energies(self) -> Tensor:
        """Potential and total, for one atom."""
        potential = self.potential_energies.sum()
        return torch.stack([potential, potential + self.velocities.square().sum() / 2]) / self.positions[..., 0].numel()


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


def draw_clusters(count: int, side: int, device: str) -> Tensor:
    """Cubes of atoms, after they have collapsed and warmed under the true forces."""
    line = SPACING * torch.arange(side, device=device)
    dynamics = Dynamics(lennard_jones, torch.cartesian_prod(line, line, line).expand(count, -1, -1))
    for _ in range(300):
        dynamics.step()
    return dynamics.positions


def train(model: LearnedPotential, clusters: Tensor, steps: int) -> list[float]:
    true_energies, true_forces = energies_and_forces(lennard_jones, clusters)
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    losses = []
    for _ in range(steps):
        chosen = torch.randint(len(clusters), (BATCH,), device=clusters.device)
        energies, forces = energies_and_forces(model, clusters[chosen], create_graph=True)
        energy_errors = (energies - true_energies[chosen]) / clusters.shape[1]
        loss = energy_errors.square().mean() + (forces - true_forces[chosen]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    return losses


def simulate(model: LearnedPotential, positions: Tensor, steps: int) -> Tensor:
    """The potential and total energy after each step: [steps, 2]."""
    dynamics = Dynamics(model.requires_grad_(False), positions)
    step = captured(dynamics.step) if positions.is_cuda else dynamics.step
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
    training.set(title="Training on energies and forces", xlabel="Step", ylabel="Mean squared error")
    dynamics.plot(energies.tolist(), label=["potential", "total"])
    dynamics.set(title="Dynamics with the learned potential", xlabel="Step", ylabel="Energy per atom")
    dynamics.legend()
    figure.savefig(path, dpi=120, format="png")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--side", type=int, default=3, help="a cluster has side^3 atoms")
    parser.add_argument("--clusters", type=int, default=128, help="to train on")
    parser.add_argument("--training-steps", type=int, default=400, help=f"of {BATCH} clusters each")
    parser.add_argument("--dynamics-steps", type=int, default=500, help="of a cluster that training did not see")
    parser.add_argument("--seed", type=int, default=0, help="of the clusters and the weights")
    parser.add_argument("--plot", type=Path, default=Path("potential.png"), help="the picture to write")
    args = parser.parse_args(argv)
    if args.side < 2 or min(args.clusters, args.training_steps, args.dynamics_steps) < 1:
        parser.error("--side must be at least 2, and the other sizes at least 1")
    if not args.plot.parent.is_dir() or args.plot.suffix.lower() != ".png":
        parser.error(f"--plot must name a .png file in a folder that exists, not {args.plot}")
    if not find_spec("matplotlib"):
        sys.exit("This example needs matplotlib: pip install -e '.[examples]'")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(args.seed)
    model = LearnedPotential().to(device)
    clusters = draw_clusters(args.clusters + 1, args.side, device)
    losses = train(model, clusters[1:], args.training_steps)
    print(f"Training on {device}: loss {losses[0]:.3g} -> {losses[-1]:.3g}", flush=True)
    energies = simulate(model, clusters[:1], args.dynamics_steps)
    potential, total = (energies.amax(0) - energies.amin(0)).tolist()
    print(f"Dynamics: an atom's potential energy varies by {potential:.2g}, and its total energy by {total:.2g}")
    plot(losses, energies, args.plot)
    print(f"Wrote {args.plot}")


if __name__ == "__main__":
    main()
