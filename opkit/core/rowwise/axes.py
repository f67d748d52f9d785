"""torch's ways of naming the axes of a row, turned into the one axis that a row-wise op takes."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.fx import Proxy

from opkit.core import layout
from opkit.core.domains import as_number
from opkit.core.sharding import whole_along
from opkit.errors import DimError, InputError, InputTypeError

if TYPE_CHECKING:
    from opkit.core.rowwise.op import Rowwise


def checked_dim(op: str, dim: int, shape: Sequence[int], rank: int) -> int:
    if not isinstance(dim := as_number(dim), (int, Integral)) or isinstance(dim, bool):
        raise InputTypeError(f"{op}: dim must be an integer, not {type(dim).__name__}")
    if not -rank <= dim < rank:
        raise DimError(f"{op}: dim={dim} is out of range for the shape {tuple(shape)}")
    return int(dim) % rank


def _first(op: Rowwise, args: Sequence[Any]) -> Tensor:
    if not isinstance(args[0], Tensor):
        raise op.not_a_tensor(next(iter(op.tensors)), args[0])
    op.check_dense(next(iter(op.tensors)), args[0])
    return args[0]


def _each_output(op: Rowwise, results: Any, row: Any, per_row: Any) -> Any:
    listed = [results[index] for index in range(len(op.outputs))] if len(op.outputs) > 1 else [results]
    roles = op.output_roles.values()
    return op.visible([(row if role.extent == "row" else per_row)(t) for role, t in zip(roles, listed, strict=True)])


def _check_shapes(op: Rowwise, args: Sequence[Any], columns: Sequence[int], why: str) -> None:
    """Before axes are joined, which would hide shapes that differ."""
    for (name, role), tensor in zip(op.tensors.items(), args[: len(op.tensors)], strict=True):
        expected = columns if role.extent == "column" else args[0].shape
        if isinstance(tensor, Tensor) and role.extent != "per_row" and not layout.same_shape(tensor.shape, expected):
            raise InputError(
                f"{op.name}: {name} has the shape {tuple(tensor.shape)}, but {why} it must have {tuple(expected)}"
            )


def along(op: Rowwise, dim: int | Sequence[int] | None, args: Sequence[Any], keepdim: bool) -> Any:
    if isinstance(args[0], Proxy):
        return _along_symbolically(op, dim, args, keepdim)
    shape = _first(op, args).shape
    if type(dim) is int and shape and not keepdim:
        return op(*args, dim)
    named = () if dim is None else dim if isinstance(dim, Sequence) else (dim,)
    dims = sorted([checked_dim(op.name, d, shape, max(len(shape), 1)) for d in named]) or list(range(len(shape)))
    if len(set(dims)) != len(dims):
        raise InputError(f"{op.name}: dim={dim} names an axis twice")
    if not shape:  # as in torch, a 0-d tensor is one row of one value
        rows = [
            t[None] if isinstance(t, Tensor) and role.extent == "row" else t
            for role, t in zip(op.tensors.values(), args[: len(op.tensors)], strict=True)
        ]
        return _each_output(op, op(*rows, *args[len(rows) :], 0), lambda t: t.squeeze(0), lambda t: t)

    start = dims[0]
    if op.ignores_order and len(dims) > 1:
        dims = _outermost_first(args[0], dims)
    sizes, together = [shape[d] for d in dims], list(range(start, start + len(dims)))
    if len(dims) > 1:
        _check_shapes(op, args, sizes, f"with dim={dim}")
        args = [*_joined(op, args, dims, together), *args[len(op.tensors) :]]
    kept = [1 if axis in dims else size for axis, size in enumerate(shape)]
    return _each_output(
        op,
        op(*args, start),
        lambda t: t if len(dims) == 1 else t.unflatten(start, sizes).movedim(together, dims).contiguous(),
        lambda t: t.view(kept) if keepdim else t,
    )


def _along_symbolically(op: Rowwise, dim: Any, args: Sequence[Any], keepdim: bool) -> Any:
    if dim is None or isinstance(dim, Sequence):
        raise InputError(f"{op.name}: torch.fx.symbolic_trace knows no shapes, so dim must be one axis, not {dim}")
    return _each_output(op, op(*args, dim), lambda t: t, lambda t: t.unsqueeze(dim) if keepdim else t)


def _over_symbolically(op: Rowwise, count: int, args: Sequence[Any]) -> Any:
    """For torch.fx, which knows no sizes, and torch.jit.trace, under which they are tensors."""
    if count == 1:
        return op(*args, -1)
    starts = [{"row": -count, "column": 0}.get(role.extent) for role in op.tensors.values()]
    joined = [t if t is None or start is None else t.flatten(start) for t, start in zip(args, starts, strict=False)]
    return _each_output(op, op(*joined, *args[len(joined) :], -1), lambda t: t.view_as(args[0]), lambda t: t)


def _outermost_first(tensor: Tensor, dims: list[int]) -> list[int]:
    """Sorted by counting, since strides may be symbolic."""
    if tensor.is_contiguous():
        return dims
    strides = tensor.stride()
    return sorted(dims, key=lambda d: len([other for other in dims if layout.surely(strides[other] > strides[d])]))


def _joined(op: Rowwise, args: Sequence[Any], dims: list[int], together: list[int]) -> list[Any]:
    """The tensors with `dims` as one axis. That is a view unless those axes lie apart in memory."""
    joined = []
    for role, tensor in zip(op.tensors.values(), args[: len(op.tensors)], strict=True):
        if isinstance(tensor, Tensor) and role.extent == "column":
            tensor = whole_along(tensor, range(tensor.dim())).flatten()
        elif isinstance(tensor, Tensor) and role.extent == "row":
            tensor = whole_along(tensor, dims).movedim(dims, together).flatten(together[0], together[-1])
        joined.append(tensor)
    return joined


def over(op: Rowwise, normalized_shape: int | Sequence[int], args: Sequence[Any]) -> Any:
    sizes = tuple(map(as_number, normalized_shape if isinstance(normalized_shape, Sequence) else (normalized_shape,)))
    if isinstance(args[0], Proxy) or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return _over_symbolically(op, len(sizes), args)
    shape = _first(op, args).shape
    if not 0 < len(sizes) <= len(shape) or any(layout.surely(shape[i] != sizes[i]) for i in range(-len(sizes), 0)):
        raise InputError(f"{op.name}: normalized_shape={sizes} is not the end of the input's shape {tuple(shape)}")
    return op(*args, -1) if len(sizes) == 1 else along(op, range(-len(sizes), 0), args, keepdim=False)
