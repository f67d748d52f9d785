"""The shape rule of custom ops, which follows from the layouts that they declare."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from opkit.core.custom import sharding
from opkit.core.custom.derived import DerivedBackward
from opkit.core.custom.signature import Signature, Sizes
from opkit.core.declare import layout
from opkit.core.declare.counted import refuse_counting
from opkit.core.declare.declaration import Declaration, Scalars, Spec, Tensors, Wanted
from opkit.core.declare.layout import Shape
from opkit.core.declare.rule import Frame, ShapeRule, gradient_specs
from opkit.core.declare.sharding import Labels
from opkit.errors import FolderError


@dataclass
class Resolved(Frame):
    op: Declaration
    dtype: torch.dtype
    device: torch.device
    made: Mapping[str, Spec]  # forward's results, also in backward
    results: Mapping[str, Spec | None]
    sizes: Sizes
    given: frozenset[str]  # the inputs that are not None
    uncounted: Sequence[str] = ()

    def for_flops(self) -> Sizes:
        return Sizes(**{"given": self.given, **vars(self.sizes)})  # an axis may have that name, and keeps it

    def with_sizes(self, found: Mapping[str, Any]) -> "Resolved":
        """With these sizes for some of the uncounted axes."""
        sizes, specs = Sizes(**{**vars(self.sizes), **found}), self.op.results
        made = {name: (sizes.shape_of(specs[name]), dtype) for name, (_, dtype) in self.made.items()}
        left = [axis for axis in self.uncounted if axis not in found]
        return replace(self, made=made, results=made, sizes=sizes, uncounted=left)

    def as_in(self, named: Mapping[str, Any]) -> "Resolved":
        """With each uncounted axis as in the first of these tensors that has it, or else empty."""
        if not self.uncounted:
            return self
        lengths = [
            dict(zip(self.op.specs[name].axes, tensor.shape, strict=False))
            for name, tensor in named.items()
            if isinstance(tensor, Tensor)
        ]
        return self.with_sizes({a: next((each[a] for each in lengths if a in each), 0) for a in self.uncounted})

    def fitted(self, results: Sequence[Any]) -> "Resolved":
        return self.as_in(dict(zip(self.results, results, strict=True)))

    def traced(self) -> "Resolved":
        if not self.uncounted:
            return self
        try:
            tracer = torch.library.get_ctx()
        except RuntimeError:  # torch's way to say that the tensors are not fake
            refuse_counting(self.op.name, self.uncounted, "on meta tensors")
        return self.with_sizes({axis: tracer.new_dynamic_size() for axis in self.uncounted})

    def strides(self, name: str, shape: Shape, reads: Tensors) -> Shape:
        """A result lies as the input that it is `like`, and a gradient as its input if that was saved."""
        op = self.op
        like, names = (
            (op.results[name].like, op.tensors)
            if name in op.results
            else (name.removeprefix("grad_"), op.backward_reads)
        )
        return layout.strides_like(shape, dict(zip(names, reads, strict=False)).get(like or ""))

    def stored(self, name: str, tensor: Tensor | None) -> Tensor | None:
        """An output that was not used has zeros as its gradient, which take no memory."""
        if tensor is not None or name not in self.op.incoming:
            return tensor
        shape, dtype = self.made[name.removeprefix("grad_")]
        return torch.zeros((), dtype=dtype, device=self.device).expand(shape)

    def result(self, name: str, value: Any, shape: Shape, reads: Tensors) -> Tensor:
        if callable(value) and name not in self.op.results:  # a gradient that is computed only if it is needed
            value = value()
        if isinstance(value, Tensor) and layout.same_shape(value.shape, shape):
            return value
        found = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
        if name in self.op.results:
            raise FolderError(f"{self.op.source.cpu.__file__}: forward gave {found} as {name}, whose shape is {shape}")
        if value is None:
            return torch.zeros(shape, dtype=self.dtype, device=self.device)
        joint = layout.broadcast_shape([value.shape, shape]) if isinstance(value, Tensor) else None
        if joint is not None and layout.same_shape(joint, value.shape):
            summed: Tensor = value.sum_to_size(shape)
            return summed
        raise FolderError(
            f"{self.op.source.folder}: backward gave {found} as the gradient of {name.removeprefix('grad_')}, "
            f"whose shape is {tuple(shape)}"
        )


class ByLayouts(ShapeRule):
    """`reads` names the tensors and the axes that cpu_kernel.py's `backward` takes."""

    def __init__(
        self,
        op: Declaration,
        signature: Signature,
        reads: Sequence[str],
        independent: Sequence[str],
        check: Callable[[Any], None] | None,
    ) -> None:
        self.declaration, self._signature, self._independent, self._check = op, signature, independent, check
        self.forward_takes, self.backward_takes = (*op.tensors, *op.scalars), (*op.incoming, *reads, *op.scalars)
        self.may_count = bool(signature.counted)
        self.reads_real_scalars = bool(
            check or signature.derived or any(callable(s.dtype) for s in op.results.values())
        )

    def forward(self, tensors: Tensors, scalars: Scalars, *, any_floats: bool = False) -> Resolved:
        op, present = self.declaration, self.declaration.present(tensors)
        given = {name: (t.shape, t.dtype) for name, t in present.items()}
        resolved = self._resolved(given, scalars, op.common_device(present))
        self._signature.check_dtypes(given, resolved.dtype, any_floats=any_floats)
        if self._check:
            named = zip(self.forward_takes, (*tensors, *scalars), strict=True)
            self._check(SimpleNamespace(**dict(named), sizes=resolved.sizes))
        return resolved

    def backward(self, reads: Tensors, wanted: Wanted, scalars: Scalars) -> Resolved:
        op = self.declaration
        named = dict(zip((*op.backward_reads, *op.stand_ins), reads, strict=True))
        present = op.present([named[name] for name in op.tensors])
        given = {name: (t.shape[:-1] if name in op.stand_ins else t.shape, t.dtype) for name, t in present.items()}
        resolved = self._resolved(given, scalars, next(iter(present.values())).device).as_in(named)
        resolved.results = gradient_specs(op, wanted)
        return resolved

    def narrowed(self, backward: Callable[..., Any], reads: Tensors, wanted: Wanted) -> Callable[..., Any]:
        return backward.narrowed(reads, wanted) if isinstance(backward, DerivedBackward) else backward

    def _resolved(self, given: Mapping[str, Spec], scalars: Scalars, device: torch.device) -> Resolved:
        op, signature, named = (
            self.declaration,
            self._signature,
            dict(zip(self.declaration.scalars, scalars, strict=True)),
        )
        sizes, own = signature.sizes(given, named), signature.own_dtype(given)
        made = {name: signature.result(spec, given, sizes, own, named) for name, spec in op.results.items()}
        uncounted = [axis for axis in signature.counted if sizes[axis] is None]
        return Resolved(op, own, device, made, made, sizes, frozenset(given), uncounted)

    def axis_labels(self, tensors: Tensors, scalars: Scalars) -> Sequence[Labels]:
        specs = *self.declaration.tensors.values(), *self.declaration.results.values()
        return [sharding.axis_labels(spec, t, self._independent) for spec, t in zip(specs, tensors, strict=True)]

    def batched(
        self, returned: Sequence[str], size: int, tensors: Tensors, dims: Sequence[int | None], scalars: Scalars
    ) -> Sequence[Any] | None:
        """The batch joins "..." if each batched input and each of `returned` has one."""
        moved = [t if dim is None else t.movedim(dim, 0) for t, dim in zip(tensors, dims, strict=True)]
        example = [
            t if dim is None else t.new_empty(()).expand(t.shape[1:]) for t, dim in zip(moved, dims, strict=True)
        ]
        frame = self.forward(example, scalars)  # with its batch axis, a shape that lacks an axis would pass
        refuse_counting(self.declaration.name, frame.uncounted, "under vmap")
        if not all(self.declaration.results[name].leading for name in returned):
            return None
        joined = []
        for tensor, dim, spec in zip(moved, dims, self.declaration.tensors.values(), strict=True):
            if dim is not None:
                if not spec.leading:
                    return None
                tensor = tensor[(slice(None), *[None] * (len(frame.sizes.shape_of(spec)) + 1 - tensor.dim()))]
            elif tensor is not None and spec.leading and not spec.broadcasts:
                tensor = tensor.expand(size, *tensor.shape)
            joined.append(tensor)
        return *joined, *scalars
