from typing import Any

import torch
from torch import Tensor


def forward(x: Tensor) -> Tensor:
    return x * torch.sigmoid(x)


def derivative(x: Tensor) -> Tensor:
    s = torch.sigmoid(x)
    return s * (1 + x * (1 - s))


def native_forward(x: Tensor) -> Any:
    return torch.nn.functional.silu(x)


def native_backward(grad: Tensor, x: Tensor, wanted: list[bool]) -> Any:
    return torch.ops.aten.silu_backward.default(grad, x)
