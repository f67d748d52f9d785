"""Train a small character model with opkit's parts and with plain torch's, from one seed, and plot both losses."""

import argparse
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import opkit
from opkit.suite.plain_gpt import PlainGPTBlock

DOCS = Path(__file__).resolve().parent.parent / "docs"
WIDTH, HEADS, LAYERS, CONTEXT, BATCH = 64, 4, 2, 64, 16
DROPOUT, LEARNING_RATE = 0.1, 3e-3


class Parts(NamedTuple):
    block: Callable[..., nn.Module]
    rope: Callable[[Tensor, Tensor, Tensor], Tensor]
    loss: Callable[[Tensor, Tensor], Tensor]
    optimizer: Callable[..., torch.optim.Optimizer]


def plain_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat((a * cos - b * sin, b * cos + a * sin), -1)


PLAIN = Parts(PlainGPTBlock, plain_rope, F.cross_entropy, torch.optim.AdamW)
OPKIT = Parts(opkit.nn.GPTBlock, opkit.rope, opkit.cross_entropy, opkit.optim.AdamW)


class CharacterModel(nn.Module):
    """A character's embedding is turned by its position."""

    angles: Tensor

    def __init__(self, vocabulary: int, parts: Parts) -> None:
        super().__init__()
        self.characters, self.rope = nn.Embedding(vocabulary, WIDTH), parts.rope
        self.register_buffer("angles", torch.arange(CONTEXT)[:, None] * torch.logspace(0, -4, WIDTH // 2))
        self.blocks = nn.Sequential(*(parts.block(WIDTH, HEADS, DROPOUT, DROPOUT, CONTEXT) for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, vocabulary))

    def forward(self, tokens: Tensor) -> Tensor:
        turned = self.rope(self.characters(tokens), self.angles.cos(), self.angles.sin())
        logits: Tensor = self.head(self.blocks(turned))
        return logits


def train(parts: Parts, text: str, steps: int, device: str, seed: int = 0) -> Iterator[float]:
    """The loss of each step. The seed decides the weights, the batches and what is dropped."""
    codes = {character: code for code, character in enumerate(sorted(set(text)))}
    windows = torch.tensor([codes[character] for character in text], device=device).unfold(0, CONTEXT + 1, 1)
    torch.manual_seed(seed)
    model = CharacterModel(len(codes), parts).to(device)
    optimizer = parts.optimizer(model.parameters(), LEARNING_RATE)
    for _ in range(steps):
        batch = windows[torch.randint(len(windows), (BATCH,), device=device)]
        loss = parts.loss(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


def plot(curves: Mapping[str, Sequence[float]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots(subplot_kw={"title": title, "xlabel": "Step", "ylabel": "Loss (nats per character)"})
    # The curves coincide, so the first is drawn wide enough to show around the second.
    styles = ("lightskyblue", 4.0), ("black", 0.8)
    for (name, losses), (color, width) in zip(curves.items(), styles, strict=True):
        axes.plot(range(1, len(losses) + 1), losses, label=name, color=color, linewidth=width)
    axes.legend()
    figure.savefig(path, dpi=120)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="a UTF-8 text file (default: opkit's docs)")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default=Path("train_gpt.png"), help="default: %(default)s")
    args = parser.parse_args(argv)
    if not (find_spec("matplotlib") and find_spec("rich")):
        sys.exit("This example needs matplotlib and rich: pip install -e '.[examples]'")
    from matplotlib.backend_bases import FigureCanvasBase
    from rich.progress import track

    files = [args.text] if args.text else sorted(DOCS.glob("*.md"))
    try:
        text = "\n".join(file.read_text(encoding="utf-8") for file in files)
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read the text: {error}")
    if len(text) <= CONTEXT:
        parser.error(f"the text has {len(text)} characters, and needs more than {CONTEXT}")
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    if not args.plot.parent.is_dir() or args.plot.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        parser.error(f"--plot must name a picture, such as loss.png, in a folder that exists, not {args.plot}")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    curves = {
        name: list(track(train(parts, text, args.steps, device, args.seed), f"{name:11}", total=args.steps))
        for name, parts in {"plain torch": PLAIN, "opkit": OPKIT}.items()
    }
    for name, losses in curves.items():
        print(f"{name}: loss {losses[0]:.4f} -> {losses[-1]:.4f}")
    gap = max(abs(a - b) for a, b in zip(*curves.values(), strict=True))
    plot(curves, f"Character model on {device}: the losses differ by at most {gap:.1e}", args.plot)
    print(f"The losses differ by at most {gap:.1e}. Wrote {args.plot}")


if __name__ == "__main__":
    main()
