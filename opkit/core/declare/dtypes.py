"""The one table of the dtypes that kernels know. It also writes their C++ enums."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class DType(NamedTuple):
    code: int  # what a kernel is told at run time
    name: str  # in the C++ enums, and at the end of a kernel's symbol
    cxx: str


DTYPES = {
    torch.float16: DType(0, "f16", "half"),
    torch.bfloat16: DType(1, "bf16", "bfloat16"),
    torch.float32: DType(2, "f32", "float"),
    torch.float64: DType(3, "f64", "double"),
    torch.int32: DType(4, "i32", "int"),
    torch.int64: DType(5, "i64", "int64"),
    torch.bool: DType(6, "boolean", "bool"),
    torch.int8: DType(7, "i8", "signed char"),
    torch.uint8: DType(8, "u8", "unsigned char"),
    torch.int16: DType(9, "i16", "short"),
    torch.float8_e4m3fn: DType(10, "e4m3", "float8_e4m3"),
    torch.float8_e5m2: DType(11, "e5m2", "float8_e5m2"),
}
BY_CODE = {entry.code: dtype for dtype, entry in DTYPES.items()}
# An op's own dtype is one of these, and only these have gradients. The others, fp8 too, are "discrete".
FLOATS = tuple(dtype for dtype in DTYPES if dtype.is_floating_point and dtype.itemsize > 1)

# In place of a dtype's code, a slot of a family's kernel may say that it holds a number, or nothing.
IMMEDIATE, ABSENT = len(DTYPES), len(DTYPES) + 1


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype that arithmetic on `dtype` runs in: float64 for float64, and else float32."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def stored_as(value: Tensor, dtype: torch.dtype) -> Tensor:
    """As a family's kernel stores a result. A discrete dtype gets its nearest value, and an integer 0 for NaN."""
    if dtype in (*FLOATS, torch.bool, value.dtype):
        return value.to(dtype)
    if dtype.is_floating_point:
        return value.float().clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)
    limits = torch.iinfo(dtype)
    if not value.is_floating_point():
        return value.long().clamp(limits.min, limits.max).to(dtype)
    whole = value.nan_to_num(0).round().clamp(min=limits.min)
    above = whole >= float(limits.max + 1)  # the largest value itself may be no float
    return whole.masked_fill(above, 0).to(dtype).masked_fill(above, limits.max)


def dtype_names(dtypes: Sequence[torch.dtype]) -> str:
    *others, last = (str(dtype).removeprefix("torch.") for dtype in dtypes)
    return f"{', '.join(others)} or {last}" if others else last


def header() -> str:
    """The text of include/opkit/dtypes.cuh."""
    codes = "".join(f"  {entry.name} = {entry.code},\n" for entry in DTYPES.values())
    return (
        "// Written by `python -m scripts.write_dtypes` from opkit/core/declare/dtypes.py.\n"
        "#pragma once\n\nnamespace opkit {\n\n"
        f"enum class DType : long long {{\n{codes}}};\n\n"
        "// What a slot of a family's kernel holds: a tensor of some dtype, a number, or nothing.\n"
        f"enum class Kind : int {{\n{codes}  immediate = {IMMEDIATE},\n  absent = {ABSENT},\n}};\n\n"
        "}  // namespace opkit\n"
    )
