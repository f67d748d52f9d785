"""The emulator's own tensor map, which runtime/copies.h reads."""

import struct
from collections.abc import Sequence

import torch
from torch import Tensor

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


def encoded(tensor: Tensor, box: Sequence[int], swizzle: int) -> bytes:
    def axes(values: Sequence[int]) -> list[int]:
        return [*reversed(values), *[0] * (5 - len(values))]

    strides = axes([stride * tensor.itemsize for stride in tensor.stride()])
    sizes, name = (*axes(tensor.shape), *axes(box)), _TYPES.get(tensor.dtype, b"u8")
    result = _Map(struct.pack("6Q13I8s20x", tensor.data_ptr(), *strides, _MARK, tensor.dim(), swizzle, *sizes, name))
    result.tensor = tensor
    return result
