from typing import Any

import torch
from torch import Tensor


def forward(x: Tensor, nan: float, posinf: float, neginf: float) -> Tensor:
    # torch.nan_to_num would fix a symbolic number to its first value.
    return x.masked_fill(x == torch.inf, posinf).masked_fill(x == -torch.inf, neginf).masked_fill(x.isnan(), nan)


def derivative(x: Tensor, nan: float, posinf: float, neginf: float) -> Tensor:
    return x.isfinite().to(x.dtype)


def native_forward(x: Tensor, nan: float, posinf: float, neginf: float) -> Any:
    return torch.nan_to_num(x, nan, posinf, neginf)


def native_backward(grad: Tensor, x: Tensor, nan: float, posinf: float, neginf: float, wanted: list[bool]) -> Any:
    return (x - x).eq_(0).mul_(grad)
