"""Train a stack of pair blocks for some steps under each kernel switch, and compare time, memory and results."""

import argparse
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec

import torch
from torch import Tensor, nn

import opkit
from opkit.errors import MissingLibraryError
from opkit.suite.plain_pair import randomize

# The attention's kernel, and the multiplication's to go with it. The first is the one that the others are held to.
SWITCHES = {
    "torch": "torch",
    "opkit": "opkit",
    "triattention": "opkit",
    "cuequivariance": "cuequivariance",
    "deepspeed": "torch",
}
LIBRARIES = {"cuequivariance": "cuequivariance_torch", "deepspeed": "deepspeed"}
LEARNING_RATE, PADDED_SHARE = 1e-3, 0.1


@dataclass(frozen=True)
class Run:
    losses: list[float]
    first_gradient: Tensor  # of all parameters
    milliseconds: float  # of the median step after the first, which compiles
    peak_bytes: int | None


def train(attention: str, tokens: int, blocks: int, steps: int, device: str) -> Run:
    """Learn to denoise a padded pair representation. Every switch gets the same weights and data."""
    on_gpu = device == "cuda"
    torch.manual_seed(0)
    stack = nn.ModuleList(opkit.nn.PairBlock() for _ in range(blocks))
    randomize(stack)  # a fresh block is the identity, whatever its kernels do
    stack.to(device)
    optimizer = torch.optim.Adam(stack.parameters(), LEARNING_RATE, fused=on_gpu)
    clean, noise = torch.randn(2, 1, tokens, tokens, 128, device=device)
    noisy = (clean + noise).to(torch.bfloat16 if on_gpu else torch.float32)
    real = torch.arange(tokens, device=device) < tokens - int(PADDED_SHARE * tokens)
    mask = (real[:, None] & real)[None].float()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()

    losses, seconds = [], []
    for step in range(steps):
        start = time.perf_counter()
        optimizer.zero_grad()
        z = noisy
        with torch.autocast(device, torch.bfloat16, enabled=on_gpu):
            for block in stack:
                z = block(z, mask, triangle_attention=attention, triangle_multiplicative=SWITCHES[attention])
        loss = ((z - clean).square().mean(-1) * mask).sum() / mask.sum()
        loss.backward()
        if step == 0:
            gradient = torch.cat([p.grad.flatten() for p in stack.parameters() if p.grad is not None]).cpu()
        optimizer.step()
        losses.append(loss.item())  # which waits for the GPU
        seconds.append(time.perf_counter() - start)
    peak = torch.cuda.max_memory_allocated() if on_gpu else None
    return Run(losses, gradient, 1e3 * statistics.median(seconds[1:]), peak)


def reason_to_skip(attention: str, device: str) -> str | None:
    if attention not in LIBRARIES:
        return None
    if find_spec(LIBRARIES[attention]) is None:
        return f"{LIBRARIES[attention]} is not installed"
    return None if device == "cuda" else "it needs a GPU"


def describe(run: Run, reference: Run) -> str:
    memory = "-" if run.peak_bytes is None else f"{run.peak_bytes / 2**20:.0f}"
    loss_gap = max(abs(ours / theirs - 1) for ours, theirs in zip(run.losses, reference.losses, strict=True))
    gradient_gap = (run.first_gradient - reference.first_gradient).norm() / reference.first_gradient.norm()
    losses = f"{run.losses[0]:.3f} -> {run.losses[-1]:.3f}"
    return f"{run.milliseconds:9.1f}{memory:>10}{losses:>18}{loss_gap:10.1e}{gradient_gap:14.1e}"


def main(argv: Sequence[str] | None = None) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=384 if device == "cuda" else 24, help="default: %(default)s")
    parser.add_argument("--blocks", type=int, default=2, help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=8, help="default: %(default)s")
    args = parser.parse_args(argv)
    if args.tokens < 1 or args.blocks < 1 or args.steps < 2:
        parser.error("--tokens and --blocks must be at least 1, and --steps at least 2: the first is not timed")

    where = f"{torch.cuda.get_device_name()}, bf16 autocast" if device == "cuda" else "the CPU, fp32"
    print(f'{args.blocks} blocks of {args.tokens} tokens on {where}. Gaps are relative to "torch".')
    print(f"{'attention':16}{'multiplication':16}{'ms a step':>9}{'peak MiB':>10}{'loss':>18}  loss gap  gradient gap")
    runs: dict[str, Run] = {}
    for attention, multiplication in SWITCHES.items():
        if (reason := reason_to_skip(attention, device)) is None:
            try:
                runs[attention] = train(attention, args.tokens, args.blocks, args.steps, device)
            except MissingLibraryError as error:
                reason = str(error)
        outcome = f"skipped: {reason}" if reason else describe(runs[attention], runs["torch"])
        print(f"{attention:16}{multiplication:16}{outcome}", flush=True)


if __name__ == "__main__":
    main()
