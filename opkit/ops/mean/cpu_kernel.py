from typing import Any

from torch import Tensor


def forward(x: Tensor) -> Tensor:
    return x.mean(-1, keepdim=True)


def backward(grad_y: Tensor, width: int) -> Tensor:
    return grad_y / width


def native_forward(x: Tensor, dim: int) -> Any:
    return x.mean(dim)
