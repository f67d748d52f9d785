"""Attention by torch's fused CPU kernel, for the calls that it can take. It returns NotImplemented for the others."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opkit.kernels.native import all_finite, cpu_attention, cpu_attention_backward, cpu_multiplies_bf16, is_narrow

# In 16 bits the kernel rounds a gradient after each block of queries or keys, so its error grows with their number.
_LONGEST_NARROW = 4096
# It keeps the maximum and the log of the sum as one number. Beside a mask of -1e9, the second is lost.
_LARGEST_LOG_SUM = 1e3


def _folded(tensor: Tensor) -> Tensor:
    """With exactly one axis before the heads, and dense rows."""
    tensor = tensor.reshape(-1, *tensor.shape[-3:])
    return tensor if tensor.stride(-1) == 1 else tensor.clone(memory_format=torch.contiguous_format)


def _mask(q: Tensor, k: Tensor, v: Tensor, biases: Sequence[Tensor | None]) -> Any:
    """The kernel's one bias, None or NotImplemented. Summed or expanded, biases could be as large as the scores."""
    given = [bias[(None,) * (q.dim() - bias.dim())] for bias in biases if bias is not None]
    if q.shape[-1] != v.shape[-1] or len(given) > 1:
        return NotImplemented
    if not given:
        return None
    bias = given[0]
    if bias.shape[-1] != k.shape[-2] or bias.shape[:-3].numel() not in (1, q.shape[:-3].numel()):
        return NotImplemented
    return _folded(bias).contiguous()


def _suits_16_bits(q: Tensor, k: Tensor) -> bool:
    """For backward, which without products in bf16 is several times slower than in fp32."""
    return q.dtype == torch.bfloat16 and max(q.shape[-2], k.shape[-2]) <= _LONGEST_NARROW and cpu_multiplies_bf16()


def forward(q: Tensor, k: Tensor, v: Tensor, biases: Sequence[Tensor | None], scale: float) -> Any:
    """The kernel does not tell the maximum, so the first statistic is the whole log-sum-exp, and the second is 0."""
    if (mask := _mask(q, k, v, biases)) is NotImplemented:
        return NotImplemented
    out, log_sum = cpu_attention(_folded(q), _folded(k), _folded(v), attn_mask=mask, scale=scale)
    # A row of NaN can come out as a row of -inf does: as zeros, with the log-sum 0.
    if not (all_finite(out) and all_finite(log_sum) and log_sum.all()):
        return NotImplemented
    log_sum = log_sum.reshape(q.shape[:-1])
    return out if q.dim() == 4 else out.reshape(q.shape), log_sum, torch.zeros_like(log_sum)


def backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    biases: Sequence[Tensor | None],
    out: Tensor,
    log_sum: Tensor,
    scale: float,
) -> Any:
    if is_narrow(q) and not _suits_16_bits(q, k):
        return NotImplemented
    if not log_sum.abs().max() < _LARGEST_LOG_SUM or (mask := _mask(q, k, v, biases)) is NotImplemented:
        return NotImplemented
    tensors = [*map(_folded, (grad, q, k, v, out)), log_sum.reshape(-1, *q.shape[-3:-1])]
    found = cpu_attention_backward(*tensors, 0.0, False, attn_mask=mask, scale=scale)
    if not all(map(all_finite, found)):
        return NotImplemented
    return *(gradient.reshape(t.shape) for gradient, t in zip(found, (q, k, v), strict=True)), None, None
