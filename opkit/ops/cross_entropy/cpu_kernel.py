from typing import Any

import torch
from torch import Tensor

from opkit.errors import InputError
from opkit.ops.logsumexp import cpu_kernel as logsumexp


def forward(
    x: Tensor, target: Tensor, ignore_index: int, smoothing: float, smooths: bool
) -> tuple[Tensor, Tensor, Tensor]:
    counts = target != ignore_index
    _, top, log_total = logsumexp.forward(x)
    picked = x.gather(-1, target.where(counts, 0)) - top
    if smooths:
        picked = (1 - smoothing) * picked + smoothing * (x - top).mean(-1, keepdim=True)
    return (log_total - picked).where(counts, 0), top, log_total


def backward(
    grad_loss: Tensor, x: Tensor, target: Tensor, ignore_index: int, smoothing: float, smooths: bool
) -> Tensor:
    wanted = (torch.arange(x.shape[-1], device=x.device) == target).to(x.dtype)
    if smooths:
        wanted = (1 - smoothing) * wanted + smoothing / x.shape[-1]
    _, top, log_total = logsumexp.forward(x)
    return (grad_loss * ((x - top - log_total).exp() - wanted)).where(target != ignore_index, 0)


def native_forward(x: Tensor, target: Tensor, ignore_index: int, smoothing: float, smooths: bool, dim: int) -> Any:
    counts = target != ignore_index
    if (outside := target[counts & ((target < 0) | (target >= x.shape[dim]))]).numel():
        raise InputError(f"cross_entropy: the target {int(outside[0])} is outside the {x.shape[dim]} classes")
    if smooths:
        return NotImplemented
    _, top, log_total = logsumexp.native_forward(x, dim)
    picked = x.gather(dim, target.where(counts, 0).unsqueeze(dim)).squeeze(dim) - top
    return (log_total - picked).where(counts, 0), top, log_total
