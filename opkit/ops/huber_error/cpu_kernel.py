from typing import Any

import torch
from torch import Tensor

from opkit.kernels.native import fits, is_narrow


def forward(x: Tensor, y: Tensor, delta: float) -> Tensor:
    error = x - y
    slope = error.clamp(-delta, delta)
    return slope * error - 0.5 * slope * slope


def derivative(x: Tensor, y: Tensor, delta: float) -> tuple[Tensor, Tensor]:
    slope = (x - y).clamp(-delta, delta)
    return slope, -slope


def native_forward(x: Tensor, y: Tensor, delta: float) -> Any:
    if is_narrow(x) or is_narrow(y) or not delta > 0:  # in 16 bits torch rounds each step
        return NotImplemented
    return torch.ops.aten.huber_loss.default(*torch.broadcast_tensors(x, y), 0, delta)


def native_backward(grad: Tensor, x: Tensor, y: Tensor, delta: float, wanted: list[bool]) -> Any:
    if x.dtype != y.dtype or x.dtype == torch.float16 or not fits(delta, x):
        return NotImplemented
    grad_x = (x - y).clamp_(-delta, delta).mul_(grad)
    return grad_x, -grad_x if wanted[1] else None
