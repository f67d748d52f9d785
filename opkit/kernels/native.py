"""What `native_forward` and `native_backward` are written with, and those of torch's CPU kernels that have no name."""

import math

import torch
from torch import Tensor

from opkit.backends.torch_private import cpu_attention as cpu_attention
from opkit.backends.torch_private import cpu_attention_backward as cpu_attention_backward
from opkit.backends.torch_private import cpu_multiplies_bf16 as cpu_multiplies_bf16
from opkit.backends.torch_private import log_softmax_backward as log_softmax_backward
from opkit.backends.torch_private import softmax_backward as softmax_backward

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
