from typing import Any

from torch import Tensor


def forward(x: Tensor, y: Tensor) -> Tensor:
    return x * y


def derivative(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    return y, x


def native_forward(x: Tensor, y: Tensor) -> Any:
    # torch keeps the precision of a 0-d operand only in the second place.
    return x * y if y.dim() == 0 else y * x


def native_backward(grad: Tensor, x: Tensor, y: Tensor, wanted: list[bool]) -> Any:
    return grad * y if wanted[0] else None, grad * x if wanted[1] else None
