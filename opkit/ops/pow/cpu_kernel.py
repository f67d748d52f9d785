from typing import Any

import torch
from torch import Tensor

from opkit.kernels.native import fits, is_narrow, scaled_product

# torch's pow would fix a symbol to its first value. To opkit's own tracer, a number is a tensor.
_SYMBOLS = (torch.SymFloat, torch.SymInt, Tensor)


def forward(x: Tensor, exponent: float) -> Tensor:
    return x ** (x.new_full((), exponent) if isinstance(exponent, _SYMBOLS) else exponent)


def derivative(x: Tensor, exponent: float) -> Tensor:
    if isinstance(exponent, _SYMBOLS):
        power = x.new_full((), exponent)
        return power * x ** (power - 1).where(power != 0, 0)
    return exponent * x ** (exponent - 1) if exponent != 0 else torch.zeros_like(x)


def _in_one_step(x: Tensor, exponent: float) -> bool:
    """In 16 bits torch rounds the exponent, and takes some powers in two steps. In fp16 its infinities differ."""
    return not is_narrow(x) or (x.dtype == torch.bfloat16 and fits(exponent, x) and exponent not in (3, -2))


def native_forward(x: Tensor, exponent: float) -> Any:
    return x**exponent if _in_one_step(x, exponent) or (x.dtype == torch.bfloat16 and exponent == 3) else NotImplemented


def native_backward(grad: Tensor, x: Tensor, exponent: float, wanted: list[bool]) -> Any:
    if exponent == 0 or not _in_one_step(x, exponent - 1):
        return NotImplemented
    return scaled_product(exponent, grad, x ** (exponent - 1))
