from typing import Any

import torch
from torch import Tensor

from opkit.kernels.native import is_narrow


def forward(x: Tensor, correction: float) -> tuple[Tensor, Tensor]:
    mean = x.mean(-1, keepdim=True)
    return (x - mean).square().sum(-1, keepdim=True) / torch.sym_max(x.shape[-1] - correction, 0), mean


def backward(grad_y: Tensor, x: Tensor, correction: float) -> Tensor:
    count: float = torch.sym_max(x.shape[-1] - correction, 0)
    return 2 * grad_y / count * (x - x.mean(-1, keepdim=True))


def native_forward(x: Tensor, correction: float, dim: int) -> Any:
    if is_narrow(x):
        return NotImplemented
    mean = x.mean(dim)
    return (x - mean.unsqueeze(dim)).square_().sum(dim) / max(x.shape[dim] - correction, 0), mean


def native_backward(grad: Tensor, x: Tensor, mean: Tensor, correction: float, dim: int, wanted: list[bool]) -> Any:
    scale = 2 * grad.to(mean.dtype) / max(x.shape[dim] - correction, 0)
    return x.to(mean.dtype, copy=True).sub_(mean.unsqueeze(dim)).mul_(scale.unsqueeze(dim))
