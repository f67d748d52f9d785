from typing import Any

from torch import Tensor

from opkit.core import rounded
from opkit.kernels.native import is_narrow
from opkit.ops.layer_norm import cpu_kernel as layer_norm


def forward(x: Tensor, y: Tensor, bias: Tensor, weight: Tensor, norm_bias: Tensor, eps: float) -> tuple[Tensor, ...]:
    r = rounded(x + y + bias)
    return r, *layer_norm.forward(r, weight, norm_bias, eps)


def backward(grad_r: Tensor, grad_normed: Tensor, r: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, ...]:
    through_norm, grad_weight, grad_norm_bias = layer_norm.backward(grad_normed, r, weight, eps)
    grad = grad_r + through_norm
    return grad, grad, grad, grad_weight, grad_norm_bias


def native_forward(
    x: Tensor, y: Tensor, bias: Tensor, weight: Tensor | None, norm_bias: Tensor | None, eps: float, dim: int
) -> Any:
    if is_narrow(x) or dim not in (-1, x.dim() - 1):
        return NotImplemented
    r = rounded((x + y).add_(bias))
    found = layer_norm.native_forward(r, weight, norm_bias, eps, dim)
    return found if found is NotImplemented else (r, *found)


def native_backward(
    grad_r: Tensor | None,
    grad_normed: Tensor | None,
    r: Tensor,
    weight: Tensor | None,
    mean: Tensor,
    rstd: Tensor,
    eps: float,
    dim: int,
    wanted: list[bool],
) -> Any:
    if is_narrow(r) or grad_normed is None:
        return NotImplemented
    found = layer_norm.native_backward(grad_normed, r, weight, mean, rstd, eps, dim, [True, *wanted[3:]])
    if found is NotImplemented:
        return found
    grad = found[0] if grad_r is None else found[0].add_(grad_r)
    return grad, grad, grad, *found[1:]
