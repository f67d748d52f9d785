"""torch's own vector-Jacobian product of a function, wherever opkit may need one."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from opkit.backends.torch_private import transforms_active

Function = Callable[..., list[Tensor]]


def pulled_back(function: Function, inputs: list[Tensor], grads: list[Tensor]) -> Sequence[Tensor | None]:
    if is_dynamo_compiling() or transforms_active():
        gradients: Sequence[Tensor] = torch.func.vjp(function, *inputs)[1](grads)
        return gradients
    # Elsewhere torch.func will not do: it refuses hooks on saved tensors, such as a checkpoint's.
    differentiable = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.enable_grad():  # the first turns autograd on inside an operator
        # Each input gets a node of its own, or one that was computed from another would count twice.
        moving = [t.view_as(t) if differentiable and t.requires_grad else t.detach().requires_grad_() for t in inputs]
        used = [(out, grad) for out, grad in zip(function(*moving), grads, strict=True) if out.requires_grad]
        if not used:
            return [None] * len(inputs)
        roots, seeds = zip(*used, strict=True)
        return torch.autograd.grad(roots, moving, seeds, create_graph=differentiable, allow_unused=True)
