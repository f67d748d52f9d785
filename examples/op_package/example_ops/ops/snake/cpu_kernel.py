import torch
from torch import Tensor


def forward(x: Tensor, frequency: float) -> Tensor:
    return x + torch.sin(frequency * x) ** 2 / frequency


def derivative(x: Tensor, frequency: float) -> Tensor:
    return 1 + 2 * torch.sin(frequency * x) * torch.cos(frequency * x)
