from typing import Any

import torch
from torch import Tensor


def forward(x: Tensor) -> Tensor:
    return torch.abs(x)


def derivative(x: Tensor) -> Tensor:
    return torch.sign(x)


native_forward = forward


def native_backward(grad: Tensor, x: Tensor, wanted: list[bool]) -> Any:
    return x.sign().mul_(grad)
