from typing import Any

from torch import Tensor


def forward(x: Tensor, y: Tensor, bias: Tensor) -> Tensor:
    return x + y + bias


def derivative() -> tuple[float, float, float]:
    return 1.0, 1.0, 1.0


def native_backward(grad: Tensor, wanted: list[bool]) -> Any:
    return grad, grad, grad
