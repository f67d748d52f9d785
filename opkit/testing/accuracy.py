"""The one rule for how close is close enough.

The truth is cpu_kernel.py in fp64. At each element, a result may err by a fixed multiple of what the formula itself
errs at the working precision, plus a few units in the last place. One run in fp32 may be right by luck, so the
formula's error is also sampled, by running it in fp64 with a random rounding error added after each operation.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor

from opkit.core.declare.dtypes import FLOATS, compute_dtype
from opkit.core.formula.rounding import at_rounding_points
from opkit.testing.noise import Rounding

MULTIPLE = 8
ULPS = 4  # of the arithmetic; a 16-bit result gets one more of its own
SAMPLES = 12
_BIAS_SIGMAS = 5  # beyond what a fair coin would give
_BIAS_SHARE = 1 / 16  # of the distinct values; truncation gets up to half of them wrong

Values = Mapping[str, Tensor]
Evaluate = Callable[[torch.dtype], Values]


class Mismatch(Exception):
    """What a check found wrong with one case."""

    def __init__(self, message: str, index: tuple[int, ...] | None = None) -> None:
        super().__init__(message)
        self.index = index


def _distance(value: Tensor, truth: Tensor) -> Tensor:
    """0 between like infinities or NaNs, and infinite between unlike ones."""
    value, truth = value.detach().double(), truth.double()
    same = (value == truth) | (value.isnan() & truth.isnan())
    return (value - truth).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0)


def hold_to_formula(
    found: Values,
    evaluate: Evaluate,
    dtype: torch.dtype,
    *,
    run_working: bool = True,
    unbiased: bool = False,
    peer: Evaluate | None = None,
) -> None:
    """Raise Mismatch unless `found`, from a call in `dtype`, obeys the rule. `evaluate` runs the formula on the CPU.

    `unbiased` also requires that 16-bit results are rounded to no one side. `peer` is another way in which the
    formula gives the same values, and a result may err as much as that does.
    """
    truths = {name: truth.detach() for name, truth in evaluate(torch.float64).items()}
    found = {name: value.detach().cpu() for name, value in found.items()}
    for name, value in found.items():
        if value.shape != (shape := truths[name].shape):
            raise Mismatch(f"{name} has the shape {tuple(value.shape)}, and the formula gives {tuple(shape)}")
        if value.dtype not in FLOATS:
            _hold_integers(name, value, truths[name], evaluate, dtype)

    def errors() -> Iterator[Values]:
        yield from _errors(evaluate, truths, dtype, run_working)
        for each in _errors(peer, peer(torch.float64), dtype, run_working) if peer else ():
            yield {name: error.nan_to_num(0, 0) for name, error in each.items()}  # its overflow excuses nothing

    _hold_floats(found, truths, errors(), dtype, unbiased)


def hold_close(found: Values, expected: Values, evaluate: Evaluate, dtype: torch.dtype, why: str) -> None:
    """Two runs that add in different orders may differ by what the rule allows a result."""
    floats = [name for name, t in found.items() if t.dtype in FLOATS and t.shape == expected[name].shape]
    hold_equal({name: value for name, value in found.items() if name not in floats}, expected, why)
    found, expected = ({name: t.detach().cpu() for name, t in run.items()} for run in (found, expected))
    try:
        _hold_floats(found, expected, _errors(evaluate, evaluate(torch.float64), dtype, True), dtype, False)
    except Mismatch as mismatch:
        raise Mismatch(f"{why}: {mismatch}") from None


def _errors(evaluate: Evaluate, truths: Values, dtype: torch.dtype, run_working: bool) -> Iterator[Values]:
    """What the formula errs at the working precision: in a real run, and then in each sample."""
    working = compute_dtype(dtype)
    for sample in range(-1 if run_working and working != torch.float64 else 0, SAMPLES):
        if sample < 0:
            values = evaluate(working)
        else:
            with Rounding(working, sample) as rounding, at_rounding_points(partial(rounding.coarse, dtype)):
                values = evaluate(torch.float64)
        if all(value.shape == truths[name].shape for name, value in values.items()):  # rounding may move a count
            yield {name: _distance(value, truths[name].detach()) for name, value in values.items()}


def _hold_floats(found: Values, truths: Values, errors: Iterator[Values], dtype: torch.dtype, unbiased: bool) -> None:
    """The allowance grows with each of `errors`, which are worked out only while something is still amiss."""
    working = compute_dtype(dtype)
    excess = {name: _excess(value, truths[name], working) for name, value in found.items() if value.dtype in FLOATS}
    allowance = {name: torch.zeros_like(value) for name, value in excess.items()}

    def fault(name: str) -> Mismatch | None:
        if (wrong := excess[name] > allowance[name]).any():
            return _report(name, found[name], truths[name], wrong)
        return _bias(name, found[name], truths[name], allowance[name]) if unbiased else None

    failing = list(excess)
    while faults := {name: mismatch for name in failing if (mismatch := fault(name))}:
        failing = list(faults)
        if (error := next(errors, None)) is None:
            raise faults[failing[0]]
        for name in failing:
            allowance[name] = allowance[name].maximum(MULTIPLE * error[name])


def _excess(value: Tensor, truth: Tensor, working: torch.dtype) -> Tensor:
    """The error beyond the units in the last place that every result is allowed."""
    arithmetic, own = torch.finfo(working), torch.finfo(value.dtype)
    size = truth.double().abs().nan_to_num(0, 0)
    last_places = (ULPS * arithmetic.eps + own.eps) * size + arithmetic.tiny + own.tiny * own.eps
    distance = _distance(value, truth)
    if value.dtype == torch.float16:  # a small error can tip a value near the limit into infinity
        distance = distance.minimum(_distance(value.clamp(-own.max, own.max), truth))
    return (distance - last_places).masked_fill(value == truth.to(value.dtype), 0)


def _bias(name: str, value: Tensor, truth: Tensor, allowance: Tensor) -> Mismatch | None:
    """Whether the 16-bit values that are not the nearest to the truth lie mostly on one side of it.

    A value counts only if the arithmetic's allowed error cannot explain it. So approximate instructions, tensor cores
    that truncate and declared rounding points do not count, though their errors have a bias too.
    """
    if value.itemsize != 2 or value.numel() <= _BIAS_SIGMAS**2:
        return None
    error, arithmetic = value.double() - truth, torch.finfo(torch.float32)
    slack = allowance + ULPS * arithmetic.eps * truth.abs() + arithmetic.tiny
    astray = error.abs() - (truth.to(value.dtype).double() - truth).abs() > 2 * slack
    if astray.sum() <= _BIAS_SIGMAS**2:
        return None
    count = truth.unique().numel()  # equal values err alike, so they count once
    for side, sides in ((error * truth, ("towards zero", "away from zero")), (error, ("down", "up"))):
        below, above = (truth[astray & each].unique().numel() for each in (side < 0, side > 0))
        if abs(below - above) > max(_BIAS_SIGMAS * math.sqrt(below + above), _BIAS_SHARE * count):
            index = tuple(astray.nonzero()[0].tolist())
            return Mismatch(
                f"{name} is the formula's value rounded {sides[above > below]}, not to the nearest {value.dtype}, in "
                f"{max(below, above)} of {count} values: the formula gives {truth[index].item()!r}, "
                f"and the kernel {value[index].item()!r}"
            )
    return None


def _hold_integers(name: str, value: Tensor, truth: Tensor, evaluate: Evaluate, dtype: torch.dtype) -> None:
    """Random errors would break ties, so only the working precision and declared rounding points may move these."""
    working = compute_dtype(dtype)
    least = most = _ordered(truth.to(value.dtype))
    for sample in range(-1, SAMPLES + 1):
        if not (wrong := (_ordered(value) < least) | (_ordered(value) > most)).any():
            return
        if sample < 0:
            other = evaluate(working)[name]
        elif sample < SAMPLES:
            with at_rounding_points(partial(Rounding(working, sample // 2).far, MULTIPLE * (-1) ** sample, dtype)):
                other = evaluate(torch.float64)[name]
        other = _ordered(other.to(value.dtype))
        least, most = least.minimum(other), most.maximum(other)
    raise _report(name, value, truth, wrong)


def _ordered(value: Tensor) -> Tensor:
    """fp8 is held to the rule for integers, but torch cannot compare it."""
    return value.float().nan_to_num(math.inf) if value.is_floating_point() else value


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
        if value.dtype.is_floating_point and value.dtype not in FLOATS:
            value, wanted = value.float(), wanted.float()
        wrong = (value != wanted) & ~(value.isnan() & wanted.isnan())
        if wrong.any():
            raise Mismatch(f"{why}: {_report(name, value, wanted, wrong)}")
