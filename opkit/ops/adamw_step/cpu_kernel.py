import torch
from torch import Tensor


def forward(
    param: Tensor,
    grad: Tensor,
    mean: Tensor,
    square: Tensor,
    step: Tensor,
    lr: Tensor,
    rate1: float,
    rate2: float,
    eps: float,
    weight_decay: float,
) -> tuple[Tensor, Tensor, Tensor]:
    mean = (1 - rate1) * mean + rate1 * grad
    square = (1 - rate2) * square + rate2 * grad * grad
    filled1, filled2 = (-torch.special.xlog1py(step, -rate).expm1() for rate in (rate1, rate2))  # 1 - beta ** step
    change = mean / (square.sqrt() * filled2.rsqrt() + eps)
    return param * (1 - lr * weight_decay) - lr / filled1 * change, mean, square
