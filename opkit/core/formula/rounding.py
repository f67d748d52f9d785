"""Points where a formula rounds to the dtype of the op's tensors, though it computes in fp32."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

import torch
from torch import Tensor

from opkit.backends.torch_private import without_autocast
from opkit.core.graph.nodes import make
from opkit.core.graph.values import Value

Format = torch.dtype | Literal["tf32"]
FormatFor = Callable[[torch.dtype], Format]


class _State(threading.local):
    dtype = torch.float64
    on_rounding: Callable[[Tensor, FormatFor | None], Tensor] | None = None


_state = _State()


def rounded(value: Tensor) -> Tensor:
    """`value` rounded to the op's dtype, for a rounding that is part of the op's definition."""
    if isinstance(value, Value):
        return value.tracing.value(make("rounded", value.node), wide=value.wide, squeezed=value.squeezed)
    return may_round(value).to(_state.dtype).to(value.dtype)


def may_round(value: Tensor, to: FormatFor | None = None) -> Tensor:
    """`value` itself. It says that a kernel may round here, as before a tensor-core product, so checks allow that.

    The rounding is to the op's dtype, or to what `to` makes of that: another dtype, or "tf32".
    """
    return _state.on_rounding(value, to) if _state.on_rounding and not isinstance(value, Value) else value


@contextmanager
def evaluating(dtype: torch.dtype) -> Iterator[None]:
    """Run cpu_kernel.py for an op called in `dtype`. Autocast stays out: an op has one declared dtype."""
    previous, _state.dtype = _state.dtype, dtype
    try:
        with without_autocast():
            yield
    finally:
        _state.dtype = previous


@contextmanager
def at_rounding_points(change: Callable[[Tensor, FormatFor | None], Tensor]) -> Iterator[None]:
    previous, _state.on_rounding = _state.on_rounding, change
    try:
        yield
    finally:
        _state.on_rounding = previous
