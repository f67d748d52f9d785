"""Descriptions of valid arguments. They are plain data: calls check scalars against them, and tests draw from them."""

import math
import sys
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from opkit.backends.torch_versions import statically_known_true
from opkit.errors import InputError, InputTypeError

# The built-in types come first because a test against an abstract class is slow.
_REALS = (float, int, Real, torch.SymFloat, torch.SymInt)
_INTEGERS = (int, Integral, torch.SymInt)
_SYMBOLS = (torch.SymFloat, torch.SymInt)
_numpy = sys.modules.get("numpy")  # torch has imported it if it is installed


def as_number(value: object) -> Any:
    """Python's number for one of NumPy's. Anything else is returned as it is."""
    if type(value) in (float, int) or _numpy is None:
        return value
    if is_dynamo_compiling():  # which takes NumPy's numbers for arrays with no axes
        return torch.as_tensor(value).item() if isinstance(value, _numpy.ndarray) and value.ndim == 0 else value
    return value.item() if isinstance(value, _numpy.generic) else value


def is_symbolic(value: object) -> bool:
    """Whether a tracer may have made the number. Dynamo passes its symbols off as Python's numbers."""
    return isinstance(value, _SYMBOLS) or is_dynamo_compiling()


def _lies_outside(number: Any, low: float, high: float, guards: bool = False) -> bool:
    """Without `guards`, a symbol is left to be checked when the graph runs."""
    if not is_symbolic(number):
        return not low <= number <= high
    if guards:
        return not ((low == -math.inf or number >= low) and (high == math.inf or number <= high))
    return statically_known_true(number < low) or statically_known_true(number > high)


@dataclass(frozen=True)
class Reals:
    low: float = -math.inf
    high: float = math.inf
    edges: tuple[float, ...] = ()
    finite: bool = False
    strict: bool = False

    @property
    def example(self) -> float:
        return min(max(0.5, self.low), self.high)

    def accept(self, value: object, where: str, guards: bool = False) -> float:
        if not isinstance(value := as_number(value), _REALS):
            raise InputTypeError(f"{where} must be a number, not {type(value).__name__}")
        try:
            number: float = torch.sym_float(value)
        except OverflowError:
            raise InputError(f"{where} is out of range: it does not fit a float") from None
        if self.strict and _lies_outside(number, self.low, self.high, guards):
            raise InputError(f"{where}={value} is out of range: it must lie in [{self.low}, {self.high}]")
        return number


@dataclass(frozen=True)
class Integers:
    low: int
    high: int
    strict: bool = False
    static: bool = False  # a tracer fixes its value, as it must for the number of an axis

    @property
    def example(self) -> int:
        return min(max(2, self.low), self.high)

    def accept(self, value: object, where: str) -> int:
        if not isinstance(value := as_number(value), _INTEGERS):
            raise InputTypeError(f"{where} must be an integer, not {type(value).__name__}")
        number: int = torch.sym_int(value)
        low, high = (self.low, self.high) if self.strict else (-(2**63), 2**63 - 1)
        if _lies_outside(number, low, high):
            raise InputError(f"{where}={value} is out of range: it must lie in [{low}, {high}]")
        return number


@dataclass(frozen=True)
class Flag(Integers):
    """A bool, which a kernel gets at run time as 0 or 1."""

    @property
    def example(self) -> bool:
        return True

    def accept(self, value: object, where: str) -> bool:
        if not isinstance(value := as_number(value), bool):
            raise InputTypeError(f"{where} must be True or False, not {type(value).__name__}")
        return value


@dataclass(frozen=True)
class Choice:
    options: tuple[str, ...] | tuple[int, ...] | tuple[bool, ...]

    @property
    def example(self) -> str | int | bool:
        return self.options[0]

    def accept(self, value: object, where: str) -> str | int | bool:
        value = as_number(value)
        for option in self.options:
            if type(value) is type(option) and value == option:
                return option
        raise InputError(f"{where}={value!r} is not one of {', '.join(map(repr, self.options))}")


Domain = Reals | Integers | Choice


def reals(
    low: float = -math.inf,
    high: float = math.inf,
    *,
    edges: tuple[float, ...] = (),
    finite: bool = False,
    strict: bool = True,
) -> Reals:
    """Real numbers from `low` to `high`, both included.

    Tests draw tensors and scalars from this range, and try `edges` (kinks, say) beside the usual edge values.
    Tensors also get NaN, and any infinity in the range, unless `finite`. A call refuses a scalar outside the
    range, unless `strict` is off. The values in a tensor are never checked.
    """
    bounded = (low, high) != (-math.inf, math.inf)
    return Reals(float(low), float(high), edges, finite, strict and bounded)


def integers(low: int, high: int, *, strict: bool = True) -> Integers:
    """Whole numbers from `low` to `high`, both included. A call refuses others, unless `strict` is off."""
    return Integers(low, high, strict)


def flag() -> Flag:
    """True or False, given at run time. `one_of(False, True)` builds a kernel for each instead."""
    return Flag(0, 1)


def one_of(*options: str | int | bool) -> Choice:
    """A few named values of one type. Each becomes a compile-time variant of the kernel."""
    return Choice(options)  # type: ignore[arg-type]
