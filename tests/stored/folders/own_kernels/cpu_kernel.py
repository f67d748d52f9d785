import torch
from torch import Tensor


def forward(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    scale = torch.rsqrt(x.square().sum(-1) + eps)
    return x * scale.unsqueeze(-1), scale


def backward(grad_out: Tensor, x: Tensor, eps: float) -> Tensor:
    out, scale = forward(x, eps)  # computed again, so that this can be differentiated
    return scale.unsqueeze(-1) * (grad_out - out * (grad_out * out).sum(-1, keepdim=True))
