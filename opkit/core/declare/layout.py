"""Shapes, strides and dtypes by torch's rules. Sizes may be symbolic."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from opkit.backends.torch_private import is_view
from opkit.backends.torch_versions import guard_or_false

Shape = Sequence[int]

ALIGNMENT = 16  # bytes. A plan may depend on an address modulo this.


class Layout(NamedTuple):
    """A tensor without its memory: one that is yet to be made, as a cached plan holds it."""

    shape: Shape
    strides: Shape
    dtype: torch.dtype
    device: torch.device

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    def lies_as(self, strides: Shape) -> bool:
        return all(
            size <= 1 or own == other for size, own, other in zip(self.shape, self.strides, strides, strict=True)
        )

    def adopt(self, value: Tensor, others: Sequence[Tensor | None]) -> Tensor:
        """`value` in this layout. It is copied if it differs, or if one of `others` has its memory."""
        storage, exact = value.untyped_storage(), value.stride() == tuple(self.strides)
        taken = [0, *[other.untyped_storage().data_ptr() for other in others if other is not None]]
        whole = storage.nbytes() == value.nbytes and storage.data_ptr() not in taken
        alike = (value.shape, value.dtype, value.device) == (tuple(self.shape), self.dtype, self.device)
        if not (whole and alike and (exact or self.lies_as(value.stride()))):
            return self.empty().copy_(value)
        if exact and not is_view(value):
            return value
        # A tensor of its own: autograd forbids changing a view that a function returned.
        return torch.empty(0, dtype=self.dtype, device=self.device).set_(storage, 0, self.shape, self.strides)


def broadcast_shape(shapes: Sequence[Shape]) -> tuple[int, ...] | None:
    """None if they do not broadcast."""
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis in range(-len(shape), 0):
            if surely(shape[axis] == result[axis]) or surely(shape[axis] == 1):
                continue
            if surely(result[axis] == 1):
                result[axis] = shape[axis]
            elif surely(shape[axis] != result[axis]):
                return None
    return tuple(result)


def surely(condition: bool | torch.SymBool) -> bool:
    """False also for what cannot be known: a size that depends on data, under torch.compile."""
    if isinstance(condition, torch.SymBool) or is_dynamo_compiling():
        return guard_or_false(condition)
    return bool(condition)


def same_shape(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(surely(x == y) for x, y in zip(a, b, strict=True))


def promoted_dtype(tensors: Sequence[Tensor]) -> torch.dtype:
    """0-d tensors count only when there is no other."""
    deciding = [tensor for tensor in tensors if tensor.dim()] or tensors
    return reduce(torch.promote_types, [tensor.dtype for tensor in deciding])


def broadcast_strides(shape: Shape, own_shape: Shape, own_strides: Shape) -> list[int]:
    """The strides that view a tensor as `shape`: 0 along each axis that is broadcast."""
    missing = len(shape) - len(own_shape)
    return [0] * missing + [
        0 if surely(size == 1) and not surely(full == 1) else stride
        for size, stride, full in zip(own_shape, own_strides, shape[missing:], strict=True)
    ]


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> list[int]:
    """The strides of a dense tensor whose axes lie in `order`, innermost first; by default, contiguous."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape))) if order is None else order:
        strides[axis] = step
        step = step * torch.sym_max(shape[axis], 1)
    return strides


def result_strides(shape: Shape, tensors: Sequence[Tensor]) -> list[int]:
    """The strides that torch gives an element-wise result: its axes lie as the inputs' do, the first deciding."""
    if all(same_shape(tensor.shape, shape) for tensor in tensors):
        if all(tensor.is_contiguous() for tensor in tensors):
            return dense_strides(shape)
        if len(shape) == 4 and all(tensor.is_contiguous(memory_format=torch.channels_last) for tensor in tensors):
            return dense_strides(shape, (1, 3, 2, 0))
        strides = tensors[0].stride()
        if all(same_shape(tensor.stride(), strides) for tensor in tensors) and _is_dense(shape, strides):
            return list(strides)
    views = [broadcast_strides(shape, tensor.shape, tensor.stride()) for tensor in tensors]
    return dense_strides(shape, _axis_order(shape, views))


def strides_like(shape: Shape, like: Tensor | None) -> list[int]:
    """Dense strides whose axes lie as those of `like` do, though their sizes may differ. Contiguous without one."""
    if like is None or like.is_contiguous():
        return dense_strides(shape)
    return dense_strides(shape, _axis_order(like.shape, [like.stride()]))


def _is_dense(shape: Shape, strides: Shape) -> bool:
    order = _axis_order(shape, [strides])
    expected = dense_strides(shape, [axis for axis in order if not surely(shape[axis] == 1)])
    return all(surely(shape[axis] == 1) or surely(strides[axis] == expected[axis]) for axis in order)


def _axis_order(shape: Shape, views: Sequence[Shape]) -> list[int]:
    """Innermost first. An insertion sort, because two axes may have no order: a stride of 0 says nothing."""

    def lies_outside(a: int, b: int) -> bool | None:
        for strides in views:
            if surely(strides[a] == 0) or surely(strides[b] == 0):
                continue
            if surely(strides[a] < strides[b]):
                return False
            if surely(strides[a] > strides[b]) or surely(shape[a] > shape[b]):
                return True
        return None

    order = list(reversed(range(len(shape))))
    for start in range(1, len(order)):
        moving = start
        for earlier in reversed(range(start)):
            outside = lies_outside(order[earlier], order[moving])
            if outside:
                order[earlier], order[moving] = order[moving], order[earlier]
                moving = earlier
            elif outside is not None:
                break
    return order


def layout_key(tensors: Sequence[Tensor | None]) -> tuple[object, ...]:
    """All that a launch plan may depend on."""
    return tuple(
        [
            None if t is None else (t.shape, t.stride(), t.dtype, t.get_device(), t.data_ptr() % ALIGNMENT)
            for t in tensors
        ]
    )
