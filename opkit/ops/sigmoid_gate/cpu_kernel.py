import torch
from torch import Tensor


def forward(gate: Tensor, x: Tensor) -> Tensor:
    return torch.sigmoid(gate) * x


def derivative(gate: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    share = torch.sigmoid(gate)
    return share * (1 - share) * x, share
