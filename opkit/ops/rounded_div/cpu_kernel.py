from typing import Any

import torch
from torch import Tensor


def forward(x: Tensor, y: Tensor, rounding_mode: str) -> Tensor:
    return torch.div(x, y, rounding_mode=rounding_mode)


def derivative(rounding_mode: str) -> tuple[float, float]:
    return 0.0, 0.0


def native_backward(grad: Tensor, rounding_mode: str, wanted: list[bool]) -> Any:
    return [torch.zeros_like(grad) if each else None for each in wanted]
