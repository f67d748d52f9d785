from functools import partial
from typing import Any

from torch import Tensor

from opkit.kernels.projections.formulas import as_operand, as_rows, plus


def _dropped(update: Tensor, noise: Tensor | None, p: float, scale: float) -> Tensor:
    return update if noise is None else (update * scale).where(noise.unsqueeze(-3) >= p, 0)


def forward(
    gate: Tensor,
    values: Tensor,
    weight: Tensor,
    bias: Any,
    residual: Any,
    noise: Any,
    p: float,
    scale: float,
    autocast: int,
) -> Tensor:
    rounded = partial(as_operand, autocast)
    product = rounded(as_rows(rounded(rounded(gate).sigmoid() * rounded(values))) @ rounded(weight).mT)
    return plus(_dropped(plus(product, bias).view(*gate.shape[:-1], weight.shape[0]), noise, p, scale), residual)


def backward(
    grad_out: Tensor, gate: Tensor, values: Tensor, weight: Tensor, noise: Any, p: float, scale: float, autocast: int
) -> tuple[Tensor | None, ...]:
    rounded = partial(as_operand, autocast)
    gate, values = rounded(gate), rounded(values)
    grad, opened = as_rows(rounded(_dropped(grad_out, noise, p, scale))), gate.sigmoid()
    grad_values = rounded(grad @ rounded(weight)).view(gate.shape) * opened
    grad_gate = grad_values * values * (1 - opened)
    return rounded(grad_gate), rounded(grad_values), grad.mT @ as_rows(rounded(opened * values)), grad, grad_out, None
