"""Small CPU tensors whose offsets need more than 32 bits. The pages between their values are never touched."""

import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

from opkit.core import ceil_div

_REACH = 2**32  # elements, so that an unsigned offset wraps too
_STEP = 4096  # a stride of whole steps keeps every alignment
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Python names it from 3.13


class NoAddressSpaceError(Exception):
    """The system refuses so large a mapping."""


def can_be_far(shape: Sequence[int], axis: int) -> bool:
    """`axis` is negative: it counts from the last."""
    return len(shape) >= -axis and shape[axis] > 1 and 0 not in shape


def far_apart(values: Tensor, axis: int) -> Tensor:
    """A copy whose last slice along `axis` lies over 2^32 elements past its first. From four slices on, the stride
    itself fits an int32, so only its product with an index does not."""
    one_slice = values.select(axis, 0).contiguous()
    stride = ceil_div(_REACH, (values.shape[axis] - 1) * _STEP) * _STEP
    strides = list(one_slice.stride())
    strides.insert(values.dim() + axis, stride)
    size = (stride * (values.shape[axis] - 1) + one_slice.numel()) * values.itemsize
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    except OSError as error:
        raise NoAddressSpaceError(f"it needs {size >> 30} GiB of address space: {error}") from None
    return torch.frombuffer(memory, dtype=values.dtype).as_strided(values.shape, strides).copy_(values).detach()
