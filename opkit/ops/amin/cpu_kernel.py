from typing import Any

from torch import Tensor

from opkit.ops.amax import cpu_kernel as amax


def forward(x: Tensor) -> Tensor:
    return x.amin(-1, keepdim=True)


def backward(grad_y: Tensor, x: Tensor, y: Tensor) -> Tensor:
    chosen = x == y
    return grad_y / chosen.sum(-1, keepdim=True) * chosen


def native_forward(x: Tensor, dim: int) -> Any:
    return x.amin(dim)


native_backward = amax.native_backward
