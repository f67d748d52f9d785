"""Calling `native_forward` and `native_backward`, the optional functions of cpu_kernel.py that use torch's kernels.

They get floats of one dtype. Those of a 16-bit call come first as they are, and in fp32 if the function declines.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from opkit.core.declare.declaration import Declaration, Plan, Scalars, Tensors
from opkit.core.declare.dtypes import compute_dtype
from opkit.core.declare.layout import Layout, broadcast_shape
from opkit.core.formula.rounding import evaluating
from opkit.errors import FolderError

Layouts = Sequence[Layout | None]


class _State(threading.local):
    allowed = True


_state = _State()


@contextmanager
def formula_only() -> Iterator[None]:
    """Pass over the native functions in this thread."""
    previous, _state.allowed = _state.allowed, False
    try:
        yield
    finally:
        _state.allowed = previous


def forward(op: Declaration, tensors: Tensors, layouts: Layouts) -> list[Plan]:
    """The plans to try in turn. Each may return NotImplemented."""
    if not hasattr(op.source.cpu, "native_forward"):
        return []
    function = op.source.cpu_function("native_forward", [*op.tensors, *op.scalars])
    own = _first_float([*layouts, *tensors])
    checked = partial(_checked, f"{op.source.cpu.__file__}: native_forward", layouts, False)
    return [
        _attempt(function, checked, tensors, len(tensors), own, dtype) for dtype in _dtypes(own, _sizeable(op, tensors))
    ]


def backward(op: Declaration, reads: Tensors, layouts: Layouts) -> list[Plan]:
    if not hasattr(op.source.cpu, "native_backward"):
        return []
    function, wanted = op.source.cpu_function("native_backward"), [layout is not None for layout in layouts]
    own, floats = _first_float(reads), len(reads) - len(op.statistics)
    dtypes = _dtypes(own, [*_sizeable(op, reads[:floats]), *layouts])
    if op.family == "elementwise" and _sums_rounded_terms(reads, layouts):
        dtypes = dtypes[-1:]
    checked = partial(_checked, f"{op.source.cpu.__file__}: native_backward", layouts, True)
    return [_attempt(lambda *args: function(*args, wanted), checked, reads, floats, own, dtype) for dtype in dtypes]


def _sums_rounded_terms(reads: Tensors, layouts: Layouts) -> bool:
    """Whether summing the gradient of a broadcast operand in 16 bits would lose too much.

    An op that saves nothing only hands its gradient on. But torch rounds each thread's part of a sum to one value.
    """
    whole = next(grad for grad in reads if grad is not None).numel()
    sums = [prod(p.shape) for p in layouts if p and prod(p.shape) != whole]
    return bool(sums) and (len(reads) > 1 or 1 in sums)


def _is_float(each: Tensor | Layout | None) -> bool:
    return each is not None and each.dtype.is_floating_point


def _first_float(candidates: Sequence[Any]) -> torch.dtype:
    return next((each.dtype for each in candidates if _is_float(each)), torch.float32)


def _sizeable(op: Declaration, tensors: Tensors) -> Tensors:
    """Without an element-wise op's 0-d operands, which is how Python numbers come, in fp64."""
    return [t for t in tensors if t is not None and t.dim()] if op.family == "elementwise" else tensors


def _dtypes(own: torch.dtype, involved: Sequence[Any]) -> list[torch.dtype]:
    wide = compute_dtype(own)
    return [own, wide] if own != wide and all(each.dtype == own for each in involved if _is_float(each)) else [wide]


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Only a 0-d operand is ever cast to 16 bits. If that would round it, it is cast to fp32."""
    cast = tensor.to(dtype)
    return cast if dtype.itemsize > 2 or cast.item() == tensor.item() else tensor.float()


def _attempt(
    function: Callable[..., Any],
    checked: Callable[[Any], Any],
    like: Tensors,
    floats: int,
    own: torch.dtype,
    dtype: torch.dtype,
) -> Plan:
    """Call `function` on tensors laid out as `like`. The first `floats` go in `dtype`; the others are statistics."""
    count = len(like)
    casts = [index for index, t in enumerate(like[:floats]) if _is_float(t) and t.dtype != dtype]

    def run(tensors: Tensors, scalars: Scalars) -> Any:
        if not _state.allowed:
            return NotImplemented
        # A hook may have moved the statistics, and torch's kernels take theirs to be contiguous.
        arguments = [*tensors[:floats], *(statistic.contiguous() for statistic in tensors[floats:count])]
        for index in casts:
            arguments[index] = _cast(arguments[index], dtype)
        with evaluating(own):
            returned = function(*arguments, *scalars)
        return returned if returned is NotImplemented else checked(returned)

    return run


def _checked(where: str, layouts: Layouts, may_sum: bool, returned: Any) -> list[Any]:
    values = list(returned) if isinstance(returned, tuple | list) else [returned]
    if len(values) != len(layouts):
        raise FolderError(f"{where} must return {len(layouts)} values, but it returned {len(values)}")
    for index, (value, layout) in enumerate(zip(values, layouts, strict=True)):
        if layout is None or (isinstance(value, Tensor) and value.shape == layout.shape):
            continue
        if not (may_sum and isinstance(value, Tensor) and broadcast_shape([value.shape, layout.shape]) == value.shape):
            found = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
            raise FolderError(f"{where} gave {found} for a tensor of the shape {tuple(layout.shape)}")
        values[index] = value.sum_to_size(layout.shape)
    return values
