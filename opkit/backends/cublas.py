"""Matrix products straight from cuBLAS, for what torch's have no argument for: a precision, or a wider result."""

from ctypes import CDLL, byref, c_float, c_int, c_longlong, c_void_p
from functools import cache

import torch
from torch import Tensor

from opkit.errors import LaunchError

_TYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 14}  # cudaDataType
_COMPUTE_FP32, _COMPUTE_TF32 = 68, 77  # cublasComputeType_t
_DEFAULT_MATH, _DEFAULT_ALGORITHM = 0, -1


@cache
def _library() -> CDLL:
    """The copy that torch has loaded. CuPy's binding would point torch's handle at CuPy's own stream."""
    library = CDLL(f"libcublas.so.{str(torch.version.cuda).partition('.')[0]}")
    operand = c_void_p, c_int, c_int, c_longlong
    sizes, options = (c_int,) * 5, (c_int,) * 3
    library.cublasSetMathMode.argtypes = c_void_p, c_int
    library.cublasGemmStridedBatchedEx.argtypes = (
        c_void_p,
        *sizes,
        c_void_p,
        *operand,
        *operand,
        c_void_p,
        *operand,
        *options,
    )
    return library


def multiply(left: Tensor, right: Tensor, out: Tensor, *, add: bool = False, tf32: bool = False) -> Tensor:
    """Write or add `left @ right` to the contiguous `out`, with sums in fp32. All are matrices, or all are batches."""
    if not (left.numel() and right.numel()):
        return out if add else out.zero_()
    # cuBLAS reads columns first, so it is asked for the transposed product.
    (right, right_swapped, right_operand), (left, left_swapped, left_operand) = _operand(right), _operand(left)
    with torch.cuda.device(out.device):
        # torch gives the handle its stream and workspace. Each thread has its own, whose mode torch sets at each use.
        handle = torch.cuda.current_blas_handle()
        status = _library().cublasSetMathMode(handle, _DEFAULT_MATH) or _library().cublasGemmStridedBatchedEx(
            *(handle, right_swapped, left_swapped, out.shape[-1], out.shape[-2], left.shape[-1]),
            *(byref(c_float(1)), *right_operand, *left_operand),
            *(byref(c_float(add)), *_operand(out)[2]),
            *(out.shape[:-2].numel(), _COMPUTE_TF32 if tf32 else _COMPUTE_FP32, _DEFAULT_ALGORITHM),
        )
    if status:
        raise LaunchError(f"cuBLAS gave the status {status} for {tuple(left.shape)} @ {tuple(right.shape)}")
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
