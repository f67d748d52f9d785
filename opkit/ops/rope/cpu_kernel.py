import torch
from torch import Tensor


def forward(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, passed: int) -> Tensor:
    half = cos.shape[-1]
    turned, rest = x[..., : 2 * half], x[..., 2 * half :]
    axis, shape = (-1, (half, 2)) if interleaved else (-2, (2, half))
    a, b = turned.unflatten(-1, shape).unbind(axis)
    return torch.cat((torch.stack((a * cos - b * sin, b * cos + a * sin), axis).flatten(-2), rest), -1)


def backward(grad_out: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, passed: int) -> Tensor:
    return forward(grad_out, cos, -sin, interleaved, passed)
