from typing import Any

import torch
from torch import Tensor

from opkit.kernels.native import is_narrow, log_softmax_backward
from opkit.ops.softmax.cpu_kernel import row_max


def forward(x: Tensor) -> Tensor:
    shifted = x - row_max(x)
    return shifted - shifted.exp().sum(-1, keepdim=True).log()


def backward(grad_y: Tensor, y: Tensor) -> Tensor:
    return grad_y - y.exp() * grad_y.sum(-1, keepdim=True)


def native_forward(x: Tensor, dim: int) -> Any:
    return NotImplemented if is_narrow(x) else torch.log_softmax(x, dim)  # in 16 bits torch rounds the sum


def native_backward(grad: Tensor, y: Tensor, dim: int, wanted: list[bool]) -> Any:
    return log_softmax_backward(grad, y, dim, y.dtype)
