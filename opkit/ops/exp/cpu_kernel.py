from typing import Any

import torch
from torch import Tensor


def forward(x: Tensor) -> Tensor:
    return torch.exp(x)


def derivative(y: Tensor) -> Tensor:
    return y


native_forward = forward


def native_backward(grad: Tensor, y: Tensor, wanted: list[bool]) -> Any:
    return grad * y
