import math
from typing import Any

import torch
from torch import Tensor

from opkit.kernels.native import is_narrow

# torch adds the rows' parts of a parameter's gradient one by one, so its error grows with their number.
_MOST_ROWS = 8192


def normalized(x: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    mean = x.mean(-1, keepdim=True)
    mean = mean + (x - mean).mean(-1, keepdim=True)  # takes out the rounding error, so a constant row gives 0
    rstd = ((x - mean).square().mean(-1, keepdim=True) + eps).rsqrt()
    return (x - mean) * rstd, mean, rstd


def forward(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    normed, mean, rstd = normalized(x, eps)
    return normed * weight + bias, mean, rstd


def backward(grad_y: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    normed, _, rstd = normalized(x, eps)
    grad = grad_y * weight
    grad_x = rstd * (grad - grad.mean(-1, keepdim=True) - normed * (grad * normed).mean(-1, keepdim=True))
    return grad_x, grad_y * normed, grad_y


def _suits_torch(mean: Tensor, rstd: Tensor) -> bool:
    """torch's kernels lose digits where the mean dwarfs the spread, and take the cube of rstd. A NaN fails too."""
    least, most = rstd.aminmax()
    return 1e-9 < least.item() <= most.item() < 1e9 and (mean * rstd).abs_().max().item() < 4


def native_forward(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, dim: int) -> Any:
    if dim not in (-1, x.dim() - 1):
        return NotImplemented
    if is_narrow(x):  # parameters in fp32 ask torch for statistics in fp32
        weight = torch.ones(x.shape[-1], dtype=torch.float32, device=x.device) if weight is None else weight.float()
        bias = None if bias is None else bias.float()
    y, mean, rstd = torch.native_layer_norm(x, x.shape[-1:], weight, bias, eps)
    return (y, mean.squeeze(-1), rstd.squeeze(-1)) if _suits_torch(mean, rstd) else NotImplemented


def native_backward(
    grad: Tensor, x: Tensor, weight: Tensor | None, mean: Tensor, rstd: Tensor, eps: float, dim: int, wanted: list[bool]
) -> Any:
    # In 16 bits, torch sums the parameters' gradients in 16 bits.
    if dim not in (-1, x.dim() - 1) or (is_narrow(x) and any(wanted[1:])) or not _suits_torch(mean, rstd):
        return NotImplemented
    width = x.shape[-1]
    weight = rstd.new_ones(width) if weight is None else weight.to(rstd.dtype)
    if not math.isfinite(weight.sum().item()):  # torch's order of sums gives NaN where the formula gives infinity
        return NotImplemented

    def gradients(grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor) -> Any:
        return torch.ops.aten.native_layer_norm_backward.default(grad, x, [width], mean, rstd, weight, weight, wanted)

    if not any(wanted[1:]) or rstd.numel() <= _MOST_ROWS:
        found = gradients(grad, x, mean, rstd)
    else:
        blocks = [t.reshape(rstd.numel(), -1).split(_MOST_ROWS) for t in (grad, x, mean, rstd)]
        grad_x, *parameters = zip(*map(gradients, *blocks), strict=True)
        found = [torch.cat(grad_x).view(x.shape) if wanted[0] else None]
        found += [torch.stack(parts) if each else None for parts, each in zip(parameters, wanted[1:], strict=True)]
    return found
