"""A few numbers for each pair, one for each head, which bias an attention or weigh an average."""

from typing import Any

import torch
from torch import Tensor

from opkit import norm_linear
from opkit.nn.layer_inputs import in_own_dtype
from opkit.nn.precision import autocasted


def pair_bias(z: Tensor, norm: Any, linear: Any) -> Tensor:
    """linear(norm(z)) as `[*, H, I, J]`, for z `[*, I, J, C]`. The norm may be None."""
    if norm is not None:  # attention's fastest kernels read a head's bias as dense rows
        return norm_linear(z, norm.weight, norm.bias, linear.weight, eps=norm.eps).movedim(-1, -3).contiguous()
    y = autocasted(z)
    by_head: Tensor = linear.weight.to(y.dtype) @ y.reshape(-1, y.shape[-1]).T
    return by_head.view(len(by_head), *z.shape[:-1]).movedim(0, -3)


def bias_of_normalized(z: Tensor, norm: Any, linear: Any) -> Tensor:
    """The same for z `[*, C, I, J]` that is normalized already. Casting it would cost more than the product."""
    weight, scale = linear.weight, norm.weight
    weight = (weight if scale is None else weight * scale).to(z.dtype)
    planes = z.reshape(-1, z.shape[-3], z.shape[-2] * z.shape[-1])
    with in_own_dtype(z):
        return torch.bmm(weight.expand(len(planes), -1, -1), planes).view(*z.shape[:-3], len(weight), *z.shape[-2:])
