"""The dtype of the products' operands. The formula and the launches both read it from here."""

import torch

AUTOCASTS = (None, torch.bfloat16, torch.float16)  # the op's scalar is an index into these


def operand_dtype(autocast: int, dtype: torch.dtype) -> torch.dtype:
    return (dtype == torch.float32 and AUTOCASTS[autocast]) or dtype
