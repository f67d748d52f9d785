"""The emulator's own tensor map, which runtime/copies.h reads."""

import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opkit.backends.device import Mapper

_MARK = 0x70616D74
_TYPES = {
    torch.float16: b"f16",
    torch.bfloat16: b"bf16",
    torch.float32: b"f32",
    torch.float64: b"f64",
    torch.int32: b"s32",
    torch.int64: b"s64",
}


class _Map(bytes):
    """A launch may touch the tensors that its arguments carry."""

    tensor: Tensor


def mapper(tensor: Tensor, box: Sequence[int], swizzle: int) -> Mapper:
    def axes(values: Sequence[int]) -> list[int]:
        return [*reversed(values), *[0] * (5 - len(values))]

    strides = axes([stride * tensor.itemsize for stride in tensor.stride()])
    sizes, name = (*axes(tensor.shape), *axes(box)), _TYPES.get(tensor.dtype, b"u8")
    layout = struct.pack("5Q13I8s20x", *strides, _MARK, tensor.dim(), swizzle, *sizes, name)

    def at(address: Any) -> bytes:
        result = _Map(struct.pack("Q", address) + layout)
        result.tensor = address.tensor
        return result

    return at
