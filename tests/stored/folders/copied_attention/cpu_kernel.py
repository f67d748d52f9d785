from torch import Tensor

from opkit.core import may_round
from opkit.ops.attention_core import cpu_kernel as attention


def _masked(logits: Tensor, mask: Tensor | None, value: float) -> Tensor:
    return logits if mask is None else logits.masked_fill(~mask, value)


def forward(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor | None, scale: float) -> tuple[Tensor, ...]:
    return attention.attend(_masked(attention.logits(q, k, (bias,), scale), mask, -1e9), v)


def backward(
    grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor | None, out: Tensor, scale: float
) -> tuple[Tensor | None, ...]:
    logits = _masked(attention.logits(q, k, (bias,), scale), mask, -1e9)
    grad_logits, grad_v = attention.logit_and_value_gradients(grad_out, logits, v)
    grad_logits = _masked(grad_logits, mask, 0)
    return *attention.query_and_key_gradients(grad_logits, q, k, scale), grad_v, may_round(grad_logits), None
