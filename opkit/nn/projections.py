"""Several Linears of one input: few, wide products, and a backward that neither joins nor adds whole gradients."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from opkit.backends.torch_private import nobody_watches, without_autocast
from opkit.nn.precision import cast


class Projection(NamedTuple):
    """One product, whose result is split into equal parts."""

    weight: Tensor
    bias: Tensor | None
    parts: int = 1


def side_by_side(dtype: torch.dtype, *linears: nn.Linear) -> list[Projection]:
    """Linears of one width as one product, or as one each if only some have a bias."""
    biases: list[Tensor] = [linear.bias for linear in linears if linear.bias is not None]
    if 0 < len(biases) < len(linears):
        # Zeros in place of the missing biases would each cost a pass for their gradient.
        return [Projection(linear.weight.to(dtype), cast(linear.bias, dtype)) for linear in linears]
    weight = torch.cat([linear.weight for linear in linears]).to(dtype)
    return [Projection(weight, torch.cat(biases).to(dtype) if biases else None, len(linears))]


def project(x: Tensor, *projections: Projection) -> tuple[Tensor, ...]:
    """Every part of every projection of x, in order. All tensors have one dtype."""
    parameters = [tensor for weight, bias, _ in projections for tensor in (weight, bias)]
    counts = [projection.parts for projection in projections]
    # Compilers and transforms get the formula, which they can differentiate in every mode. A profiler must see what
    # runs without it.
    eager = not torch.compiler.is_compiling() and nobody_watches((x, *parameters), profiler_counts=False)
    if not eager or not torch.is_grad_enabled():
        return _products(x, counts, *parameters)
    parts: tuple[Tensor, ...] = _Project.apply(x, counts, *parameters)  # type: ignore[no-untyped-call]
    return parts


def _products(x: Tensor, counts: list[int], *parameters: Any) -> tuple[Tensor, ...]:
    parts: list[Tensor] = []
    for weight, bias, count in zip(parameters[::2], parameters[1::2], counts, strict=True):
        parts += F.linear(x, weight, bias).chunk(count, -1)
    return tuple(parts)


class _Project(torch.autograd.Function):
    """The backward of `chunk` is a `cat`, which reads and writes every gradient. Here each feeds its products."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, counts: list[int], *parameters: Tensor | None) -> tuple[Tensor, ...]:
        ctx.counts = counts
        ctx.save_for_backward(x if any(ctx.needs_input_grad[2::2]) else None, *parameters[::2])
        return _products(x, counts, *parameters)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        remaining = (grad.reshape(-1, grad.shape[-1]) for grad in grads)
        rows: Any = None if x is None else x.reshape(-1, x.shape[-1])
        grad_x: Tensor | None = None
        grad_parameters: list[Tensor | None] = []
        with without_autocast():
            for index, (weight, count) in enumerate(zip(weights, ctx.counts, strict=True), 1):
                parts = [next(remaining) for _ in range(count)]
                if ctx.needs_input_grad[0]:
                    for part, part_weight in zip(parts, weight.chunk(count), strict=True):
                        grad_x = part @ part_weight if grad_x is None else grad_x.addmm_(part, part_weight)
                needs_weight, needs_bias = ctx.needs_input_grad[2 * index : 2 * index + 2]
                grad_parameters.append(torch.cat([part.T @ rows for part in parts]) if needs_weight else None)
                grad_parameters.append(torch.cat([part.sum(0) for part in parts]) if needs_bias else None)
        if grad_x is not None:
            grad_x = grad_x.view(*grads[0].shape[:-1], grad_x.shape[1])
        return grad_x, None, *grad_parameters
