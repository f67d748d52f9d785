from typing import Any

import torch
from torch import Tensor


def forward(x: Tensor) -> Tensor:
    return torch.tanh(x)


def derivative(y: Tensor) -> Tensor:
    return 1 - y * y


native_forward = forward


def native_backward(grad: Tensor, y: Tensor, wanted: list[bool]) -> Any:
    return torch.ops.aten.tanh_backward.default(grad, y)
