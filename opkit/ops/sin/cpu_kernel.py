from typing import Any

import torch
from torch import Tensor


def forward(x: Tensor) -> Tensor:
    return torch.sin(x)


def derivative(x: Tensor) -> Tensor:
    return torch.cos(x)


native_forward = forward


def native_backward(grad: Tensor, x: Tensor, wanted: list[bool]) -> Any:
    if grad.dtype == torch.float16:  # the slope could leave its narrow range
        return NotImplemented
    return x.cos().mul_(grad)
