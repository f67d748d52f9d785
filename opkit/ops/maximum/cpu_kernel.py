from typing import Any

import torch
from torch import Tensor


def forward(x: Tensor, y: Tensor) -> Tensor:
    return torch.maximum(x, y)


def derivative(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    share = 1 - 0.5 * (x == y).to(x.dtype)
    return share.masked_fill(x < y, 0), share.masked_fill(x > y, 0)


def native_forward(x: Tensor, y: Tensor) -> Any:
    if x.dtype != y.dtype:
        return NotImplemented
    return forward(x, y)


def native_backward(grad: Tensor, x: Tensor, y: Tensor, wanted: list[bool]) -> Any:
    if x.dtype != y.dtype:
        return NotImplemented
    shared = torch.where(x == y, grad / 2, grad)
    return shared.masked_fill(x < y, 0) if wanted[0] else None, shared.masked_fill_(x > y, 0) if wanted[1] else None
