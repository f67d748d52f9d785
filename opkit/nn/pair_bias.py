"""A few numbers for each pair, one for each head, which bias an attention or weigh an average."""

import torch
from torch import Tensor

from opkit.nn.glue import normed
from opkit.nn.layer_inputs import in_own_dtype
from opkit.nn.parts import Parts


def pair_bias(z: Tensor, parts: Parts) -> Tensor:
    """pair_bias(pair_norm(z)) as `[*, H, I, J]`, for z `[*, I, J, C]`."""
    y = normed(z, parts["pair_norm"])
    by_head = parts["pair_bias"].weight.to(y.dtype) @ y.reshape(-1, y.shape[-1]).T
    return by_head.unflatten(1, z.shape[:-1]).movedim(0, -3)


def bias_of_normalized(z: Tensor, parts: Parts) -> Tensor:
    """The same for z `[*, C, I, J]` that is normalized already. Casting it would cost more than the product."""
    weight, scale = parts["pair_bias"].weight, parts["pair_norm"].weight
    weight = (weight if scale is None else weight * scale).to(z.dtype)
    planes = z.reshape(-1, z.shape[-3], z.shape[-2] * z.shape[-1])
    with in_own_dtype(z):
        return torch.bmm(weight.expand(len(planes), -1, -1), planes).view(*z.shape[:-3], len(weight), *z.shape[-2:])
