"""What each `precision` rounds to. The formula and the launches both read it from here."""

import torch

from opkit.core import Format
from opkit.kernels.products import tf32_allowed

PRECISIONS = (None, "ieee", "tf32", "bfloat16")  # the op's scalar is an index into these


def is_narrow(precision: int, dtype: torch.dtype) -> bool:
    """Whether the products take 16-bit operands."""
    name = PRECISIONS[precision]
    return dtype.itemsize == 2 if name is None else name == "bfloat16" and dtype != torch.float64


def is_tf32(precision: int, dtype: torch.dtype) -> bool:
    """Whether the products of an fp32 x are TF32's, under torch's present setting."""
    name = PRECISIONS[precision]
    return dtype == torch.float32 and (tf32_allowed() if name is None else name == "tf32")


def operand_dtype(precision: int, dtype: torch.dtype) -> torch.dtype:
    """Of the projections' inputs and weights."""
    if is_narrow(precision, dtype):
        return dtype if dtype.itemsize == 2 else torch.bfloat16
    return torch.promote_types(dtype, torch.float32)


def plane_dtype(precision: int, dtype: torch.dtype) -> torch.dtype:
    """Of a, b and t. Never fp16: t can pass 65,504, and its gradient is then too small for fp16 too."""
    return torch.bfloat16 if is_narrow(precision, dtype) else operand_dtype(precision, dtype)


def operand_format(precision: int, dtype: torch.dtype) -> Format:
    return "tf32" if PRECISIONS[precision] == "tf32" and dtype != torch.float64 else operand_dtype(precision, dtype)


def plane_format(precision: int, dtype: torch.dtype) -> Format:
    return torch.bfloat16 if is_narrow(precision, dtype) else operand_format(precision, dtype)


def padded(tokens: int) -> int:
    """The side of a plane. cuBLAS's fast kernels need rows of whole 16-byte packs."""
    return (tokens + 7) // 8 * 8
