from typing import Any

from torch import Tensor

from opkit.kernels.native import is_narrow


def forward(x: Tensor) -> Tensor:
    return x.sum(-1, keepdim=True)


def backward(grad_y: Tensor) -> Tensor:
    return grad_y


def native_forward(x: Tensor, dim: int) -> Any:
    if is_narrow(x) and x.numel() == x.shape[dim]:  # torch would round each thread's part of a lone row
        return NotImplemented
    return x.sum(dim)
