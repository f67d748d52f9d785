from typing import Any

from torch import Tensor


def forward(x: Tensor) -> Tensor:
    return -x


def derivative() -> float:
    return -1.0


native_forward = forward


def native_backward(grad: Tensor, wanted: list[bool]) -> Any:
    return -grad
