from typing import Any

import torch
from torch import Tensor


def forward(x: Tensor, negative_slope: float) -> Tensor:
    return torch.where(x > 0, x, x * negative_slope)


def derivative(x: Tensor, negative_slope: float) -> Tensor:
    return torch.where(x > 0, torch.ones_like(x), negative_slope)


def native_forward(x: Tensor, negative_slope: float) -> Any:
    return torch.nn.functional.leaky_relu(x, negative_slope)


def native_backward(grad: Tensor, x: Tensor, negative_slope: float, wanted: list[bool]) -> Any:
    return torch.ops.aten.leaky_relu_backward.default(grad, x, negative_slope, False)
