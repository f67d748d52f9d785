from typing import Any

import torch
from torch import Tensor

from opkit.core import SHARES_TIES


def _chosen(x: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, ...]:
    return (x >= low) & (x <= high), (x < low) & (low < high), (x > high) | (high < low)


def forward(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    if not SHARES_TIES:
        return torch.clamp(*torch.broadcast_tensors(x, low, high))  # its backward fails on some bounds of a higher rank
    # The op keeps its rule at the bounds, so this torch's clamp may give only the values.
    result = torch.clamp(x.detach(), low.detach(), high.detach())
    for operand, chosen in zip((x, low, high), _chosen(x, low, high), strict=True):
        result = operand.where(chosen, result)
    return torch.where(x.isnan() | low.isnan(), result + torch.nan, result)


def derivative(x: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, ...]:
    return tuple(mask.to(x.dtype) for mask in _chosen(x, low, high))


def native_forward(x: Tensor, low: Tensor, high: Tensor) -> Any:
    if x.dim() and low.dim() == high.dim() == 0:  # numbers are faster, and rounding them rounds the result alike
        return torch.clamp(x, low.to(x.dtype).item(), high.to(x.dtype).item())
    return torch.clamp(x, low, high) if x.dtype == low.dtype == high.dtype else NotImplemented


def native_backward(grad: Tensor, x: Tensor, low: Tensor, high: Tensor, wanted: list[bool]) -> Any:
    if not x.dtype == low.dtype == high.dtype:
        return NotImplemented
    x = x.expand_as(grad)
    return (
        grad.where((x >= low).logical_and_(x <= high), 0) if wanted[0] else None,
        grad.where((x < low).logical_and_(low < high), 0) if wanted[1] else None,
        grad.where((x > high).logical_or_(high < low), 0) if wanted[2] else None,
    )
