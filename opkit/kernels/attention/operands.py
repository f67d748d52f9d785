"""An attention call's tensors as the kernels see them: [batch, row, head, token, last]."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from opkit.core import ceil_div
from opkit.core.custom import Call, Gpu


class Operands:
    """`leading` is the shape before the tokens."""

    def __init__(self, gpu: Gpu, t: Call, leading: Sequence[int]) -> None:
        self._gpu, self._t, self._leading = gpu, t, tuple(leading)
        self.slices = (prod(leading[:-2]), *(1, *leading)[-2:])

    def order_for(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The three slice axes, with the longest one that a bias of this shape is the same along as the rows."""
        rows = max((1, 0, 2), key=lambda axis: self.slices[axis] // shape[axis])
        batch, head = (axis for axis in range(3) if axis != rows)
        return batch, rows, head

    def viewed(self, name: str) -> Tensor:
        tensor: Tensor = getattr(self._t, name)
        return tensor.reshape(*self.slices, *tensor.shape[len(self._leading) :])

    def unexpanded(self, tensor: Tensor) -> Tensor:
        """A bias or mask with five axes, and the size 1 along those that it was expanded on."""
        tensor = tensor[(None,) * (5 - tensor.dim())]
        tensor = tensor[tuple(slice(1) if stride == 0 else slice(None) for stride in tensor.stride())]
        if prod(tensor.shape[:-4]) > 1:
            tensor = tensor.expand(*self._leading[:-2], *tensor.shape[-4:])
        return tensor.reshape(prod(tensor.shape[:-4]), *tensor.shape[-4:])

    def per_key(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """An unexpanded tensor without its axis of queries, and dense along the keys."""
        dense = tensor[..., 0, :].expand(-1, -1, -1, self._t.sizes.K).to(dtype).contiguous()
        return dense.expand(*self.slices, -1)

    def input(self, name: str) -> Tensor:
        """A view, unless the tokens are not whole, aligned packs of 16 bytes."""
        tensor = self.viewed(name)
        if in_packs(tensor):
            return tensor
        padded = self._padded(tensor, zero=True)
        padded[..., : tensor.shape[-1]] = tensor
        return padded

    def output(self, name: str) -> Tensor | None:
        """Where a kernel writes the result `name`. `finish` moves it there if this is not the result itself."""
        if (result := getattr(self._t, name)) is None:
            return None
        tensor = self.viewed(name)
        return tensor if tensor.data_ptr() == result.data_ptr() and in_packs(tensor) else self._padded(result, False)

    def finish(self, name: str, written: Tensor | None) -> None:
        result = getattr(self._t, name)
        if written is not None and written.data_ptr() != result.data_ptr():
            result.copy_(written[..., : result.shape[-1]].reshape(result.shape))

    def slices_of(self, gradient: Tensor) -> tuple[int, ...]:
        """The slice axes of a bias's gradient: 1 where it is a sum over the whole axis."""
        shape = (1, 1, 1, 1, *gradient.shape)
        return (self.slices[0] if prod(shape[:-4]) > 1 else 1, *shape[-4:-2])

    def sum_into(self, gradient: Tensor, sums: Any) -> None:
        if sums.shape[0] == self.slices[0]:
            sums = sums.view(*self._leading[:-2], *sums.shape[1:])
        shape = (*[1] * (sums.dim() - gradient.dim()), *gradient.shape)
        gradient.copy_(sums.sum_to_size(shape[-sums.dim() :]).view(gradient.shape))

    def _padded(self, like: Tensor, zero: bool) -> Tensor:
        pack = 16 // like.itemsize
        shape = (*self.slices, like.shape[-2], ceil_div(like.shape[-1], pack) * pack)
        return self._gpu.scratch(shape, like.dtype, zero)


def in_packs(tensor: Tensor) -> bool:
    steps = [stride for size, stride in zip(tensor.shape[:-1], tensor.stride(), strict=False) if size > 1]
    whole = not any(count * tensor.itemsize % 16 for count in (tensor.shape[-1], *steps))
    return whole and tensor.stride(-1) == 1 and tensor.data_ptr() % 16 == 0
