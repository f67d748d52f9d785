"""Matrix products that launches and layers share. None of them changes a setting of torch's."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from opkit.backends import cublas, replay
from opkit.backends.torch_private import nobody_watches
from opkit.backends.torch_versions import MM_TAKES_OUT_DTYPE
from opkit.backends.torch_versions import tf32_allowed as tf32_allowed
from opkit.core import compute_dtype


class _Asked(threading.local):
    tf32: bool | None = None


_asked = _Asked()


@contextmanager
def with_tf32(allowed: bool | None) -> Iterator[None]:
    """Allow or forbid TF32 in this thread's calls of `product` and `unrounded_mm`. None follows torch's setting."""
    previous, _asked.tf32 = _asked.tf32, allowed
    try:
        yield
    finally:
        _asked.tf32 = previous


def product(left: Tensor, right: Tensor, out: Tensor | None = None, *, add: bool = False) -> Tensor:
    """`left @ right` for two matrices or two batches, written or added to the contiguous `out` if there is one."""
    if _asked.tf32 is not None and left.is_cuda and left.dtype == torch.float32 and _asked.tf32 != tf32_allowed():
        out = left.new_empty(*left.shape[:-1], right.shape[-1]) if out is None else out
        replay.issue(cublas.multiply, left, right, out, add=add, tf32=_asked.tf32)
        return out
    if add and out is not None:
        return out.addmm_(left, right) if out.dim() == 2 else out.baddbmm_(left, right)
    return (torch.mm if left.dim() == 2 else torch.bmm)(left, right, out=out)


def unrounded_mm(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, in fp32 for 16-bit matrices."""
    wide = compute_dtype(left.dtype)
    if wide == left.dtype:
        return product(left, right)
    if left.is_cuda and (left.dtype == torch.float16 or torch.cuda.get_device_capability(left.device) >= (8, 0)):
        if MM_TAKES_OUT_DTYPE:
            return torch.mm(left, right, out_dtype=wide)
        recorded = torch.is_grad_enabled() and (left.requires_grad or right.requires_grad)
        if not (torch.compiler.is_compiling() or recorded) and (
            replay.is_recording() or nobody_watches((left, right), profiler_counts=False)
        ):
            replay.issue(cublas.multiply, left, right, out := left.new_empty(len(left), right.shape[1], dtype=wide))
            return out
    # A product of two 16-bit values is exact in fp32, so upcasting gives the same sums.
    return torch.mm(left.to(wide), right.to(wide))


AUTOCASTS = (None, torch.bfloat16, torch.float16)  # an op's scalar `autocast` is an index into these


def operand_dtype(autocast: int, dtype: torch.dtype) -> torch.dtype:
    """What an op of this dtype multiplies in."""
    return (dtype == torch.float32 and AUTOCASTS[autocast]) or dtype


def autocast_of(x: Tensor) -> int:
    """The index of the dtype that autocast would give x for a product, or 0 if it would leave x alone."""
    if not isinstance(x, Tensor) or x.is_meta or x.dtype == torch.float64:
        return 0
    kind = x.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    return AUTOCASTS.index(dtype) if dtype in AUTOCASTS and dtype != x.dtype else 0
