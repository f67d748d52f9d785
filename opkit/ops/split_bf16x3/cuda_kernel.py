import torch
from torch import Tensor

from opkit.core import ceil_div
from opkit.core.custom import Call, Gpu, int64, view

PTX = "split_bf16x3"
FORWARD = "split_bf16x3_forward"
PACKED = "split_bf16x3_packed"

_PARAMETERS = {"x": view(2), "bias": view(1), "parts": view(3, torch.bfloat16), "rows": int64, "width": int64}
KERNELS = {FORWARD: _PARAMETERS, PACKED: _PARAMETERS}

_THREADS = 256


def _in_packs(tensor: Tensor | None) -> bool:
    """Whether each row of this fp32 tensor can be read 16 bytes at a time."""
    if tensor is None:
        return True
    *outer, inner = tensor.stride()
    return inner == 1 and tensor.data_ptr() % 16 == 0 and all(stride % 4 == 0 for stride in outer)


def forward(gpu: Gpu, t: Call) -> None:
    x, rows, width = t.folded("x"), t.sizes.batch, t.sizes.D
    symbol, per_thread = (PACKED, 8) if width % 8 == 0 and _in_packs(x) and _in_packs(t.bias) else (FORWARD, 1)
    blocks = ceil_div(rows * width, per_thread * _THREADS)
    gpu.launch(symbol, blocks, _THREADS, x, t.bias, t.folded("parts"), rows, width)
