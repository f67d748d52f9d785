"""Workloads of generated kernels: higher orders of built-in ops, and fused formulas."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import opkit
from opkit.core import Sample, Workload, reals

SHAPE = 262144, 256

Function = Callable[..., Tensor]


def second_order(function: Function, x: Tensor, grad: Tensor, further: Tensor) -> tuple[Tensor, ...]:
    """Forward, backward with `create_graph`, and the gradients of that to x and to the incoming gradient."""
    with torch.enable_grad():
        x, grad = x.detach().requires_grad_(), grad.detach().requires_grad_()
        first = torch.autograd.grad(function(x), x, grad, create_graph=True)
        return torch.autograd.grad(first, (x, grad), further)


def forward_mode(function: Function, x: Tensor, tangent: Tensor) -> tuple[Tensor, ...]:
    return tuple(torch.func.jvp(function, (x,), (tangent,)))


def _order_rows(
    name: str, ours: Function, theirs: Function, x: Sample, targets: tuple[float, float]
) -> Iterator[Workload]:
    """torch.compile cannot differentiate its own backward, so eager torch is the only peer."""
    other, sizes = Sample(x.shape, x.dtype), "x".join(map(str, x.shape))
    for step, arguments, target in (
        (second_order, (x, other, other), targets[0]),
        (forward_mode, (x, other), targets[1]),
    ):
        label = f"{name} {sizes} bf16, {step.__name__.replace('_', ' ')}"
        functions = partial(step, ours), partial(step, theirs)
        yield Workload(label, arguments, {}, *functions, False, (target, 1.0), peers=("eager",), floor=False)


def higher_orders(shape: tuple[int, int] = SHAPE) -> list[Workload]:
    norm: dict[str, Any] = {"normalized_shape": shape[-1:]}
    rows: dict[str, tuple[Function, Function, tuple[float, float]]] = {
        "silu": (opkit.silu, F.silu, (4, 3)),
        "gelu": (opkit.gelu, F.gelu, (2.5, 1)),
        "layer_norm": (partial(opkit.layer_norm, **norm), partial(F.layer_norm, **norm), (5, 5)),
        "softmax": (partial(opkit.softmax, dim=-1), partial(F.softmax, dim=-1), (3, 3)),
    }
    x = Sample(shape, torch.bfloat16)
    return [
        row for name, (ours, theirs, targets) in rows.items() for row in _order_rows(name, ours, theirs, x, targets)
    ]


def snake(x: Tensor, alpha: Tensor) -> Tensor:
    return x + torch.sin(alpha * x) ** 2 / alpha


def geglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.gelu(gate) * up


def adaptive_norm(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:]) * torch.sigmoid(scale) + shift


def focal_loss(logit: Tensor, target: Tensor) -> Tensor:
    p = torch.sigmoid(logit)
    miss = 1 - (p * target + (1 - p) * (1 - target))
    return miss**2 * F.binary_cross_entropy_with_logits(logit, target, reduction="none")


def radial_basis(distance: Tensor, frequency: Tensor) -> Tensor:
    envelope = 1 - 28 * distance**6 + 48 * distance**7 - 21 * distance**8
    return torch.where(distance < 1, envelope * torch.sin(frequency * distance) / distance, 0)


def fused_formulas(shape: tuple[int, int] = SHAPE) -> list[Workload]:
    sample = partial(Sample, dtype=torch.bfloat16)
    whole, columns = sample(shape), sample(shape[-1:], values=reals(0.5, 2))
    arguments: dict[Function, tuple[Sample, ...]] = {
        snake: (whole, columns),
        geglu: (whole, whole),
        adaptive_norm: (whole, whole, whole),
        focal_loss: (whole, sample(shape, values=reals(0, 1), requires_grad=False)),
        radial_basis: (sample((shape[0], 1), values=reals(0.1, 1.2)), columns),
    }
    sizes = "x".join(map(str, shape))
    return [
        Workload(f"{plain.__name__} {sizes} bf16", samples, function=opkit.fuse(plain), baseline=plain, floor=False)
        for plain, samples in arguments.items()
    ]
