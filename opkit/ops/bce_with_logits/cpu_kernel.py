from typing import Any

import torch
from torch import Tensor

from opkit.kernels.native import all_finite, is_narrow, scaled_product


def forward(logit: Tensor, target: Tensor) -> Tensor:
    # Either branch is exact everywhere, so 0 gets the true derivatives, which abs and clamp would not give it.
    negative = logit < 0
    linear = (1 - target) * logit - torch.where(negative, logit, 0)
    return linear + torch.log1p(torch.exp(torch.where(negative, logit, -logit)))


def derivative(logit: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    return torch.sigmoid(logit) - target, -logit


def native_forward(logit: Tensor, target: Tensor) -> Any:
    if is_narrow(logit) or is_narrow(target):  # the terms cancel
        return NotImplemented
    logit, target = torch.broadcast_tensors(logit, target)
    scratch = torch.ge(logit, 0, out=torch.empty_like(logit))
    loss = (scratch - target).mul_(logit)
    loss += torch.abs(logit, out=scratch).neg_().exp_().log1p_()
    return loss if all_finite(loss) else NotImplemented


def native_backward(grad: Tensor, logit: Tensor, target: Tensor, wanted: list[bool]) -> Any:
    if is_narrow(grad):
        return NotImplemented
    grad_logit = logit.expand_as(grad).sigmoid().sub_(target).mul_(grad) if wanted[0] else None
    return grad_logit, scaled_product(-1, grad, logit) if wanted[1] else None
