import torch
from torch import Tensor

from opkit.core import may_round
from opkit.ops.gelu import cpu_kernel as gelu


def forward(x: Tensor, bias: Tensor | None, activation: str, side: str) -> Tensor:
    value = x if bias is None else x + bias
    if activation == "gelu_tanh":
        # In fp64, because this op's formula is its own truth: 1 + tanh cancels in fp32. Near a tie, a kernel's last
        # place decides which way the high part rounds.
        value = may_round(gelu.forward(value.double(), "tanh").to(value.dtype))
    high = value.bfloat16().to(value.dtype)
    low = value - high
    return torch.stack((high, high, low) if side == "left" else (high, low, high), -2)


def backward(grad_parts: Tensor, x: Tensor, bias: Tensor | None, activation: str, side: str) -> tuple[Tensor, Tensor]:
    # As in torch, rounding has the slope 1, so the low part has none.
    first, second, third = grad_parts.unbind(-2)
    grad = first.to(x.dtype) + (second if side == "left" else third)
    if activation == "gelu_tanh":
        grad = grad * gelu.derivative((x if bias is None else x + bias).double(), "tanh").to(x.dtype)
    return grad, grad
