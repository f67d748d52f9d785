"""The one rule for how close is close enough.

The truth is cpu_kernel.py in fp64. At each element, a result may err by a fixed multiple of what the formula itself
errs at the working precision, plus a few units in the last place. One run in fp32 may be right by luck, so the
formula's error is also sampled, by running it in fp64 with a random rounding error added after each operation.
"""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, Literal

import torch
from torch import Tensor

from opkit.backends.torch_private import EagerMode, is_zero_tensor, without_dispatch_modes
from opkit.backends.torch_versions import tf32_allowed
from opkit.core.declare.dtypes import compute_dtype
from opkit.core.formula.rounding import FormatFor, at_rounding_points

MULTIPLE = 8
ULPS = 4  # of the arithmetic; a 16-bit result gets one more of its own
_SAMPLES = 12
_STOCK = 2**18  # values of noise

Values = Mapping[str, Tensor]
Evaluate = Callable[[torch.dtype], Values]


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


class Mismatch(Exception):
    """What a check found wrong with one case."""

    def __init__(self, message: str, index: tuple[int, ...] | None = None) -> None:
        super().__init__(message)
        self.index = index


@cache
def _stock_of_noise() -> Tensor:
    return torch.randn(_STOCK, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


@cache
def _kind_of(func: Any) -> Literal["exact", "arithmetic", "sum", "other"]:
    name = func.overloadpacket.__name__
    if name in _EXACT or func.is_view or name.endswith("_"):
        return "exact"
    return "arithmetic" if name in _ARITHMETIC else "sum" if name in _SUMS else "other"


class _Rounding(EagerMode):
    """Gives fp64 operations the errors of `dtype`. Its tensors are small, so its cost is its count of torch calls."""

    def __init__(self, dtype: torch.dtype, seed: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._info = torch.finfo(dtype)
        self._random = random.Random(seed)
        self._stock = _stock_of_noise()

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kind = _kind_of(func)
        if kind == "sum":
            args = [self._perturbed(arg) if _is_double(arg) else arg for arg in args]
        result = func(*args, **(kwargs or {}))
        if kind == "exact" or not _is_double(result):
            return result
        perturbed = self._perturbed(result)
        # What is exact stays so: a tie must not be broken by an error that no machine would make.
        return result.where(result == result.float(), perturbed) if kind == "arithmetic" else perturbed

    def coarse(self, dtype: torch.dtype, value: Tensor, to: FormatFor | None) -> Tensor:
        """The error of a declared rounding point. Ten-bit mantissas are TF32's too, when torch allows that."""
        target = to(dtype) if to else dtype
        tf32 = target == "tf32" or (target == torch.float32 and tf32_allowed())
        dtype = target if isinstance(target, torch.dtype) else torch.float32
        info = torch.finfo(dtype)
        with without_dispatch_modes():  # the error needs no errors of its own
            size = value.abs()
            step = size.nan_to_num(0, 0).clamp(min=info.tiny) * value.bool()
            # A quarter of the spacing: about what rounding to nearest really errs by.
            error = step * self._noise(value).to(value.dtype) * ((2.0**-10 if tf32 else info.eps) / 4)
            fits, overflowed = size <= info.max, value.to(dtype).to(value.dtype)
        return (value + error).where(fits, overflowed)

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


def _is_double(value: object) -> bool:
    """Not autograd's zero tensors, nor the meta ones that it works them out with: neither has values to change."""
    return isinstance(value, Tensor) and value.dtype == torch.float64 and not (value.is_meta or is_zero_tensor(value))


def _distance(value: Tensor, truth: Tensor) -> Tensor:
    """0 between like infinities or NaNs, and infinite between unlike ones."""
    value = value.detach().double()
    same = (value == truth) | (value.isnan() & truth.isnan())
    return (value - truth).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0)


def hold_to_formula(found: Values, evaluate: Evaluate, dtype: torch.dtype, *, run_working: bool = True) -> None:
    """Raise Mismatch unless `found`, from a call in `dtype`, obeys the rule. `evaluate` runs the formula on the CPU."""
    working = compute_dtype(dtype)
    truths = {name: truth.detach() for name, truth in evaluate(torch.float64).items()}
    excess = {name: _excess(name, value.detach().cpu(), truths[name], working) for name, value in found.items()}
    allowance = {name: torch.zeros_like(value) for name, value in excess.items()}
    failing = list(found)
    for sample in range(-1 if run_working and working != torch.float64 else 0, _SAMPLES + 1):
        failing = [name for name in failing if (excess[name] > allowance[name]).any()]
        if not failing:
            return
        if sample < 0:
            values = evaluate(working)
        elif sample < _SAMPLES:
            with _Rounding(working, sample) as rounding, at_rounding_points(partial(rounding.coarse, dtype)):
                values = evaluate(torch.float64)
        for name in failing:
            allowance[name] = allowance[name].maximum(MULTIPLE * _distance(values[name], truths[name]))
    name = failing[0]
    raise _report(name, found[name].detach().cpu(), truths[name], excess[name] > allowance[name])


def _excess(name: str, value: Tensor, truth: Tensor, working: torch.dtype) -> Tensor:
    """The error beyond the units in the last place that every result is allowed."""
    if value.shape != truth.shape:
        raise Mismatch(f"{name} has the shape {tuple(value.shape)}, and the formula gives {tuple(truth.shape)}")
    if not value.is_floating_point():
        if not torch.equal(value, truth.to(value.dtype)):
            raise _report(name, value, truth, value != truth)
        return torch.zeros(value.shape, dtype=torch.float64)
    arithmetic, own = torch.finfo(working), torch.finfo(value.dtype)
    size = truth.double().abs().nan_to_num(0, 0)
    last_places = (ULPS * arithmetic.eps + own.eps) * size + arithmetic.tiny + own.tiny * own.eps
    return (_distance(value, truth) - last_places).masked_fill(value == truth.to(value.dtype), 0)


def _report(name: str, value: Tensor, truth: Tensor, wrong: Tensor) -> Mismatch:
    index = tuple(wrong.nonzero()[0].tolist())
    count = f" ({int(wrong.sum())} of {wrong.numel()} values are wrong)" if wrong.numel() > 1 else ""
    where = f"{name}{list(index) if index else ''}"
    return Mismatch(f"{where} is {value[index].item()!r}, and should be {truth[index].item()!r}{count}", index)


def hold_equal(found: Values, expected: Values, why: str) -> None:
    """The same values exactly, NaN included."""
    for name, value in found.items():
        value, wanted = value.detach().cpu(), expected[name].detach().cpu()
        if (value.shape, value.dtype) != (wanted.shape, wanted.dtype):
            described = [f"{t.dtype} {tuple(t.shape)}" for t in (value, wanted)]
            raise Mismatch(f"{why}: {name} is {described[0]}, and should be {described[1]}")
        wrong = (value != wanted) & ~(value.isnan() & wanted.isnan())
        if wrong.any():
            raise Mismatch(f"{why}: {_report(name, value, wanted, wrong)}")
