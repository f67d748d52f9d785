from typing import Any

import torch
from torch import Tensor

from opkit.core import compute_dtype
from opkit.ops.softmax.cpu_kernel import row_max


def forward(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    top = row_max(x)
    top = top.masked_fill(top.isinf(), 0)  # else inf - inf would make an infinite result NaN
    log_total = (x - top).exp().sum(-1, keepdim=True).log()
    return top + log_total, top, log_total


def backward(grad_y: Tensor, x: Tensor) -> Tensor:
    _, top, log_total = forward(x)
    return grad_y * (x - top - log_total).exp()


def _less(x: Tensor, top: Tensor) -> Tensor:
    """x - top in the dtype of top, as the only large tensor that a pass makes."""
    return x - top if x.dtype == top.dtype else x.to(top.dtype).sub_(top)


def native_forward(x: Tensor, dim: int) -> Any:
    top = x.amax(dim).to(compute_dtype(x.dtype)).nan_to_num_(torch.nan, 0, 0)
    log_total = _less(x, top.unsqueeze(dim)).exp_().sum(dim).log_()
    return top + log_total, top, log_total


def native_backward(grad: Tensor, x: Tensor, top: Tensor, log_total: Tensor, dim: int, wanted: list[bool]) -> Any:
    return _less(x, top.unsqueeze(dim)).sub_(log_total.unsqueeze(dim)).exp_().mul_(grad.unsqueeze(dim).to(top.dtype))
