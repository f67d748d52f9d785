from typing import Any

import torch
from torch import Tensor

from opkit.ops.add import cpu_kernel as add


def forward(x: Tensor, y: Tensor, alpha: float) -> Tensor:
    return torch.sub(x, y, alpha=alpha)


def derivative(alpha: float) -> tuple[float, float]:
    return 1.0, -alpha


def native_forward(x: Tensor, y: Tensor, alpha: float) -> Any:
    return add.native_forward(x, y, -alpha)


def native_backward(grad: Tensor, alpha: float, wanted: list[bool]) -> Any:
    return add.native_backward(grad, -alpha, wanted)
