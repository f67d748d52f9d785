import torch
from torch import Tensor


def forward(x: Tensor, limit: float) -> Tensor:
    return limit * torch.tanh(x / limit)


def derivative(x: Tensor, limit: float) -> Tensor:
    return 1 - torch.tanh(x / limit) ** 2
