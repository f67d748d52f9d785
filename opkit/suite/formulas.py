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


def second_order(function: Function, x: Tensor, grad: Tensor, further: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
    """Forward, backward with `create_graph`, and the gradients of that to x and to the incoming gradient."""
    with torch.enable_grad():
        x, grad = x.detach().requires_grad_(), grad.detach().requires_grad_()
        first = torch.autograd.grad(function(x, *(other.detach() for other in others)), x, grad, create_graph=True)
        return torch.autograd.grad(first, (x, grad), further)


def forward_mode(function: Function, x: Tensor, tangent: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
    return tuple(torch.func.jvp(lambda x: function(x, *others), (x,), (tangent,)))


def _order_rows(
    name: str,
    functions: tuple[Function, Function],
    shape: tuple[int, int],
    samples: tuple[Sample, ...],
    targets: tuple[float, float] = (1, 1),
    jvp_peers: tuple[str, ...] = ("eager",),
) -> Iterator[Workload]:
    """Derivatives by the first argument. torch.compile is no peer at second order, which it cannot do."""
    x, *others = samples
    like_x, like_result = Sample(x.shape, x.dtype), Sample(shape, x.dtype)
    for step, arguments, target, peers in (
        (second_order, (x, like_result, like_x, *others), targets[0], ("eager",)),
        (forward_mode, (x, like_x, *others), targets[1], jvp_peers),
    ):
        label = f"{name} {shape[0]}x{shape[1]} bf16, {step.__name__.replace('_', ' ')}"
        ours, theirs = (partial(step, function) for function in functions)
        yield Workload(label, arguments, {}, ours, theirs, False, (target, 1.0), peers=peers, floor=False)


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
        row
        for name, (ours, theirs, targets) in rows.items()
        for row in _order_rows(name, (ours, theirs), shape, (x,), targets)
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


def formula_samples(shape: tuple[int, int] = SHAPE) -> dict[Function, tuple[Sample, ...]]:
    sample = partial(Sample, dtype=torch.bfloat16)
    whole, columns = sample(shape), sample(shape[-1:], values=reals(0.5, 2))
    return {
        snake: (whole, columns),
        geglu: (whole, whole),
        adaptive_norm: (whole, whole, whole),
        focal_loss: (whole, sample(shape, values=reals(0, 1), requires_grad=False)),
        radial_basis: (sample((shape[0], 1), values=reals(0.1, 1.2)), columns),
    }


def fused_formulas(shape: tuple[int, int] = SHAPE) -> list[Workload]:
    rows = []
    for plain, samples in formula_samples(shape).items():
        name, fused = plain.__name__, opkit.fuse(plain)
        rows.append(Workload(f"{name} {shape[0]}x{shape[1]} bf16", samples, {}, fused, plain, floor=False))
        rows += _order_rows(name, (fused, plain), shape, samples, jvp_peers=("eager", "compile"))
    return rows
