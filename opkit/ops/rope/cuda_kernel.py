import torch
from torch import Tensor

from opkit.core import ceil_div
from opkit.core.custom import Call, Gpu, Variant, any_view, int32, int64, real, view

PTX = "rope"
FORWARD = BACKWARD = "rope_turn"

KERNELS = {
    FORWARD: {
        **{"x": view(4), "cos": any_view(4), "sin": any_view(4), "out": view(4)},
        **dict.fromkeys(("rows", "middle", "inner", "half", "width"), int64),
        **{"interleaved": int32, "sign": real},
    }
}
_THREADS = 256


def variants(dtype: torch.dtype) -> list[Variant]:
    return [Variant("packed", {"packed": True}), Variant("single", {"packed": False})]


def _is_packed(tensor: Tensor, pack: int) -> bool:
    *outer, inner = tensor.stride()
    return inner == 1 and tensor.data_ptr() % 16 == 0 and all(n % pack == 0 for n in (*outer, tensor.shape[-1]))


def _turn(gpu: Gpu, t: Call, tensors: list[Tensor], sign: int) -> None:
    """The kernel takes three leading axes with any strides, so a table that they share is never copied."""
    if tensors[0].dim() > 4:
        axis = min(range(tensors[0].dim() - 1), key=tensors[0].size)
        for parts in zip(*(each.unbind(axis) for each in tensors), strict=True):
            _turn(gpu, t, list(parts), sign)
        return
    x, cos, sin, out = (each[(None,) * (4 - each.dim())] for each in tensors)
    pack, (outer, middle, inner, width) = 16 // x.itemsize, x.shape
    packed = {cos.dtype, sin.dtype} <= {x.dtype, gpu.real} and all(
        _is_packed(each, pack) for each in (x, cos, sin, out)
    )
    lanes = min(max(t.sizes.R // (pack if packed else 1), 1), 32)
    rows, block = outer * middle * inner, (lanes, _THREADS // lanes)
    arguments = x, cos, sin, out, rows, middle, inner, t.sizes.R, width, t.interleaved, sign
    gpu.launch(FORWARD, ceil_div(rows, block[1]), block, *arguments, variant="packed" if packed else "single")


def forward(gpu: Gpu, t: Call) -> None:
    _turn(gpu, t, [t.x, t.cos, t.sin, t.out], 1)


def backward(gpu: Gpu, t: Call) -> None:
    _turn(gpu, t, [t.grad_out, t.cos, t.sin, t.grad_x], -1)
