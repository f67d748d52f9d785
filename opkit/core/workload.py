"""Benchmark workloads as plain data, which `opkit.bench` interprets."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from opkit.core.domains import Reals, reals


@dataclass(frozen=True)
class Sample:
    """A random tensor to be made: normal values, or uniform ones where `values` has bounds."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    values: Reals = field(default_factory=reals)
    transposed: bool = False  # the last two axes are swapped in memory
    requires_grad: bool = True


@dataclass(frozen=True)
class Workload:
    """One row of `opkit bench`: `function(*args, **kwargs)` against `baseline(*args, **kwargs)`.

    An argument is a `Sample`, a function from a `torch.device` to a tensor, or a constant such as None. The result is
    a tensor or a tuple of them; integer ones must equal the baseline's.
    """

    label: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    function: Callable[..., Any] | None = None  # default: the folder's public function
    baseline: Callable[..., Any] | None = None  # the same in eager torch; default: the op's own baseline
    backward: bool = True
    # The speed-up wanted over the fastest peer, forward and forward+backward. 1 is parity: within 3%.
    target: tuple[float, float] = (1.0, 1.0)
    peers: tuple[str, ...] | None = None  # the only peers to run, such as ("eager",); default: all of the op's
    peers_in_target: tuple[str, ...] | None = None  # such as ("eager",); default: every peer that runs
    autocast: torch.dtype | None = None
    allow_tf32: bool = False
    # For arithmetic that is meant to be coarser than eager torch's: the result is held to this atol and rtol instead.
    tolerance: float | None = None
    floor: bool = True  # False where arithmetic sets the pace, so that the least bytes say nothing
    # If set, `function` and `baseline` take no arguments and make the `nn.Module`s to call. Both get the baseline's
    # state in this dtype, and their parameters take gradients.
    module_dtype: torch.dtype | None = None
    # For a search, which finds other things in a higher precision: sorts the outputs, which must then equal the
    # baseline's exactly.
    canonical: Callable[..., Any] | None = None
