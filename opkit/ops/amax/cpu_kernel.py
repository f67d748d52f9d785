from typing import Any

import torch
from torch import Tensor

from opkit.kernels.native import is_narrow


def forward(x: Tensor) -> Tensor:
    return x.amax(-1, keepdim=True)


def backward(grad_y: Tensor, x: Tensor, y: Tensor) -> Tensor:
    chosen = x == y
    return grad_y / chosen.sum(-1, keepdim=True) * chosen


def native_forward(x: Tensor, dim: int) -> Any:
    return x.amax(dim)


def native_backward(grad: Tensor, x: Tensor, y: Tensor, dim: int, wanted: list[bool]) -> Any:
    chosen = torch.eq(x, y.unsqueeze(dim), out=torch.empty_like(x))  # a boolean one would need casts
    count = chosen.sum(dim, keepdim=True)
    if is_narrow(x) and count.max() >= 256:  # bf16 cannot count further
        return NotImplemented
    return chosen.mul_((grad.unsqueeze(dim) / count).to(x.dtype))
