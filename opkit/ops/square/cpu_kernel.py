from typing import Any

import torch
from torch import Tensor

from opkit.kernels.native import scaled_product


def forward(x: Tensor) -> Tensor:
    return torch.square(x)


def derivative(x: Tensor) -> Tensor:
    return 2 * x


native_forward = forward


def native_backward(grad: Tensor, x: Tensor, wanted: list[bool]) -> Any:
    return scaled_product(2, grad, x)
