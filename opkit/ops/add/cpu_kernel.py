from typing import Any

import torch
from torch import Tensor

from opkit.kernels.native import is_narrow


def forward(x: Tensor, y: Tensor, alpha: float) -> Tensor:
    return torch.add(x, y, alpha=alpha)


def derivative(alpha: float) -> tuple[float, float]:
    return 1.0, alpha


def native_forward(x: Tensor, y: Tensor, alpha: float) -> Any:
    if x.dtype != y.dtype or (is_narrow(x) and abs(alpha) != 1):  # torch would round a number, or alpha * y
        return NotImplemented
    return forward(x, y, alpha)


def native_backward(grad: Tensor, alpha: float, wanted: list[bool]) -> Any:
    if abs(alpha) == 1:
        return grad, grad if alpha == 1 or not wanted[1] else -grad
    return NotImplemented if is_narrow(grad) else (grad, grad * alpha)  # rounded terms must not be summed
