"""The `backward` of a cpu_kernel.py that has none: torch's own derivative of `forward`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from opkit.backends.torch_private import transforms_active
from opkit.core.declare.declaration import Declaration, Gradients, Tensors, Wanted

Function = Callable[..., list[Tensor]]


@dataclass(frozen=True)
class DerivedBackward:
    """Takes what a written `backward` would, which `takes` names. It differentiates `outputs` by `inputs`."""

    op: Declaration
    takes: Sequence[str]
    inputs: Sequence[str]
    outputs: Sequence[str]

    def narrowed(self, reads: Tensors, wanted: Wanted) -> "DerivedBackward":
        """For one call. An unused output's zeros times an infinite slope are NaN, and torch lacks some derivatives."""
        specs, grads = dict(zip(self.op.tensors, wanted, strict=True)), dict(zip(self.op.outputs, reads, strict=False))
        inputs = [name for name in self.inputs if specs[name]]
        return DerivedBackward(self.op, self.takes, inputs, [name for name in self.outputs if grads[name] is not None])

    def __call__(self, *args: Any) -> Gradients:
        op, given = self.op, dict(zip(self.takes, args, strict=True))
        inputs = [name for name in self.inputs if given[name] is not None]
        if not (inputs and self.outputs):
            return [None] * len(op.tensors)
        grads = [given[f"grad_{name}"] for name in self.outputs]

        def forward(*moving: Tensor) -> list[Tensor]:
            arguments = given | dict(zip(inputs, moving, strict=True))
            returned = op.source.cpu.forward(*[arguments[name] for name in (*op.tensors, *op.scalars)])
            results = dict(zip(op.results, returned if isinstance(returned, tuple | list) else [returned], strict=True))
            return [results[name].to(grad.dtype) for name, grad in zip(self.outputs, grads, strict=True)]

        found = dict(zip(inputs, _pulled_back(forward, [given[name] for name in inputs], grads), strict=True))
        return [found.get(name) for name in op.tensors]


def derive_backward(op: Declaration, takes: Sequence[str]) -> DerivedBackward:
    outputs = [name for name, spec in op.outputs.items() if spec.differentiable]
    if op.stand_ins:
        raise op.source.mistake(
            f"saves lacks {' and '.join(op.stand_ins)}. cpu_kernel.py has no backward(), and a derived one reads every "
            "input: save them all, or write backward()"
        )
    return DerivedBackward(op, takes, op.variables, outputs)


def _pulled_back(function: Function, inputs: list[Tensor], grads: list[Tensor]) -> Sequence[Tensor | None]:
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
