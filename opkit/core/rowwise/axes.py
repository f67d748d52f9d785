"""torch's ways of naming the axes of a row, turned into the one axis that a row-wise op takes."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from opkit.backends.torch_private import jit_tracing
from opkit.core.declare import layout
from opkit.core.declare.declaration import Declaration, as_returned
from opkit.core.declare.domains import as_number
from opkit.core.declare.sharding import is_dtensor
from opkit.core.rowwise.rule import checked_dim, fits
from opkit.errors import InputError

Call = Callable[..., Any]  # the op, which takes one axis as its last argument


class NamedAxes:
    def __init__(self, op: Declaration, ignores_order: bool) -> None:
        self._op, self._name, self._ignores_order = op, op.name, ignores_order
        self._names, self._extents = list(op.tensors), [spec.extent for spec in op.tensors.values()]
        self._gives_rows = [op.outputs[name].extent == "row" for name in op.returned]

    def along(self, call: Call, dim: int | Sequence[int] | None, args: Sequence[Any], keepdim: bool) -> Any:
        first, count = args[0], len(self._names)
        if isinstance(first, Proxy):
            if dim is None or isinstance(dim, Sequence):
                raise InputError(
                    f"{self._name}: torch.fx.symbolic_trace knows no shapes, so dim must be one axis, not {dim}"
                )
            return self._each_output(call(*args, dim), lambda t: t, lambda t: t.unsqueeze(dim) if keepdim else t)
        if type(dim) is int and isinstance(first, Tensor) and first.dim() and not keepdim:
            return call(*args, dim)
        self._op.check_dense(self._names[0], first)
        shape, named = first.shape, () if dim is None else dim if isinstance(dim, Sequence) else (dim,)
        dims = sorted([checked_dim(self._name, d, shape, max(len(shape), 1)) for d in named]) or list(range(len(shape)))
        if len(set(dims)) != len(dims):
            raise InputError(f"{self._name}: dim={dim} names an axis twice")
        if not shape:  # as in torch, a 0-d tensor is one row of one value
            described = zip(self._extents, args[:count], strict=True)
            rows = [t[None] if isinstance(t, Tensor) and extent == "row" else t for extent, t in described]
            return self._each_output(call(*rows, *args[count:], 0), lambda t: t.squeeze(0), lambda t: t)

        start = dims[0]
        if self._ignores_order and len(dims) > 1:
            dims = _outermost_first(first, dims)
        sizes, together = [shape[d] for d in dims], list(range(start, start + len(dims)))
        if len(dims) > 1:
            self._op.refuse_copy("it joins several axes into one")
            args = [*self._joined(args, dims, together, f"with dim={dim}"), *args[count:]]
        kept = [1 if axis in dims else size for axis, size in enumerate(shape)]
        return self._each_output(
            call(*args, start),
            lambda t: t if len(dims) == 1 else t.unflatten(start, sizes).movedim(together, dims).contiguous(),
            lambda t: t.view(kept) if keepdim else t,
        )

    def over(self, call: Call, normalized_shape: int | Sequence[int], args: Sequence[Any]) -> Any:
        first, traced = args[0], is_dynamo_compiling()
        # The usual call, with nothing to spare: on small tensors, this Python is much of its time.
        if (
            not traced
            and type(first) is Tensor
            and not first.is_nested
            and not jit_tracing()
            and (shape := first.shape)
        ):
            width = shape[-1]
            if type(normalized_shape) in (int, tuple, list, type(shape)) and normalized_shape in (
                (width,),
                [width],
                width,
            ):
                return call(*args, -1)
        sizes = tuple(
            map(as_number, normalized_shape if isinstance(normalized_shape, Sequence) else (normalized_shape,))
        )
        if isinstance(first, Proxy) or (not traced and jit_tracing()):
            return self._over_symbolically(call, len(sizes), args)
        self._op.check_dense(self._names[0], first)
        shape = first.shape
        if not 0 < len(sizes) <= len(shape) or any(layout.surely(shape[i] != sizes[i]) for i in range(-len(sizes), 0)):
            raise InputError(
                f"{self._name}: normalized_shape={sizes} is not the end of the input's shape {tuple(shape)}"
            )
        return call(*args, -1) if len(sizes) == 1 else self.along(call, range(-len(sizes), 0), args, keepdim=False)

    def _over_symbolically(self, call: Call, count: int, args: Sequence[Any]) -> Any:
        """For torch.fx, which knows no sizes, and torch.jit.trace, under which they are tensors."""
        if count == 1:
            return call(*args, -1)
        self._op.refuse_copy("it joins several axes into one")
        starts = [-count if extent == "row" else 0 if extent == "column" else None for extent in self._extents]
        described = zip(args, self._op.tensors.values(), strict=False)
        whole = [t.expand_as(args[0]) if spec.broadcasts and t is not None else t for t, spec in described]
        joined = [t if t is None or start is None else t.flatten(start) for t, start in zip(whole, starts, strict=True)]
        return self._each_output(call(*joined, *args[len(joined) :], -1), lambda t: t.view_as(args[0]), lambda t: t)

    def _each_output(self, results: Any, row: Any, per_row: Any) -> Any:
        several = len(self._gives_rows) > 1
        return as_returned(
            [
                (row if is_row else per_row)(results[i] if several else results)
                for i, is_row in enumerate(self._gives_rows)
            ]
        )

    def _joined(self, args: Sequence[Any], dims: list[int], together: list[int], why: str) -> list[Any]:
        """The tensors with `dims` as one axis. That is a view unless those axes lie apart in memory."""
        joined, shape = [], args[0].shape
        for (name, spec), tensor in zip(self._op.tensors.items(), args[: len(self._names)], strict=True):
            if isinstance(tensor, Tensor) and (extent := spec.extent) in ("row", "column"):
                # Joining would hide shapes that differ.
                if not fits(spec, tensor.shape, expected := [shape[d] for d in dims] if extent == "column" else shape):
                    relation = "broadcast to" if spec.broadcasts else "have"
                    shapes = f"{tuple(tensor.shape)}, but {why} it must {relation} {tuple(expected)}"
                    raise InputError(f"{self._name}: {name} has the shape {shapes}")
                if extent == "column":
                    tensor = _whole_along(tensor, range(tensor.dim())).flatten()
                else:
                    tensor = tensor.expand(shape) if spec.broadcasts else tensor
                    tensor = _whole_along(tensor, dims).movedim(dims, together).flatten(together[0], together[-1])
            joined.append(tensor)
        return joined


def _outermost_first(tensor: Tensor, dims: list[int]) -> list[int]:
    """Sorted by counting, since strides may be symbolic."""
    if tensor.is_contiguous():
        return dims
    strides = tensor.stride()
    return sorted(dims, key=lambda d: len([other for other in dims if layout.surely(strides[other] > strides[d])]))


def _whole_along(tensor: Tensor, dims: Sequence[int]) -> Tensor:
    """The tensor with these axes gathered if it is a DTensor, which cannot join axes that are sharded."""
    if not is_dtensor(tensor):
        return tensor
    from opkit.core.binding import shards

    gathered: Tensor = shards.gathered(tensor, dims)
    return gathered
