from typing import Any

import torch
from torch import Tensor


def forward(x: Tensor) -> Tensor:
    return torch.relu(x)


def derivative(y: Tensor) -> Tensor:
    return torch.ones_like(y).masked_fill(y <= 0, 0)


native_forward = forward


def native_backward(grad: Tensor, y: Tensor, wanted: list[bool]) -> Any:
    return torch.ops.aten.threshold_backward.default(grad, y, 0)
