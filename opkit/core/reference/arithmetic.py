"""Small pieces that native functions share."""

import math

import torch
from torch import Tensor

# Adding -0.0 changes no value, and no sign of a zero.
_NOTHING = torch.tensor(-0.0, dtype=torch.bfloat16, device="cpu")


def is_narrow(tensor: Tensor) -> bool:
    """Whether it has a 16-bit dtype, in which each of torch's operations rounds its result."""
    return tensor.dtype.itemsize == 2


def all_finite(tensor: Tensor) -> bool:
    """In one fast pass. It may also be False for huge values, whose sum overflows."""
    if tensor.dtype == torch.float16:  # here ordinary sums overflow too
        return all(math.isfinite(end) for end in tensor.aminmax())
    return math.isfinite(tensor.sum())


def fits(number: float, like: Tensor) -> bool:
    """Whether the number stays as it is in a kernel that casts it to the tensor's 16-bit dtype."""
    return not is_narrow(like) or torch.tensor(number, dtype=like.dtype, device="cpu").item() == number


def scaled_product(scale: float, a: Tensor, b: Tensor) -> Tensor:
    """scale * a * b in one pass, and so with one rounding."""
    return torch.addcmul(_NOTHING.to(a.dtype), a, b, value=scale)
