from typing import Any

import torch
from torch import Tensor


def forward(x: Tensor) -> Tensor:
    return torch.sqrt(x)


def derivative(y: Tensor) -> Tensor:
    return 0.5 / y


native_forward = forward


def native_backward(grad: Tensor, y: Tensor, wanted: list[bool]) -> Any:
    return grad / (y + y)
