"""NNPOps' `getNeighborPairs`, and the `passMessages` that was proposed for it. Their conventions are opkit's own.

TorchScript cannot compile opkit's functions, so a scripted caller gets the operators beneath them. It also has no
defaults for keyword-only arguments.
"""

import math

import torch
from torch import Tensor

from opkit import neighbor_pairs, pass_messages

__all__ = ["getNeighborPairs", "passMessages"]


def getNeighborPairs(
    positions: Tensor,
    cutoff: float,
    max_num_pairs: int = -1,
    box_vectors: Tensor | None = None,
    check_errors: bool = False,
    batch: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`opkit.neighbor_pairs`, in a form that `torch.jit.script` takes."""
    if not torch.jit.is_scripting():  # type: ignore[attr-defined]
        return neighbor_pairs(positions, cutoff, max_num_pairs, box_vectors, check_errors, batch=batch)
    if not (cutoff > 0 and cutoff < math.inf):
        raise ValueError(f"getNeighborPairs: cutoff must be positive and finite, not {cutoff}")
    if max_num_pairs < 1 and max_num_pairs != -1:
        raise ValueError(f"getNeighborPairs: max_num_pairs must be positive or -1, not {max_num_pairs}")
    neighbors, deltas, distances, count = torch.ops.opkit.neighbor_pairs(
        positions, box_vectors, batch, cutoff, max(max_num_pairs, 0), int(max_num_pairs == -1), int(check_errors)
    )
    return neighbors, deltas, distances, count


def passMessages(neighbors: Tensor, messages: Tensor, states: Tensor, directed: bool = False) -> Tensor:
    """`opkit.pass_messages`, in a form that `torch.jit.script` takes."""
    if not torch.jit.is_scripting():  # type: ignore[attr-defined]
        return pass_messages(neighbors, messages, states, directed=directed)
    out: Tensor = torch.ops.opkit.pass_messages(neighbors, messages, states, int(directed))
    return out
