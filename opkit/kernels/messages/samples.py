"""Pairs for the benchmark rows of ops on messages."""

import torch
from torch import Tensor

PAIRS, ATOMS = 1_600_000, 50_000


def random_pairs(device: torch.device, shuffled: bool = False, pairs: int = PAIRS, atoms: int = ATOMS) -> Tensor:
    first, second = torch.randint(atoms, (2, pairs), dtype=torch.int32, device=device)
    return torch.stack([first if shuffled else first.sort().values, second])
