import math
from typing import Any

import torch
from torch import Tensor

from opkit.kernels.native import all_finite

_SCALE, _CUBIC = math.sqrt(2 / math.pi), 0.044715

# Beyond this Phi is 0 or 1 even in fp64. Stopping here keeps x**3 finite, and so every derivative a number.
_FLAT = 40.0


def _phi(x: Tensor, approximate: str) -> Tensor:
    if approximate == "tanh":
        return 0.5 * (1 + torch.tanh(_SCALE * (x + _CUBIC * x**3)))
    return 0.5 * (1 + torch.erf(x * math.sqrt(0.5)))


def forward(x: Tensor, approximate: str) -> Tensor:
    return x * _phi(x.clamp(-_FLAT, _FLAT), approximate)


def derivative(x: Tensor, approximate: str) -> Tensor:
    x = x.clamp(-_FLAT, _FLAT)
    phi = _phi(x, approximate)
    if approximate == "tanh":
        return phi + x * phi * (1 - phi) * 2 * _SCALE * (1 + 3 * _CUBIC * x**2)
    return phi + x * torch.exp(-0.5 * x**2) / math.sqrt(2 * math.pi)


def native_forward(x: Tensor, approximate: str) -> Any:
    y = torch.nn.functional.gelu(x, approximate=approximate)
    return y if all_finite(y) else NotImplemented  # torch gives NaN for some huge values


def native_backward(grad: Tensor, x: Tensor, approximate: str, wanted: list[bool]) -> Any:
    grad_x = torch.ops.aten.gelu_backward.default(grad, x, approximate=approximate)
    return grad_x if all_finite(grad_x) else NotImplemented
