from typing import Any

import torch
from torch import Tensor


def forward(x: Tensor) -> Tensor:
    return torch.sigmoid(x)


def derivative(y: Tensor) -> Tensor:
    return y * (1 - y)


native_forward = forward


def native_backward(grad: Tensor, y: Tensor, wanted: list[bool]) -> Any:
    return torch.ops.aten.sigmoid_backward.default(grad, y)
