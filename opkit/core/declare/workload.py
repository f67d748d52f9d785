"""Benchmark workloads as plain data, which `opkit.bench` interprets."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from opkit.core.declare.domains import Integers, Reals, reals
from opkit.core.declare.random import random_like
from opkit.core.declare.tensors import TensorSpec, allowed_dtypes


@dataclass(frozen=True)
class Sample:
    """A random tensor to be made: normal values, or uniform ones where `values` has bounds."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    values: Reals = field(default_factory=reals)
    transposed: bool = False  # the last two axes are swapped in memory
    requires_grad: bool = True


def sample_for(spec: TensorSpec, shape: tuple[int, ...], dtype: torch.dtype, transposed: bool = False) -> Any:
    """An argument for a declared input of an op that is called in `dtype`."""
    if spec.is_number:
        return spec.reals.example
    if spec.random:
        return lambda device: random_like(torch.empty((), device=device).expand(shape))
    dtype = allowed_dtypes(spec.dtype, dtype)[0]
    if spec.is_floating:
        return Sample(shape, dtype, spec.reals, transposed, requires_grad=not spec.constant)
    low, high = (spec.values.low, spec.values.high) if isinstance(spec.values, Integers) else (0, 1)
    return lambda device: torch.randint(low, high + 1, shape, device=device).to(dtype)


@dataclass(frozen=True)
class Peer:
    """Another library's way to do a workload.

    `adapt` gets the baseline's call, a dataclass with `function`, `args` and `kwargs`. It gives the peer's call, made
    with `dataclasses.replace`, or None if the peer does not do this workload. It is not timed, so it is the place to
    import the library, and to copy the arguments to new leaves in the layout that the library prefers.
    """

    name: str
    adapt: Callable[[Any], Any]
    package: str = "torch"  # the distribution without which it is shown as missing
    capturable: bool = True  # False if it synchronises: its kernels' times are then summed by the profiler
    module: str | None = None  # imported ahead, if that is slow
    # If its first call fills a cache on disk: one process makes that call ahead, or all share its Triton autotuning.
    warming: Literal["alone", "shared"] | None = None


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
    peers: tuple[str, ...] | None = None  # the only peers to run, such as ("eager",); default: all of its own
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
    # Its peers beside "eager" and "compile". A string "module:NAME" names a Peer that only `opkit bench` imports.
    further_peers: tuple[Peer | str, ...] = ()
    # If set, this is a small call, and its row is chained host time. It replaces the one that would be derived.
    chained: bool = False
    # The most that the time may be, forward and forward+backward. For a chained row it is a multiple of the fastest
    # peer's. Any other workload gets a row of wall time, as modules always do, and it is a multiple of its GPU time.
    host_target: tuple[float, float] | None = None
    random: bool = False  # its results are random, so only their mean and spread are held to the baseline's
    mutates: bool = False  # it writes to arguments, whose new values then count among its results
