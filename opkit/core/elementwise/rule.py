"""The shape rule of element-wise ops: torch's broadcasting, promotion and strides."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opkit.core.declare import layout
from opkit.core.declare.declaration import Declaration, Scalars, Tensors, Wanted
from opkit.core.declare.dtypes import FLOATS, compute_dtype
from opkit.core.declare.layout import Shape
from opkit.core.declare.rule import Frame, ShapeRule, gradient_specs
from opkit.core.declare.sharding import Labels
from opkit.errors import FolderError, InputError

NUMBERS = (int, float, torch.SymInt, torch.SymFloat)


class Broadcast(Frame):
    """Forward, over the broadcast `shape`."""

    def __init__(self, op: Declaration, tensors: Tensors) -> None:
        self._op, named = op, op.present(tensors)
        for name, tensor in named.items():
            op.check_dtype(name, tensor.dtype, FLOATS)
        # As in torch, a 0-d CPU tensor goes with any device.
        self.device = op.common_device({name: t for name, t in named.items() if t.dim() or not t.is_cpu} or named)
        if (shape := layout.broadcast_shape([tensor.shape for tensor in tensors])) is None:
            shapes = ", ".join(f"{name} {tuple(tensor.shape)}" for name, tensor in named.items())
            raise InputError(f"{op.name}: the shapes do not broadcast: {shapes}")
        self.shape, self.dtype = shape, layout.promoted_dtype(tensors)
        self.results = dict.fromkeys(op.outputs, (shape, self.dtype))

    def order(self, reads: Tensors) -> Shape:
        """Strides for the whole shape, in whose order the loop runs."""
        return layout.result_strides(self.shape, reads)

    def when_absent(self, read: int) -> float:
        """What a kernel reads in place of None."""
        return 1.0

    def strides(self, name: str, shape: Shape, reads: Tensors) -> Shape:
        """The loop's own, unless the result is a sum."""
        missing = len(self.shape) - len(shape)
        is_whole = layout.same_shape((*[1] * missing, *shape), self.shape)
        return self.order(reads)[missing:] if is_whole else layout.dense_strides(shape)

    def argument(self, name: str, tensor: Tensor | None) -> Tensor:
        if tensor is None:  # it was not saved, and feeds only partials that nobody wants
            return torch.ones((), dtype=compute_dtype(self.dtype), device=self.device)
        return tensor.to(self.device, compute_dtype(self.dtype))

    def result(self, name: str, value: Any, shape: Shape, reads: Tensors) -> Tensor:
        if not isinstance(value, Tensor):
            raise FolderError(
                f"{self._op.source.cpu.__file__}: forward must return a tensor, not {type(value).__name__}"
            )
        return value if layout.same_shape(value.shape, shape) else value.expand(shape).clone()


class _Chain(Broadcast):
    """Backward. The formula gives partials, which the incoming gradient multiplies."""

    def __init__(self, op: Declaration, grad: Tensor, wanted: Wanted, gates: bool) -> None:
        self.shape, self.dtype, self.device = tuple(grad.shape), grad.dtype, grad.device
        self.results, self._gates = gradient_specs(op, wanted), gates

    def order(self, reads: Tensors) -> Shape:
        return super().order([*(saved for saved in reads[1:] if saved is not None), reads[0]])

    def result(self, name: str, value: Any, shape: Shape, reads: Tensors) -> Tensor:
        grad = self.argument(name, reads[0])
        # Only what the product would turn into NaN is stopped, which keeps the second derivative where a slope is 0.
        if self._gates:
            grad = grad.masked_fill((value == 0) & ~grad.isfinite(), 0)
        gradient: Tensor = (grad * value).sum_to_size(shape)
        return gradient


class _Gradients(Broadcast):
    """Backward of an op that names its outputs. The formula gives the gradients, which are yet to be summed."""

    def __init__(self, op: Declaration, grads: Tensors, wanted: Wanted) -> None:
        present = [grad for grad in grads if grad is not None]
        self._op, self.results = op, gradient_specs(op, wanted)
        self.shape, self.dtype, self.device = tuple(present[0].shape), layout.promoted_dtype(present), present[0].device

    def order(self, reads: Tensors) -> Shape:
        count = len(self._op.outputs)
        return super().order([t for t in (*reads[count:], *reads[:count]) if t is not None])

    def when_absent(self, read: int) -> float:
        return 0.0 if read < len(self._op.outputs) else 1.0

    def argument(self, name: str, tensor: Tensor | None) -> Tensor:
        if tensor is None and name in self._op.incoming:
            return self._filled(0.0)
        return super().argument(name, tensor)

    def _filled(self, value: Any) -> Tensor:
        # A product, because torch.compile keeps a symbolic scalar through one.
        filled: Tensor = torch.ones((), dtype=compute_dtype(self.dtype), device=self.device) * value
        return filled

    def result(self, name: str, value: Any, shape: Shape, reads: Tensors) -> Tensor:
        value = self._filled(value) if isinstance(value, NUMBERS) else value
        whole = layout.broadcast_shape([self.shape, value.shape]) if isinstance(value, Tensor) else None
        if whole is None or not layout.same_shape(whole, self.shape):
            found = f"the shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            raise FolderError(
                f"{self._op.source.cpu.__file__}: backward must give {name.removeprefix('grad_')} a number or a "
                f"tensor that broadcasts to {self.shape}, not {found}"
            )
        gradient: Tensor = value.expand(self.shape).sum_to_size(shape)
        return gradient


class Broadcasting(ShapeRule):
    backward_name = "derivative"

    def __init__(self, declaration: Declaration, gates: bool) -> None:
        self.declaration, self._gates = declaration, gates
        self.forward_takes = *declaration.tensors, *declaration.scalars
        self.backward_takes = *declaration.saves, *declaration.scalars

    def forward(self, tensors: Tensors, scalars: Scalars, *, any_floats: bool = False) -> Frame:
        return Broadcast(self.declaration, tensors)

    def backward(self, reads: Tensors, wanted: Wanted, scalars: Scalars) -> Frame:
        return _Chain(self.declaration, reads[0], wanted, self._gates)

    def axis_labels(self, tensors: Tensors, scalars: Scalars) -> Sequence[Labels]:
        return [range(-tensor.dim(), 0) for tensor in tensors]

    def batched(
        self, returned: Sequence[str], size: int, tensors: Tensors, dims: Sequence[int | None], scalars: Scalars
    ) -> Sequence[Any]:
        ranks = [tensor.dim() - (dim is not None) for tensor, dim in zip(tensors, dims, strict=True)]
        deciding = [tensor for tensor, rank in zip(tensors, ranks, strict=True) if rank or not any(ranks)]
        dtype = layout.promoted_dtype([tensor.unsqueeze(0) for tensor in deciding])
        aligned = []
        for tensor, dim, rank in zip(tensors, dims, ranks, strict=True):
            if dim is not None:
                if rank == 0:  # with its batch axis it would take part in promotion
                    tensor = tensor.to(device_among(tensors), dtype)
                tensor = tensor.movedim(dim, 0)[(slice(None), *[None] * (max(ranks) - rank))]
            aligned.append(tensor)
        return *aligned, *scalars


class BroadcastingToOutputs(Broadcasting):
    """For an op that names its outputs, and so has `backward` in place of `derivative`."""

    backward_name = "backward"

    def __init__(self, declaration: Declaration) -> None:
        super().__init__(declaration, gates=False)
        self.backward_takes = *declaration.incoming, *self.backward_takes

    def backward(self, reads: Tensors, wanted: Wanted, scalars: Scalars) -> Frame:
        return _Gradients(self.declaration, reads[: len(self.declaration.outputs)], wanted)


def device_among(tensors: Tensors) -> torch.device:
    device: torch.device = next((t.device for t in tensors if t.device.type != "cpu"), tensors[0].device)
    return device
