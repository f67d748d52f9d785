"""The shape rule of element-wise ops: torch's broadcasting, promotion and strides."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from opkit.core.declare import layout
from opkit.core.declare.declaration import Declaration, Scalars, Tensors, Wanted
from opkit.core.declare.dtypes import FLOATS, compute_dtype
from opkit.core.declare.layout import Shape
from opkit.core.declare.rule import Frame, ShapeRule, accepted_dtypes, gradient_specs, own_dtypes, result_dtypes
from opkit.core.declare.sharding import Labels
from opkit.errors import FolderError, InputError

NUMBERS = (int, float, torch.SymInt, torch.SymFloat)


class Broadcast(Frame):
    """Forward, over the broadcast `shape`."""

    def __init__(self, op: Declaration, tensors: Tensors, scalars: Scalars, any_floats: bool) -> None:
        self.op, named = op, op.present(tensors)
        own = [tensor for name, tensor in named.items() if op.tensors[name].dtype is None]
        self.dtype = layout.promoted_dtype(own) if own and all(t.dtype in FLOATS for t in own) else torch.float32
        for name, tensor in named.items():
            op.check_dtype(name, tensor.dtype, accepted_dtypes(op.tensors[name], self.dtype, any_floats))
            if op.tensors[name].is_number and tensor.dim():
                raise InputError(f"{op.name}: {name} must be 0-d, but has the shape {tuple(tensor.shape)}")
        # As in torch, a 0-d CPU tensor goes with any device.
        placed = {n: t for n, t in named.items() if t.dim() or not t.is_cpu or n in op.mutates or op.tensors[n].random}
        self.device = op.common_device(placed or named)
        if (shape := layout.broadcast_shape([tensor.shape for tensor in tensors])) is None:
            shapes = ", ".join(f"{name} {tuple(tensor.shape)}" for name, tensor in named.items())
            raise InputError(f"{op.name}: the shapes do not broadcast: {shapes}")
        for name in op.mutates:
            if not layout.same_shape(named[name].shape, shape):
                raise InputError(
                    f"{op.name}: {name} is written to, so it must have the whole shape {shape}, "
                    f"not {tuple(named[name].shape)}"
                )
        self.shape = shape
        self.results = {name: (shape, dtype) for name, dtype in result_dtypes(op, tensors, scalars, self.dtype).items()}

    def order(self, reads: Tensors) -> Shape:
        """Strides for the whole shape, in whose order the loop runs."""
        return self._order_of(reads, list(self.op.tensors))

    def _order_of(self, tensors: Tensors, names: Sequence[str]) -> Shape:
        named = [(t, self.op.specs[name]) for t, name in zip(tensors, names, strict=True) if t is not None]
        deciding = [t for t, spec in named if not (spec.random or spec.is_number)]
        return layout.result_strides(self.shape, deciding)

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
        return super().argument(name, tensor.to(self.device))  # type: ignore[return-value]

    def result(self, name: str, value: Any, shape: Shape, reads: Tensors) -> Tensor:
        if not isinstance(value, Tensor):
            raise FolderError(
                f"{self.op.source.cpu.__file__}: forward must return a tensor, not {type(value).__name__}"
            )
        return value if layout.same_shape(value.shape, shape) else value.expand(shape).clone()


class _Chain(Broadcast):
    """Backward. The formula gives partials, which the incoming gradient multiplies."""

    def __init__(self, op: Declaration, reads: Tensors, wanted: Wanted, gates: bool) -> None:
        self.op, self.shape, self.dtype, self.device = op, tuple(reads[0].shape), reads[0].dtype, reads[0].device
        self.results, self._gates = gradient_specs(op, wanted), gates

    def order(self, reads: Tensors) -> Shape:
        return self._order_of([*reads[1:], reads[0]], [*self.op.saves, *self.op.outputs])

    def result(self, name: str, value: Any, shape: Shape, reads: Tensors) -> Tensor:
        grad = self.argument(self.op.incoming[0], reads[0])
        # Only what the product would turn into NaN is stopped, which keeps the second derivative where a slope is 0.
        if self._gates:
            grad = grad.masked_fill((value == 0) & ~grad.isfinite(), 0)
        gradient: Tensor = (grad * value).sum_to_size(shape)
        return gradient


class _Gradients(Broadcast):
    """Backward of an op that names its outputs. The formula gives the gradients, which are yet to be summed."""

    def __init__(self, op: Declaration, reads: Tensors, wanted: Wanted) -> None:
        first = next(grad for grad in reads if grad is not None)
        self.op, self.results, self.shape, self.device = (
            op,
            gradient_specs(op, wanted),
            tuple(first.shape),
            first.device,
        )
        self.dtype = reduce(torch.promote_types, own_dtypes(op, reads, wanted))

    def order(self, reads: Tensors) -> Shape:
        count = len(self.op.outputs)
        return self._order_of([*reads[count:], *reads[:count]], [*self.op.saves, *self.op.outputs])

    def when_absent(self, read: int) -> float:
        return 0.0 if read < len(self.op.outputs) else 1.0

    def argument(self, name: str, tensor: Tensor | None) -> Tensor:
        if tensor is None and name in self.op.incoming:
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
                f"{self.op.source.cpu.__file__}: backward must give {name.removeprefix('grad_')} a number or a "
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
        return Broadcast(self.declaration, tensors, scalars, any_floats)

    def backward(self, reads: Tensors, wanted: Wanted, scalars: Scalars) -> Frame:
        return _Chain(self.declaration, reads, wanted, self._gates)

    def axis_labels(self, tensors: Tensors, scalars: Scalars) -> Sequence[Labels]:
        return [range(-tensor.dim(), 0) for tensor in tensors]

    def batched(
        self, returned: Sequence[str], size: int, tensors: Tensors, dims: Sequence[int | None], scalars: Scalars
    ) -> Sequence[Any]:
        specs = self.declaration.tensors.values()
        ranks = [tensor.dim() - (dim is not None) for tensor, dim in zip(tensors, dims, strict=True)]
        own = [(tensor, rank) for tensor, rank, spec in zip(tensors, ranks, specs, strict=True) if spec.dtype is None]
        deciding = [tensor.unsqueeze(0) for tensor, rank in own if rank or not any(rank for _, rank in own)]
        aligned = []
        for tensor, dim, rank, spec in zip(tensors, dims, ranks, specs, strict=True):
            if dim is not None:
                if rank == 0:  # with its batch axis it would take part in promotion
                    dtype = layout.promoted_dtype(deciding) if spec.dtype is None else tensor.dtype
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
        return _Gradients(self.declaration, reads, wanted)


def device_among(tensors: Tensors) -> torch.device:
    device: torch.device = next((t.device for t in tensors if t.device.type != "cpu"), tensors[0].device)
    return device
