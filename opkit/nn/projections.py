"""Several Linears of one input: few, wide products, and a backward that neither joins nor adds whole gradients."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from opkit.backends.replay import is_recording
from opkit.backends.torch_private import (
    any_autocast,
    in_forward_mode,
    nobody_watches,
    transforms_active,
    weight_and_bias,
)
from opkit.backends.torch_versions import is_exporting


class Weights(NamedTuple):
    """Those of a Linear or a norm."""

    weight: Any
    bias: Tensor | None


def weights_of(*layers: nn.Module) -> list[Any]:
    """Each layer's weight and bias, in one list. `in_pairs` takes it apart again."""
    return [tensor for layer in layers for tensor in weight_and_bias(layer)]


def in_pairs(tensors: Sequence[Any]) -> list[Weights]:
    return [Weights(tensors[index], tensors[index + 1]) for index in range(0, len(tensors), 2)]


class Projection(NamedTuple):
    """One product, whose result is split into equal parts."""

    weight: Tensor
    bias: Tensor | None
    parts: int = 1


def project(x: Tensor, *projections: Projection) -> tuple[Tensor, ...]:
    """Every part of every projection of x, in order. All tensors have one dtype."""
    parameters = [tensor for weight, bias, _ in projections for tensor in (weight, bias)]
    counts = [projection.parts for projection in projections]
    # Transforms and exports get the formula, which can be differentiated in every mode.
    if torch.compiler.is_dynamo_compiling():
        plain = _compiles_plainly((x, *parameters))
    else:
        plain = is_recording() or nobody_watches((x, *parameters), profiler_counts=False)
    if not plain or not torch.is_grad_enabled():
        return _products(x, counts, *parameters)
    parts: tuple[Tensor, ...] = _Project.apply(x, counts, *parameters)  # type: ignore[no-untyped-call]
    return parts


def _compiles_plainly(tensors: tuple[Tensor | None, ...]) -> bool:
    """Under torch.compile: whether only reverse-mode autograd will see this call, on ordinary tensors."""
    plain = all(t is None or type(t) in (Tensor, nn.Parameter) for t in tensors)
    return plain and not (is_exporting() or transforms_active() or in_forward_mode())


def _products(x: Tensor, counts: list[int], *parameters: Any) -> tuple[Tensor, ...]:
    parts: list[Tensor] = []
    for weight, bias, count in zip(parameters[::2], parameters[1::2], counts, strict=True):
        parts += F.linear(x, weight, bias).chunk(count, -1)
    return tuple(parts)


def _sum_of_products(parts: list[Tensor], weights: list[Tensor]) -> Tensor:
    total = parts[0] @ weights[0]
    for part, weight in zip(parts[1:], weights[1:], strict=True):
        total.addmm_(part, weight)
    return total


# A compiler would copy the total before each addition.
_opaque_sum = torch.library.custom_op("opkit::_sum_of_products", _sum_of_products, mutates_args=())
_opaque_sum.register_fake(lambda parts, weights: parts[0] @ weights[0])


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
        parts = [grad.reshape(-1, grad.shape[-1]) for grad in grads]
        rows: Any = None if x is None else x.reshape(-1, x.shape[-1])
        grad_x: Tensor | None = None
        grad_parameters: list[Tensor | None] = []
        with torch.autocast(grads[0].device.type, enabled=False) if any_autocast() else nullcontext():
            if ctx.needs_input_grad[0]:
                blocks = [
                    block for whole, count in zip(weights, ctx.counts, strict=True) for block in whole.chunk(count)
                ]
                total = (_opaque_sum if torch.compiler.is_compiling() else _sum_of_products)(parts, blocks)
                grad_x = total.view(*grads[0].shape[:-1], total.shape[1])
            for index, count in enumerate(ctx.counts, 1):
                own, parts = parts[:count], parts[count:]
                needs_weight, needs_bias = ctx.needs_input_grad[2 * index : 2 * index + 2]
                grad_parameters.append(torch.cat([part.T @ rows for part in own]) if needs_weight else None)
                grad_parameters.append(torch.cat([part.sum(0) for part in own]) if needs_bias else None)
        return grad_x, None, *grad_parameters
