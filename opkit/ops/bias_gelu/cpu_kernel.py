from typing import Any

from torch import Tensor

from opkit.kernels.native import is_narrow
from opkit.ops.gelu import cpu_kernel as gelu


def forward(x: Tensor, bias: Tensor, approximate: str) -> Tensor:
    return gelu.forward(x + bias, approximate)


def derivative(x: Tensor, bias: Tensor, approximate: str) -> tuple[Tensor, Tensor]:
    slope = gelu.derivative(x + bias, approximate)
    return slope, slope


def native_forward(x: Tensor, bias: Tensor, approximate: str) -> Any:
    if is_narrow(x) or is_narrow(bias):  # the sum must not be rounded
        return NotImplemented
    return gelu.native_forward(x + bias, approximate)


def native_backward(grad: Tensor, x: Tensor, bias: Tensor, approximate: str, wanted: list[bool]) -> Any:
    if is_narrow(grad):
        return NotImplemented
    grad_x = gelu.native_backward(grad, x + bias, approximate, wanted)
    return grad_x if grad_x is NotImplemented else (grad_x, grad_x)
