from typing import Any

import torch
from torch import Tensor

from opkit.core import may_round
from opkit.kernels.attention import flash
from opkit.ops.softmax.cpu_kernel import row_max


def _operand(tensor: Tensor) -> Tensor:
    """An input of a product. TF32 rounds those in fp32, and the others are taken as they are."""
    return may_round(tensor, to=lambda dtype: dtype if dtype == torch.float32 else torch.float64)


def logits(q: Tensor, k: Tensor, biases: tuple[Tensor | None, ...], scale: float) -> Tensor:
    total = _operand(q) @ _operand(k).mT * scale
    for bias in biases:
        total = total if bias is None else total + bias
    return total


def softmax(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The probabilities, the maximum, and the log of the sum apart from it. A row of -inf alone gives zeros."""
    top = row_max(logits)
    powers = (logits - top.masked_fill(top == -torch.inf, 0)).exp()
    total = powers.sum(-1, keepdim=True)
    return powers / total.masked_fill(total == 0, 1), top.squeeze(-1), total.detach().log().squeeze(-1)


def attend(logits: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    weights, top, log_total = softmax(logits)
    return may_round(weights) @ _operand(v), top, log_total


def logit_and_value_gradients(grad_out: Tensor, logits: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    weights, grad_out, v = softmax(logits)[0], _operand(grad_out), _operand(v)
    delta = (grad_out * may_round(may_round(weights) @ v)).sum(-1, keepdim=True)
    return weights * (grad_out @ v.mT - delta), may_round(weights).mT @ grad_out


def query_and_key_gradients(grad_logits: Tensor, q: Tensor, k: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    grad_logits = may_round(grad_logits)
    return grad_logits @ _operand(k) * scale, grad_logits.mT @ _operand(q) * scale


def forward(
    q: Tensor, k: Tensor, v: Tensor, bias_1: Tensor | None, bias_2: Tensor | None, scale: float, deterministic: int
) -> tuple[Tensor, ...]:
    return attend(logits(q, k, (bias_1, bias_2), scale), v)


def backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias_1: Tensor | None,
    bias_2: Tensor | None,
    out: Tensor,
    scale: float,
    deterministic: int,
) -> tuple[Tensor, ...]:
    grad_logits, grad_v = logit_and_value_gradients(grad_out, logits(q, k, (bias_1, bias_2), scale), v)
    grad_bias = may_round(grad_logits)  # a 16-bit kernel's total is that of rounded weights
    return *query_and_key_gradients(grad_logits, q, k, scale), grad_v, grad_bias, grad_bias


def native_forward(
    q: Tensor, k: Tensor, v: Tensor, bias_1: Tensor | None, bias_2: Tensor | None, scale: float, deterministic: int
) -> Any:
    return flash.forward(q, k, v, (bias_1, bias_2), scale)


def native_backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias_1: Tensor | None,
    bias_2: Tensor | None,
    out: Tensor,
    top: Tensor,
    log_total: Tensor,
    scale: float,
    deterministic: int,
    wanted: list[bool],
) -> Any:
    if any(wanted[3:]):  # torch's kernel gives a bias no gradient
        return NotImplemented
    return flash.backward(grad_out, q, k, v, (bias_1, bias_2), out, top + log_total, scale)
