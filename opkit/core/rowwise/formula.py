"""Calling a row-wise op's cpu_kernel.py, which sees rows along the last axis and computes in fp32 or fp64."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from opkit.core import abi, layout
from opkit.core.op import Gradients, Scalars, Tensors, Wanted
from opkit.core.rounding import evaluating
from opkit.core.rowwise.operands import Target
from opkit.core.rowwise.roles import Role
from opkit.errors import FolderError

if TYPE_CHECKING:
    from opkit.core.rowwise.op import Rowwise


class Formula:
    """For rows of `shape` along the last of `scalars`. `like` has the op's dtype and device."""

    def __init__(self, op: Rowwise, shape: Sequence[int], like: Tensor, scalars: Scalars) -> None:
        self._op, self._like, self._scalars = op, like, scalars[:-1]
        self._dim = dim = scalars[-1] % len(shape)
        self._width, leading = shape[dim], (*shape[:dim], *shape[dim + 1 :])
        self._shapes = {"row": (*leading, self._width), "column": (self._width,), "per_row": (*leading, 1)}

    def results(self, function: Callable[..., Any], tensors: Tensors, targets: Sequence[Target]) -> list[Tensor]:
        op, names = self._op, (*self._op.outputs, *self._op.statistics)
        inputs = [self._argument(role, t, role.default) for role, t in zip(op.tensors.values(), tensors, strict=True)]
        with evaluating(self._like.dtype):
            values = op.listed("forward", op.evaluate(function, list(op.tensors), *inputs, *self._scalars), names)
        return [
            self._result(name, op.roles[name], value).to(dtype).contiguous()
            for name, value, (_, dtype) in zip(names, values, targets, strict=True)
        ]

    def gradients(self, grads: Tensors, saved: Tensors, wanted: Wanted) -> Gradients:
        op = self._op
        outputs = zip(op.output_roles.values(), grads, strict=True)
        incoming = [self._argument(role, grad, 0.0) for role, grad in outputs if not role.integer]
        roles = [op.roles[name] for name in op.saves]  # the statistics follow in `saved`, and are left out
        kept = [self._argument(role, t, role.default) for role, t in zip(roles, saved, strict=False)]
        width = [self._width] if op.backward_takes_width else []
        with evaluating(self._like.dtype):
            names = [*(f"grad_{name}" for name, role in op.output_roles.items() if not role.integer), *op.saves]
            found = op.evaluate(op.source.cpu.backward, names, *incoming, *kept, *self._scalars, *width)
        values = op.listed("backward", found, list(op.tensors))
        return [
            self._result(f"the gradient of {name}", role, value).to(spec[1]) if spec else None
            for (name, role), value, spec in zip(op.tensors.items(), values, wanted, strict=True)
        ]

    def _filled(self, role: Role, value: float) -> Tensor:
        """In the role's whole shape, so that a sum over it counts every column."""
        one = torch.full((), value, dtype=abi.compute_dtype(self._like.dtype), device=self._like.device)
        return one.expand(self._shapes[role.extent])

    def _argument(self, role: Role, tensor: Tensor | None, when_absent: float | None) -> Tensor:
        if tensor is None:
            return self._filled(role, when_absent or 0.0)
        if not role.integer:
            tensor = tensor.to(abi.compute_dtype(self._like.dtype))
        if role.extent == "row":
            return tensor.movedim(self._dim, -1)
        return tensor.unsqueeze(-1) if role.extent == "per_row" else tensor

    def _result(self, name: str, role: Role, value: Tensor | None) -> Tensor:
        """From anything that broadcasts. None is a gradient of zeros."""
        if value is None:
            value = self._filled(role, 0.0)
        summed = role.extent == "column" and value.dim() > 1
        shape = self._shapes["row" if summed else role.extent]
        if value.dim() > len(shape) or any(
            layout.surely(size != full) and layout.surely(size != 1)
            for size, full in zip(reversed(value.shape), reversed(shape), strict=False)
        ):
            raise FolderError(
                f"{self._op.source.cpu.__file__}: {name} has the shape {tuple(value.shape)}, which does not "
                f"broadcast to {shape}; a per-row value needs keepdim=True"
            )
        value = value.expand(shape)
        if summed:
            return value.sum_to_size(self._width)
        if role.extent == "row":
            return value.movedim(-1, self._dim)
        return value.squeeze(-1) if role.extent == "per_row" else value
