"""The one table of the dtypes that kernels know. It also writes their C++ enums."""

from collections.abc import Sequence
from typing import NamedTuple

import torch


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
}
BY_CODE = {entry.code: dtype for dtype, entry in DTYPES.items()}
FLOATS = tuple(dtype for dtype in DTYPES if dtype.is_floating_point)

# In place of a dtype's code, a slot of a family's kernel may say that it holds a number, or nothing.
IMMEDIATE, ABSENT = len(DTYPES), len(DTYPES) + 1


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype that arithmetic on `dtype` runs in: float64 for float64, and else float32."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def dtype_names(dtypes: Sequence[torch.dtype]) -> str:
    *others, last = (str(dtype).removeprefix("torch.") for dtype in dtypes)
    return f"{', '.join(others)} or {last}" if others else last


def header() -> str:
    """The text of include/opkit/dtypes.cuh."""
    codes = ", ".join(f"{entry.name} = {entry.code}" for entry in DTYPES.values())
    return (
        "// Written by `python -m scripts.write_dtypes` from opkit/core/declare/dtypes.py.\n"
        "#pragma once\n\nnamespace opkit {\n\n"
        f"enum class DType : long long {{ {codes} }};\n\n"
        "// What a slot of a family's kernel holds: a tensor of some dtype, a number, or nothing.\n"
        f"enum class Kind : int {{ {codes}, immediate = {IMMEDIATE}, absent = {ABSENT} }};\n\n"
        "}  // namespace opkit\n"
    )
