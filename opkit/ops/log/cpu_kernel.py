from typing import Any

import torch
from torch import Tensor


def forward(x: Tensor) -> Tensor:
    return torch.log(x)


def derivative(x: Tensor) -> Tensor:
    return 1 / x


native_forward = forward


def native_backward(grad: Tensor, x: Tensor, wanted: list[bool]) -> Any:
    return grad / x
