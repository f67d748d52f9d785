"""Runs a formula in fp64 with the rounding errors of a lower precision, drawn at random."""

import random
from collections.abc import Sequence
from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor

from opkit.backends.torch_private import EagerMode, is_zero_tensor, without_dispatch_modes
from opkit.backends.torch_versions import tf32_allowed
from opkit.core.formula.rounding import FormatFor

_STOCK = 2**18  # values of noise


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_EXACT = _names(
    "_to_copy clone copy neg abs sgn sign where masked_fill clamp clamp_min clamp_max maximum minimum amax amin max "
    "min relu threshold_backward nan_to_num floor ceil round trunc cat stack index index_select gather repeat flip "
    "constant_pad_nd zeros ones full zeros_like ones_like full_like new_zeros new_ones new_full scalar_tensor "
    "lift_fresh _unsafe_view tril triu fill empty empty_like empty_strided new_empty arange sort"
)
_ARITHMETIC = _names("add sub rsub mul div")
# A sum's error comes from the size of its terms, however small the total.
_SUMS = _names("sum mean var cumsum mm bmm addmm baddbmm mv dot index_add index_put scatter_add linalg_vector_norm")
# These hide a sum that may cancel, such as 1 + erf(x) or a + b * c, and so do add and sub with an alpha.
# Their error comes from the size of their first argument.
_CANCELLING = _names("gelu gelu_backward addcmul addcdiv lerp")


@cache
def _stock_of_noise() -> Tensor:
    return torch.randn(_STOCK, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


@cache
def _kind_of(func: Any) -> Literal["exact", "arithmetic", "sum", "cancelling", "other"]:
    name = func.overloadpacket.__name__
    if name in _EXACT or func.is_view or name.endswith("_"):
        return "exact"
    if name in _CANCELLING:
        return "cancelling"
    return "arithmetic" if name in _ARITHMETIC else "sum" if name in _SUMS else "other"


class Rounding(EagerMode):
    """Gives fp64 operations the errors of `dtype`. Its tensors are small, so its cost is its count of torch calls."""

    def __init__(self, dtype: torch.dtype, seed: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._info = torch.finfo(dtype)
        self._random = random.Random(seed)
        self._stock = _stock_of_noise()

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kind, kwargs = _kind_of(func), kwargs or {}
        if kind == "sum":
            args = [self._perturbed(arg) if _is_double(arg) else arg for arg in args]
        result = func(*args, **kwargs)
        if kind == "exact" or not _is_double(result):
            return result
        perturbed = self._perturbed(result)
        if kind == "cancelling" or (kind == "arithmetic" and abs(kwargs.get("alpha", 1)) != 1):
            first = torch.as_tensor(args[0], dtype=torch.float64).nan_to_num(0, 0, 0)
            perturbed = perturbed.addcmul(first, self._noise(result), value=self._info.eps / 2)
        # What is exact stays so: a tie must not be broken by an error that no machine would make.
        return result.where(result == result.float(), perturbed) if kind == "arithmetic" else perturbed

    def coarse(self, dtype: torch.dtype, value: Tensor, to: FormatFor | None) -> Tensor:
        """The error of a declared rounding point, in an op of `dtype`."""
        with without_dispatch_modes():  # the error needs no errors of its own
            noise = self._noise(value)
        return _rounded_with(noise, dtype, value, to)

    def far(self, multiple: float, dtype: torch.dtype, value: Tensor, to: FormatFor | None) -> Tensor:
        """A `multiple` of that error's usual size, up or down. Its negative gives the opposite errors."""
        return _rounded_with(multiple * self._noise(value).sign(), dtype, value, to)

    def _noise(self, like: Tensor) -> Tensor:
        """Standard normal values. Drawing them costs more than most operations, so they are cut from a stock."""
        count = like.numel()
        if count > _STOCK // 4:  # too few different cuts are this long
            generator = torch.Generator().manual_seed(self._random.getrandbits(32))
            return torch.randn(like.shape, generator=generator, dtype=torch.float64)
        start = self._random.randrange(_STOCK - count)
        return self._stock[start : start + count].view_as(like)

    def _perturbed(self, value: Tensor) -> Tensor:
        noise = self._noise(value)
        relative = torch.where(value.abs() < self._info.tiny, noise.clamp(-1, 1), noise * self._info.eps)  # underflow
        # Infinities, NaNs and zeros stay as they are, down to the sign.
        return value.addcmul(value.nan_to_num(0, 0, 0), relative).copysign_(value)


def _rounded_with(noise: Tensor, dtype: torch.dtype, value: Tensor, to: FormatFor | None) -> Tensor:
    """Ten-bit mantissas are TF32's too, when torch allows that."""
    target = to(dtype) if to else dtype
    tf32 = target == "tf32" or (target == torch.float32 and tf32_allowed())
    dtype = target if isinstance(target, torch.dtype) else torch.float32
    info = torch.finfo(dtype)
    with without_dispatch_modes():
        size = value.abs()
        step = size.nan_to_num(0, 0).clamp(min=info.tiny) * value.bool()
        # A quarter of the spacing: about what rounding to nearest really errs by.
        error = step * noise.to(value.dtype) * ((2.0**-10 if tf32 else info.eps) / 4)
        fits, overflowed = size <= info.max, value.to(dtype).to(value.dtype)
    return (value + error).where(fits, overflowed)


def _is_double(value: object) -> bool:
    """Not autograd's zero tensors, nor the meta ones that it works them out with: neither has values to change."""
    return isinstance(value, Tensor) and value.dtype == torch.float64 and not (value.is_meta or is_zero_tensor(value))
