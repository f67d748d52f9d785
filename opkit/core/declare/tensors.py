"""The description of one tensor, in any family, as plain data."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from opkit.core.declare.domains import Integers, Reals
from opkit.core.declare.dtypes import FLOATS, compute_dtype
from opkit.core.declare.random import Random

LEADING = "..."
_EXTENTS = {"... width": "row", "width": "column", "...": "per_row", "": "number"}

DTypes = Literal["any", "real"] | torch.dtype | tuple[torch.dtype, ...] | Callable[[Any], torch.dtype] | None


@dataclass(frozen=True)
class DTypeBy:
    scalar: str
    options: tuple[tuple[Any, torch.dtype], ...]

    def __call__(self, scalars: Any) -> torch.dtype:
        return dict(self.options)[getattr(scalars, self.scalar)]


FixedDType = Literal["real"] | torch.dtype | DTypeBy | None


def dtype_by(scalar: str, dtypes: Mapping[Any, torch.dtype]) -> DTypeBy:
    """The dtype of an output that has no gradient, for each option of the `one_of` scalar of this name."""
    return DTypeBy(scalar, tuple(dtypes.items()))


@dataclass(frozen=True)
class Indices:
    axis: str
    padding: int | None = None


@dataclass(frozen=True)
class TensorSpec:
    layout: str
    leading: bool
    axes: tuple[str | int, ...]  # those after the leading ones
    dtype: DTypes
    values: Reals | Integers | Indices | Random | None
    optional: bool
    broadcasts: bool
    like: str | None
    default: float | None = None  # what an optional input holds where it is absent
    constant: bool = False  # it has no gradient
    is_number: bool = False  # a caller may give a Python number for it

    @property
    def reals(self) -> Reals:
        return self.values if isinstance(self.values, Reals) else Reals()

    @property
    def extent(self) -> str | None:
        """In a row-wise op: "row", "column", "per_row" or "number"."""
        return _EXTENTS.get(self.layout)

    @property
    def named_axes(self) -> list[str]:
        return [axis for axis in self.axes if isinstance(axis, str)]

    @property
    def is_floating(self) -> bool:
        return all(dtype in FLOATS for dtype in allowed_dtypes(self.dtype, torch.float32))

    @property
    def differentiable(self) -> bool:
        """A mask that may be a bool or a float has a gradient when it is a float."""
        return not self.constant and any(dtype in FLOATS for dtype in allowed_dtypes(self.dtype, torch.float32))

    @property
    def random(self) -> Random | None:
        return self.values if isinstance(self.values, Random) else None

    @property
    def is_index(self) -> bool:
        """In a row-wise op: it stays an integer, where every other tensor is handed over as floats."""
        return self.extent == "per_row" and self.dtype == torch.int64


def allowed_dtypes(declared: DTypes, own: torch.dtype) -> tuple[torch.dtype, ...]:
    """What a declared dtype stands for in a call whose own dtype is `own`."""
    if isinstance(declared, DTypeBy):
        return tuple(dtype for _, dtype in declared.options)
    if declared is None or callable(declared):  # a function needs the scalars too: see Signature.result
        return (own,)
    if isinstance(declared, str):
        return FLOATS if declared == "any" else (compute_dtype(own),)
    return declared if isinstance(declared, tuple) else (declared,)


def is_dtype_declaration(declared: object) -> bool:
    several = declared if isinstance(declared, tuple) and declared else (declared,)
    return declared in (None, "any", "real") or all(isinstance(dtype, torch.dtype) for dtype in several)


def shaped(
    layout: str,
    *,
    dtype: DTypes = None,
    values: Reals | Integers | Indices | Random | None = None,
    optional: bool = False,
    broadcasts: bool = False,
    like: str | None = None,
) -> TensorSpec:
    """A tensor whose axes are named by `layout`, such as "... H Q D".

    Args:
        layout: names, and digits for fixed sizes. A first "..." stands for the leading axes that the op's tensors
            share, along which it works independently.
        dtype: by default the op's own, which all such tensors share. "any" is any float, and "real" is float32, or
            float64 where the op's is. Or torch dtypes, one or a tuple. A statistic may have a function that picks
            a float dtype; it gets the op's `dtype` and the scalars, by name.
        values: what tests draw: reals(), integers() or indices(). uniform() or normal() makes the input random.
        optional: the input may be None.
        broadcasts: the input may have the size 1 on any axis, and may lack its first axes.
        like: the result's axes lie in memory as those of this input do. By default it is contiguous.
    """
    words = layout.split()
    leading = words[:1] == [LEADING]
    axes = tuple(int(word) if word.isdecimal() else word for word in words[leading:])
    if dtype is None and isinstance(values, Indices | Integers):
        dtype = (torch.int64, torch.int32)
    spec = TensorSpec(" ".join(words), leading, axes, dtype, values, optional, broadcasts, like)
    return replace(spec, dtype=torch.int64, constant=True) if spec.random else spec


def number(values: Reals | None = None) -> TensorSpec:
    """In any family: a real constant, as a Python number or as a 0-d tensor that a CUDA graph reads anew."""
    return replace(shaped("", dtype=(torch.float32, torch.float64), values=values), constant=True, is_number=True)


def _in_family(spec: TensorSpec) -> TensorSpec:
    return replace(spec, constant=not spec.is_floating)


def element(values: Reals | Integers | Random | None = None, *, dtype: FixedDType = None) -> TensorSpec:
    """A tensor of an element-wise op that has a `dtype` of its own: one of torch's, or "real" for the compute dtype."""
    return _in_family(shaped(LEADING, values=values, dtype=dtype, broadcasts=True))


def indices(axis: str, *, padding: int | None = None) -> Indices:
    """Positions along `axis`, or `padding` for none. Tests draw these; a call does not check them."""
    return Indices(axis, padding)


def row(
    values: Reals | Integers | Random | None = None,
    *,
    default: float | None = None,
    broadcasts: bool = False,
    dtype: FixedDType = None,
) -> TensorSpec:
    """A value at each place of each row. With a `default` an input is optional, and holds that where absent.

    An input that `broadcasts` may have any shape that broadcasts to that of the first. `dtype` is as in `element`.
    """
    spec = shaped("... width", dtype=dtype, values=values, optional=default is not None, broadcasts=broadcasts)
    return replace(_in_family(spec), default=default)


def column(values: Reals | None = None, *, default: float | None = None) -> TensorSpec:
    """An input with a value for each column, as a weight has. Its gradient is summed over the rows."""
    return replace(shaped("width", values=values, optional=default is not None), default=default)


def per_row(values: Reals | Integers | None = None, *, integer: bool = False, dtype: FixedDType = None) -> TensorSpec:
    """One value for each row. An `integer` one is int64, and as an input tests draw it among the columns."""
    if integer or dtype == torch.int64:
        return shaped(LEADING, values=values, dtype=torch.int64)
    return _in_family(shaped(LEADING, values=values, dtype=dtype))
