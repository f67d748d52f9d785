from typing import Any

import torch
from torch import Tensor

from opkit.kernels.native import scaled_product


def forward(x: Tensor) -> Tensor:
    return torch.reciprocal(x)


def derivative(y: Tensor) -> Tensor:
    return -(y * y)


native_forward = forward


def native_backward(grad: Tensor, y: Tensor, wanted: list[bool]) -> Any:
    if grad.dtype == torch.float16:  # the slope could leave its narrow range
        return NotImplemented
    return scaled_product(-1, y, y).mul_(grad)
