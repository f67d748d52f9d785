"""The description of one tensor, in any family, as plain data."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from opkit.core.declare.domains import Integers, Reals
from opkit.core.declare.dtypes import FLOATS, compute_dtype

LEADING = "..."
_EXTENTS = {"... width": "row", "width": "column", "...": "per_row"}

DTypes = Literal["any", "real"] | torch.dtype | tuple[torch.dtype, ...] | Callable[[Any], torch.dtype] | None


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
    values: Reals | Integers | Indices | None
    optional: bool
    broadcasts: bool
    like: str | None
    default: float | None = None  # what an optional input holds where it is absent

    @property
    def reals(self) -> Reals:
        return self.values if isinstance(self.values, Reals) else Reals()

    @property
    def extent(self) -> str | None:
        """In a row-wise op: "row", "column" or "per_row"."""
        return _EXTENTS.get(self.layout)

    @property
    def named_axes(self) -> list[str]:
        return [axis for axis in self.axes if isinstance(axis, str)]

    @property
    def is_floating(self) -> bool:
        return all(dtype.is_floating_point for dtype in allowed_dtypes(self.dtype, torch.float32))


def allowed_dtypes(declared: DTypes, own: torch.dtype) -> tuple[torch.dtype, ...]:
    """What a declared dtype stands for in a call whose own dtype is `own`."""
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
    values: Reals | Integers | Indices | None = None,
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
        values: what tests draw: reals(), integers() or indices().
        optional: the input may be None.
        broadcasts: the input may have the size 1 on any axis, and may lack its first axes.
        like: the result's axes lie in memory as those of this input do. By default it is contiguous.
    """
    words = layout.split()
    leading = words[:1] == [LEADING]
    axes = tuple(int(word) if word.isdecimal() else word for word in words[leading:])
    if dtype is None and isinstance(values, Indices | Integers):
        dtype = (torch.int64, torch.int32)
    return TensorSpec(" ".join(words), leading, axes, dtype, values, optional, broadcasts, like)


def indices(axis: str, *, padding: int | None = None) -> Indices:
    """Positions along `axis`, or `padding` for none. Tests draw these; a call does not check them."""
    return Indices(axis, padding)


def row(values: Reals | None = None, *, default: float | None = None, broadcasts: bool = False) -> TensorSpec:
    """A value at each place of each row. With a `default` an input is optional, and holds that where absent.

    An input that `broadcasts` may have any shape that broadcasts to that of the first.
    """
    spec = shaped("... width", values=values, optional=default is not None, broadcasts=broadcasts)
    return replace(spec, default=default)


def column(values: Reals | None = None, *, default: float | None = None) -> TensorSpec:
    """An input with a value for each column, as a weight has. Its gradient is summed over the rows."""
    return replace(shaped("width", values=values, optional=default is not None), default=default)


def per_row(values: Reals | None = None, *, integer: bool = False) -> TensorSpec:
    """One value for each row. An `integer` one is int64, and as an input tests draw it among the columns."""
    return shaped(LEADING, values=values, dtype=torch.int64 if integer else None)
