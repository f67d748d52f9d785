"""Train a small Pairformer of Protenix's as shipped and after `opkit.nn.patch`, and plot both losses.

    python -m benchmarks.train_pairformer --emulator --out docs/pictures/patched_training.png

The model sees half of the distances between the beads of a random chain, and predicts the others. Both runs start from
Protenix's own initial weights, and get the same chains. They have no dropout, for which a patched block would draw
other masks.
"""

import argparse
import copy
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import opkit
from benchmarks.hosts import load

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CHAINS, BEADS, WIDTH, BINS, BIN_WIDTH = 4, 12, 32, 16, 0.5


class DistanceModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.distances, self.offsets = nn.Embedding(BINS + 1, WIDTH), nn.Embedding(BEADS, WIDTH)
        stack = load("protenix.model.modules.pairformer").PairformerStack
        self.trunk = stack(n_blocks=2, c_z=WIDTH, c_s=0, dropout=0.0, hidden_scale_up=True)
        self.head = nn.Linear(WIDTH, BINS)

    def forward(self, bins: Tensor) -> Tensor:
        places = torch.arange(BEADS, device=bins.device)
        _, z = self.trunk(None, self.distances(bins) + self.offsets((places[:, None] - places).abs()), pair_mask=None)
        logits: Tensor = self.head(z + z.transpose(1, 2))
        return logits


def draw_chains() -> tuple[Tensor, Tensor]:
    """The bin of each distance, and which are hidden."""
    beads = F.normalize(torch.randn(CHAINS, BEADS, 3), dim=-1).cumsum(1)
    bins = (torch.cdist(beads, beads) / BIN_WIDTH).round().long().clamp(max=BINS - 1)
    hidden = (torch.rand(CHAINS, BEADS, BEADS) < 0.5).triu(1)
    return bins.to(DEVICE), (hidden | hidden.mT).to(DEVICE)


def train(model: nn.Module, steps: int) -> list[float]:
    torch.manual_seed(1)
    optimizer, losses = torch.optim.Adam(model.parameters(), 3e-3), []
    for _ in range(steps):
        bins, hidden = draw_chains()
        loss = F.cross_entropy(model(bins.masked_fill(hidden, BINS))[hidden], bins[hidden])
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        losses.append(loss.item())
    return losses


def train_both_ways(steps: int) -> tuple[list[float], list[float]]:
    torch.manual_seed(0)
    np.random.seed(0)  # Protenix draws its weights with SciPy
    shipped = DistanceModel().to(DEVICE)
    patched = copy.deepcopy(shipped)
    report = opkit.nn.patch(patched)
    if report.left:
        raise RuntimeError(f"the patched model would not run opkit's layers:\n{report}")
    return train(shipped, steps), train(patched, steps)


def plot(shipped: list[float], patched: list[float], place: str, path: Path) -> None:
    figure, (above, below) = plt.subplots(2, sharex=True, figsize=(7, 4.8), height_ratios=(2, 1), layout="constrained")
    above.plot(shipped, color="0.65", linewidth=3.5, label="as shipped")
    above.plot(patched, color="C0", linewidth=1, label=f"patched, on {place}")
    above.set(title="Protenix's Pairformer learns hidden distances, in fp32", ylabel="cross-entropy")
    above.legend(frameon=False)
    below.semilogy(np.abs(np.subtract(patched, shipped)), ".", markersize=4)
    below.set(xlabel="step", ylabel="difference, if any")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--emulator", action="store_true", help="run opkit's kernels on the emulator")
    parser.add_argument("--out", type=Path, default=Path("train_pairformer.png"))
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    if not args.out.parent.is_dir():
        parser.error(f"the folder {args.out.parent} does not exist")
    if args.emulator and DEVICE == "cuda":
        parser.error("--emulator runs on the CPU, so hide the GPU with CUDA_VISIBLE_DEVICES=")
    with opkit.backend("emulator" if args.emulator else "auto"):
        shipped, patched = train_both_ways(args.steps)
    place = torch.cuda.get_device_name() if DEVICE == "cuda" else "the emulator" if args.emulator else "the CPU"
    plot(shipped, patched, place, args.out)
    for label, losses in (("shipped", shipped), ("patched", patched)):
        print(f"{label}: the loss went from {losses[0]:.4f} to {np.mean(losses[-20:]):.4f}, over the last 20 steps")
    print(f"The largest difference was {np.abs(np.subtract(patched, shipped)).max():.1e}. The plot is {args.out}.")


if __name__ == "__main__":
    main()
