"""The shape rule of row-wise ops. The last scalar is `dim`, and cpu_kernel.py sees the rows along the last axis."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from opkit.core.declare import layout
from opkit.core.declare.declaration import Declaration, Scalars, Spec, Tensors, Wanted
from opkit.core.declare.domains import as_number
from opkit.core.declare.dtypes import compute_dtype
from opkit.core.declare.layout import Shape
from opkit.core.declare.rule import Frame, ShapeRule, accepted_dtypes, gradient_specs, own_dtypes, result_dtypes
from opkit.core.declare.sharding import Labels
from opkit.core.declare.tensors import TensorSpec
from opkit.errors import DimError, FolderError, InputError, InputTypeError


def checked_dim(op: str, dim: int, shape: Shape, rank: int) -> int:
    if not isinstance(dim := as_number(dim), (int, Integral)) or isinstance(dim, bool):
        raise InputTypeError(f"{op}: dim must be an integer, not {type(dim).__name__}")
    if not -rank <= dim < rank:
        raise DimError(f"{op}: dim={dim} is out of range for the shape {tuple(shape)}")
    return int(dim) % rank


def is_whole_row(spec: TensorSpec) -> bool:
    return spec.extent == "row" and not spec.broadcasts


def shape_of(spec: TensorSpec, shape: Shape, dim: int) -> tuple[int, ...]:
    if spec.extent == "row":
        return tuple(shape)
    if spec.is_number:
        return ()
    return (shape[dim],) if spec.extent == "column" else (*shape[:dim], *shape[dim + 1 :])


def fits(spec: TensorSpec, shape: Shape, expected: Shape) -> bool:
    if not spec.broadcasts:
        return layout.same_shape(shape, expected)
    whole = layout.broadcast_shape([expected, shape])
    return whole is not None and layout.same_shape(whole, expected)


class Rows(Frame):
    """Rows of `shape` along `dim`."""

    def __init__(
        self,
        op: Declaration,
        shape: Shape,
        dim: int,
        dtype: torch.dtype,
        device: torch.device,
        results: Mapping[str, Spec | None],
    ) -> None:
        self.op, self.shape, self.dim, self.results = op, shape, dim, results
        self.dtype, self.device, self.sizes = dtype, device, {"width": shape[dim]}
        leading = (*shape[:dim], *shape[dim + 1 :])
        self._seen: dict[Any, Shape] = {
            "row": (*leading, shape[dim]),
            "column": (shape[dim],),
            "per_row": (*leading, 1),
            "number": (),
        }

    def with_results(self, results: Mapping[str, Spec | None]) -> "Rows":
        other = copy.copy(self)
        other.results = results
        return other

    def _filled(self, extent: str | None, value: float) -> Tensor:
        """In the whole shape, so that a sum over it counts every column."""
        return torch.full((), value, dtype=compute_dtype(self.dtype), device=self.device).expand(self._seen[extent])

    def argument(self, name: str, tensor: Tensor | None) -> Tensor:
        spec = self.op.specs[name]
        if (tensor := super().argument(name, tensor)) is None:
            return self._filled(spec.extent, spec.default or 0.0 if name in self.op.tensors else 0.0)
        if spec.extent == "row":
            return (tensor.expand(self.shape) if spec.broadcasts else tensor).movedim(self.dim, -1)
        return tensor.unsqueeze(-1) if spec.extent == "per_row" else tensor

    def result(self, name: str, value: Any, shape: Shape, reads: Tensors) -> Tensor:
        """From anything that broadcasts. None is a gradient of zeros."""
        extent, is_gradient = self.op.specs[name].extent, name not in self.op.results
        tensor: Tensor = self._filled(extent, 0.0) if value is None else value
        summed = extent == "column" and tensor.dim() > 1
        seen = self._seen["row" if summed else extent]
        if tensor.dim() > len(seen) or any(
            layout.surely(size != full) and layout.surely(size != 1)
            for size, full in zip(reversed(tensor.shape), reversed(seen), strict=False)
        ):
            raise FolderError(
                f"{self.op.source.cpu.__file__}: {name.replace('grad_', 'the gradient of ', is_gradient)} has the "
                f"shape {tuple(tensor.shape)}, which does not broadcast to {seen}; a per-row value needs keepdim=True"
            )
        tensor = tensor.expand(seen)
        if extent == "column":
            return tensor.sum_to_size(shape)
        tensor = tensor.movedim(-1, self.dim) if extent == "row" else tensor.squeeze(-1)
        if self.op.specs[name].broadcasts:
            return tensor.sum_to_size(shape)
        return tensor if is_gradient else tensor.contiguous()


class AlongRows(ShapeRule):
    def __init__(self, declaration: Declaration, least_width: int) -> None:
        self.declaration, self._least_width, scalars = declaration, least_width, list(declaration.scalars)[:-1]
        backward = declaration.source.cpu_function("backward" if declaration.has_backward else "forward")
        width = ["width"] * ("width" in inspect.signature(backward).parameters)
        self.forward_takes = *declaration.tensors, *scalars
        self.backward_takes = *declaration.incoming, *declaration.saves, *scalars, *width

    def forward(self, tensors: Tensors, scalars: Scalars, *, any_floats: bool = False) -> Frame:
        op, first, named = self.declaration, tensors[0], self.declaration.present(tensors)
        dim = checked_dim(op.name, scalars[-1], first.shape, first.dim())
        op.common_device(named)
        own = next((t.dtype for name, t in named.items() if op.tensors[name].dtype is None), torch.float32)
        for name, tensor in named.items():
            spec = op.tensors[name]
            op.check_dtype(name, tensor.dtype, accepted_dtypes(spec, own, any_floats))
            if not fits(spec, tensor.shape, expected := shape_of(spec, first.shape, dim)):
                relation = "broadcast to" if spec.broadcasts else "have"
                raise InputError(
                    f"{op.name}: {name} has the shape {tuple(tensor.shape)}, but with {next(iter(named))} of shape "
                    f"{tuple(first.shape)} and dim={scalars[-1]} it must {relation} {expected}"
                )
        if self._least_width and first.shape[dim] < self._least_width:
            raise InputError(
                f"{op.name}: dim={scalars[-1]} of the shape {tuple(first.shape)} must have a size of at least "
                f"{self._least_width}"
            )
        dtypes = result_dtypes(op, tensors, scalars, own)
        results = {name: (shape_of(spec, first.shape, dim), dtypes[name]) for name, spec in op.results.items()}
        return Rows(op, first.shape, dim, own, first.device, results)

    def backward(self, reads: Tensors, wanted: Wanted, scalars: Scalars) -> Frame:
        op, results = self.declaration, gradient_specs(self.declaration, wanted)
        shapes = {name: t.shape for name, t in zip(op.backward_reads, reads, strict=True) if t is not None}
        shapes |= {name: spec[0] for name, spec in results.items() if spec}
        shape = next(shape for name, shape in shapes.items() if is_whole_row(op.specs[name]))
        device = next(grad.device for grad in reads if grad is not None)
        return Rows(op, shape, scalars[-1] % len(shape), own_dtypes(op, reads, wanted)[0], device, results)

    def axis_labels(self, tensors: Tensors, scalars: Scalars) -> Sequence[Labels]:
        rank = tensors[0].dim()
        dim = scalars[-1] % rank
        by_extent: dict[str | None, Labels] = {
            "row": [None if axis == dim else axis for axis in range(rank)],
            "per_row": [axis for axis in range(rank) if axis != dim],
            "column": [None],
            "number": [],
        }
        specs = *self.declaration.tensors.values(), *self.declaration.results.values()
        return [
            by_extent[spec.extent][rank - t.dim() if spec.broadcasts and t is not None else 0 :]
            for spec, t in zip(specs, tensors, strict=True)
        ]

    def batched(
        self, returned: Sequence[str], size: int, tensors: Tensors, dims: Sequence[int | None], scalars: Scalars
    ) -> Sequence[Any] | None:
        moved: list[Any] = []
        for spec, tensor, dim in zip(self.declaration.tensors.values(), tensors, dims, strict=True):
            if spec.extent in ("column", "number") and dim is not None:  # each sample has weights of its own
                return None
            if spec.broadcasts:
                if dim is not None:
                    tensor = tensor.movedim(dim, 0)[(slice(None), *[None] * (moved[0].dim() - tensor.dim()))]
                if tensor is not None and tensor.dim() + (dim is None) > moved[0].dim():
                    return None  # the batch axis would hide that it has too many; a sample's call refuses it
            elif tensor is not None and spec.extent not in ("column", "number"):
                tensor = tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
            moved.append(tensor)
        return (
            *moved,
            *scalars[:-1],
            checked_dim(self.declaration.name, scalars[-1], moved[0].shape[1:], moved[0].dim() - 1) + 1,
        )
