from typing import Any

import torch
from torch import Tensor

from opkit.kernels.native import softmax_backward


def row_max(x: Tensor) -> Tensor:
    """Subtracting it keeps exp finite and changes no result, so it takes no gradient."""
    return (x.amax(-1, keepdim=True) if x.shape[-1] else x.sum(-1, keepdim=True)).detach()


def forward(x: Tensor) -> Tensor:
    powers = (x - row_max(x)).exp()
    return powers / powers.sum(-1, keepdim=True)


def backward(grad_y: Tensor, y: Tensor) -> Tensor:
    return y * (grad_y - (grad_y * y).sum(-1, keepdim=True))


def native_forward(x: Tensor, dim: int) -> Any:
    return torch.softmax(x, dim)


def native_backward(grad: Tensor, y: Tensor, dim: int, wanted: list[bool]) -> Any:
    return softmax_backward(grad, y, dim, y.dtype)
