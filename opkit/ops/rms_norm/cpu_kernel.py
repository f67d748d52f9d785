from typing import Any

import torch
from torch import Tensor

from opkit.kernels.native import is_narrow


def forward(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    rstd = (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    return x * rstd * weight, rstd


def backward(grad_y: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    rstd = forward(x, weight, eps)[1]
    normed, grad = x * rstd, grad_y * weight
    return rstd * (grad - normed * (grad * normed).mean(-1, keepdim=True)), grad_y * normed


def native_forward(x: Tensor, weight: Tensor | None, eps: float, dim: int) -> Any:
    if is_narrow(x) or dim not in (-1, x.dim() - 1):
        return NotImplemented
    y = x * x
    rstd = y.mean(-1).add_(eps).rsqrt_()
    torch.mul(x, rstd.unsqueeze(-1), out=y)
    return y if weight is None else y.mul_(weight), rstd


def native_backward(
    grad_y: Tensor, x: Tensor, weight: Tensor | None, rstd: Tensor, eps: float, dim: int, wanted: list[bool]
) -> Any:
    if is_narrow(x) or dim not in (-1, x.dim() - 1):
        return NotImplemented
    rstd = rstd.unsqueeze(-1)
    normed, grad = x * rstd, grad_y if weight is None else grad_y * weight
    along = (grad * normed).mean(-1, keepdim=True)
    return torch.addcmul(grad, normed, along, value=-1).mul_(rstd), normed.mul_(grad_y) if wanted[1] else None
