from typing import Any

from torch import Tensor

from opkit.kernels.native import is_narrow, scaled_product


def forward(x: Tensor, y: Tensor) -> Tensor:
    return x / y


def derivative(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    return 1 / y, -(x / y) / y  # y * y could overflow


def native_forward(x: Tensor, y: Tensor) -> Any:
    if x.dtype.itemsize > y.dtype.itemsize:  # torch would round a 0-d dividend
        return NotImplemented
    return x / y


def native_backward(grad: Tensor, x: Tensor, y: Tensor, wanted: list[bool]) -> Any:
    if wanted[1] and is_narrow(grad):  # three roundings are too many
        return NotImplemented
    over_y = grad / y
    return over_y, scaled_product(-1, over_y, x / y) if wanted[1] else None
