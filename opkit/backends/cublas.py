"""Matrix products straight from cuBLAS, for what torch's have no argument for: a precision, or a wider result."""

from array import array

import torch
from torch import Tensor

_TYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 14}  # cudaDataType
_COMPUTE_FP32, _COMPUTE_TF32 = 68, 77  # cublasComputeType_t
_DEFAULT_MATH, _DEFAULT_ALGORITHM = 0, -1
_ONE, _ZERO = array("f", [1]), array("f", [0])


def multiply(left: Tensor, right: Tensor, out: Tensor, *, add: bool = False, tf32: bool = False) -> Tensor:
    """Write or add `left @ right` to the contiguous `out`, with sums in fp32. All are matrices, or all are batches."""
    from cupy_backends.cuda.libs import cublas

    if not (left.numel() and right.numel()):
        return out if add else out.zero_()
    # cuBLAS reads columns first, so it is asked for the transposed product.
    (right, right_swapped, right_operand), (left, left_swapped, left_operand) = _operand(right), _operand(left)
    with torch.cuda.device(out.device):
        # torch gives the handle its stream and workspace. Each thread has its own, whose mode torch sets at each use.
        handle = torch.cuda.current_blas_handle()
        cublas.setMathMode(handle, _DEFAULT_MATH)
        cublas.gemmStridedBatchedEx(
            *(handle, right_swapped, left_swapped, out.shape[-1], out.shape[-2], left.shape[-1]),
            *(_ONE.buffer_info()[0], *right_operand, *left_operand),
            *((_ONE if add else _ZERO).buffer_info()[0], *_operand(out)[2]),
            *(out.shape[:-2].numel(), _COMPUTE_TF32 if tf32 else _COMPUTE_FP32, _DEFAULT_ALGORITHM),
        )
    return out


def _operand(matrices: Tensor) -> tuple[Tensor, int, tuple[int, int, int, int]]:
    """The tensor or a copy, whether its columns lie in one piece, and its address, type, pitch and batch stride."""
    for swapped, view in enumerate((matrices, matrices.mT)):
        rows, width = view.shape[-2:]
        pitch = view.stride(-2) if rows > 1 else width
        if (view.stride(-1) == 1 or width == 1) and pitch >= width:
            step = view.stride(0) if view.dim() == 3 else 0
            return matrices, swapped, (view.data_ptr(), _TYPES[view.dtype], pitch, step)
    return _operand(matrices.contiguous())
