"""Matrix products that launches and layers share."""

import torch
from torch import Tensor

from opkit.core.abi import compute_dtype


def unrounded_mm(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, in fp32 for 16-bit matrices."""
    wide = compute_dtype(left.dtype)
    if left.is_cuda and wide != left.dtype:
        return torch.mm(left, right, out_dtype=wide)
    # out_dtype is CUDA's alone. A product of two 16-bit values is exact in fp32, so upcasting gives the same sums.
    return torch.mm(left.to(wide), right.to(wide))
