"""Values that tell a right kernel from a nearly right one, for an op of any family."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch

from opkit.core.declare.domains import Integers
from opkit.core.op import Op
from opkit.testing.cases import Case, Drawn
from opkit.testing.constants import Compared
from opkit.testing.draw import Wish, with_tensor

MANY = 128  # results, which is enough to show a bias in their rounding

_FAR = 1000.0  # times the spread: a difference of squares then loses six digits
_FLOAT16_SCALES = (2e4, 1e-5)  # sums and squares overflow fp16; values are subnormal in it
_BESIDE = 1 / 64


def telling_cases(op: Op, sized: Callable[[torch.dtype], Case], wish: Wish) -> Iterator[Case]:
    """`sized` gives an ordinary case in a dtype, with `MANY` results if it can."""
    case = sized(wish.dtypes[0])
    yield _with_floats(case, _off_center)
    yield _with_floats(case, _tied)
    yield from _at_constants(op, case)
    for dtype in wish.dtypes:
        if dtype.itemsize == 2:
            yield sized(dtype)
    for scale in _FLOAT16_SCALES if torch.float16 in wish.dtypes else ():
        yield _with_floats(sized(torch.float16), partial(replace, scale=scale))


def _with_floats(case: Case, change: Callable[[Drawn], Drawn]) -> Case:
    return replace(case, tensors=tuple(change(t) if t and t.dtype.is_floating_point else t for t in case.tensors))


def _off_center(drawn: Drawn) -> Drawn:
    """Values that lie close together, far from zero."""
    low, high = max(drawn.low, min(-_FAR, 2 * drawn.high)), min(drawn.high, max(_FAR, 2 * drawn.low))
    center = low + (high - low) * (15 / 16 if high >= -low else 1 / 16)
    return replace(drawn, center=center, scale=abs(center) / _FAR)


def _tied(drawn: Drawn) -> Drawn:
    """A handful of round values."""
    width = min(drawn.high - drawn.low, 4.0)
    return replace(drawn, step=2.0 ** math.floor(math.log2(width / 4))) if width else drawn


def _at_constants(op: Op, case: Case) -> Iterator[Case]:
    """Each input in turn starts with the formula's own constants, and with values on both sides of them."""
    compared = Compared(op, case)
    for index, (spec, drawn) in enumerate(zip(op.tensors.values(), case.tensors, strict=True)):
        if drawn is None or not (count := math.prod(drawn.shape)):
            continue
        if drawn.dtype.is_floating_point:
            near = [
                c * sign * (1 + by) for c in compared.numbers if c for sign in (1, -1) for by in (0, _BESIDE, -_BESIDE)
            ]
        else:
            near = [drawn.low, drawn.high, *(c + by for c in compared.numbers if c == int(c) for by in (0, 1, -1))]
        values = [value for value in near if drawn.low <= value <= drawn.high]
        if not isinstance(spec.values, Integers):  # an index may have a marker that is no position
            values += compared.markers.get(index, [])
        values = list(dict.fromkeys(values))
        for start in range(0, len(values), count):
            yield with_tensor(case, index, planted=tuple(values[start : start + count]))
