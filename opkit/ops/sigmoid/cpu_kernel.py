from typing import Any

import torch
from torch import Tensor


def forward(x: Tensor) -> Tensor:
    return torch.sigmoid(x)


def derivative(y: Tensor) -> Tensor:
    return y * (1 - y)


native_forward = forward


def native_backward(grad: Tensor, y: Tensor, wanted: list[bool]) -> Any:
    if y.dtype == torch.float16:  # in which torch rounds three times
        return NotImplemented
    return torch.ops.aten.sigmoid_backward.default(grad, y)
