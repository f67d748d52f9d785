from typing import Any

import torch
from torch import Tensor

from opkit.kernels.native import all_finite


def forward(x: Tensor, weight: Tensor) -> Tensor:
    return torch.where(x > 0, 1, weight) * x  # with the product inside, x = inf would give weight a NaN gradient


def derivative(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return torch.where(x > 0, 1, weight), torch.where(x > 0, 0, x)


def native_forward(x: Tensor, weight: Tensor) -> Any:
    by_channel = weight.dim() == x.dim() > 1 and weight.numel() == weight.shape[1] == x.shape[1]
    if x.dtype != weight.dtype or weight.dim() > x.dim() or not (by_channel or weight.numel() == 1):
        return NotImplemented
    return torch.nn.functional.prelu(x, weight.flatten())


def native_backward(grad: Tensor, x: Tensor, weight: Tensor, wanted: list[bool]) -> Any:
    if not all(t.dtype == grad.dtype and all_finite(t) for t in (grad, x, weight) if t is not None):  # 0 * inf is NaN
        return NotImplemented
    above = torch.ops.aten.threshold_backward.default(grad, x, 0)
    below = grad - above
    grad_x = above.addcmul_(below, weight) if wanted[0] else None
    return grad_x, below.mul_(x) if wanted[1] else None
