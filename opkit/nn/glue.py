"""The steps between a layer's products, each as one generated kernel that writes the dtype which is read next."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opkit import layer_norm
from opkit.core.fuse import fuse
from opkit.nn.precision import product_dtype


def normed(x: Tensor, norm: Any) -> Tensor:
    """x's LayerNorm, in the dtype of the products."""
    if (dtype := product_dtype(x)) == x.dtype:
        return layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.eps)
    y: Tensor = cast_norm(x, norm.weight, norm.bias, norm.eps, dtype)
    return y


@fuse
def cast_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, dtype: Any = torch.bfloat16) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps).to(dtype)


@fuse
def scaled_norm(
    x: Tensor, scale: Tensor, scale_bias: Tensor | None, shift: Tensor, eps: float, dtype: Any = torch.bfloat16
) -> Tensor:
    logit = scale if scale_bias is None else scale + scale_bias
    return (logit.sigmoid() * F.layer_norm(x, x.shape[-1:], eps=eps) + shift).to(dtype)


@fuse
def gated_sum(x: Tensor, gate: Tensor, update: Tensor, mask: Tensor | None = None) -> Tensor:
    return x + gate.sigmoid() * (update if mask is None else mask * update)


@fuse
def masked_sum(x: Tensor, mask: Tensor, update: Tensor) -> Tensor:
    return x + mask * update


@fuse
def triple_swiglu(gate: Tensor, up: Tensor, third: Tensor) -> Tensor:
    return F.silu(gate) * up * third


@fuse
def masked_softmax(logits: Tensor, mask: Tensor | None, inf: float, dtype: Any = torch.bfloat16) -> Tensor:
    return (logits if mask is None else logits + inf * (mask - 1)).softmax(-1).to(dtype)


@fuse
def mean_with_bias(
    total: Tensor, bias: Tensor | None, count: Any, divides_bias: bool = True, dtype: Any = torch.bfloat16
) -> Tensor:
    mean: Tensor = (total + bias if bias is not None and divides_bias else total) / count
    return (mean if bias is None or divides_bias else mean + bias).to(dtype)
