"""Turns a workload into tensors, and into the steps that are checked and timed."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from opkit.core import Sample, Workload
from opkit.errors import FolderError

# The outputs, and the gradients of the leaves.
StepResult = tuple[list[Tensor], Sequence[Tensor | None]]


@dataclass(frozen=True)
class Call:
    """A function or module with its arguments: one contender's way to do a workload."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    autocast: torch.dtype | None = None

    @property
    def arguments(self) -> list[Tensor]:
        return tensors_in([*self.args, *self.kwargs.values()])

    @property
    def inputs(self) -> list[Tensor]:
        """Arguments, then parameters in order of name, so that two modules with one state agree."""
        named = dict(self.function.named_parameters()) if isinstance(self.function, nn.Module) else {}
        return [*self.arguments, *(named[name] for name in sorted(named))]

    def precision(self, device: torch.device) -> AbstractContextManager[object]:
        """The function is to be called inside this."""
        if self.autocast is None:
            return nullcontext()
        # Cached casts would outlive a graph capture.
        return torch.autocast(device.type, self.autocast, cache_enabled=False)

    def outputs(self, device: torch.device) -> list[Tensor]:
        with self.precision(device):
            return tensors_in(self.function(*self.args, **self.kwargs))

    def on_copies(self) -> "Call":
        """The same call, on arguments of the same values and strides in other memory."""
        return self._on_leaves(lambda tensor: copy.deepcopy(tensor.detach()))

    def on_new_leaves(self) -> "Call":
        """The same call on the same memory, with gradients of its own."""
        return self._on_leaves(Tensor.detach)

    def _on_leaves(self, make: Callable[[Tensor], Tensor]) -> "Call":
        def leaf(value: Any) -> Any:
            return make(value).requires_grad_(value.requires_grad) if isinstance(value, Tensor) else value

        return Call(self.function, *map_arguments(leaf, self.args, self.kwargs), self.autocast)

    def widened(self) -> "Call":
        """The same call, with the same values, in higher precision."""
        half = self.autocast is None and all(x.element_size() < 4 for x in self.inputs if x.is_floating_point())
        dtype = torch.float32 if half else torch.float64

        def widen(value: Any) -> Any:
            if isinstance(value, Tensor) and value.is_floating_point():
                return value.detach().to(dtype).requires_grad_(value.requires_grad)
            return value

        function = copy.deepcopy(self.function).to(dtype) if isinstance(self.function, nn.Module) else self.function
        return Call(function, *map_arguments(widen, self.args, self.kwargs))


class Step:
    """One forward, or forward and backward, of a call. It keeps no autograd graph alive between runs."""

    def __init__(self, call: Call, device: torch.device, backward: bool, upstream: Sequence[Tensor] = ()) -> None:
        self.call = call
        self.device = device
        self.leaves = [x for x in call.inputs if x.requires_grad] if backward else []
        self.upstream = list(upstream)  # if none is given, the first run draws it

    def __call__(self) -> StepResult:
        with torch.set_grad_enabled(bool(self.leaves)):
            outputs = self.call.outputs(self.device)
        if not self.leaves:
            return outputs, ()
        roots = [y for y in outputs if y.requires_grad]
        if not self.upstream:
            self.upstream = [torch.randn_like(y) for y in roots]
        gradients = torch.autograd.grad(roots, self.leaves, self.upstream, allow_unused=True)
        return [y.detach() for y in outputs], gradients


def make_calls(workload: Workload, device: torch.device) -> tuple[Call, Call]:
    """opkit's call and the eager baseline's, on the same random tensors."""
    function, baseline = workload.function, workload.baseline
    if function is None or baseline is None:
        raise FolderError(f"the workload {workload.label!r} needs both a function and a baseline")
    torch.manual_seed(0)
    args, kwargs = map_arguments(lambda spec: _make_argument(spec, device), workload.args, workload.kwargs)
    if workload.module_dtype is not None:
        ours, theirs = (make().to(device, workload.module_dtype) for make in (function, baseline))
        ours.load_state_dict(theirs.state_dict())
        function, baseline = ours, theirs
    call = Call(function, args, kwargs, workload.autocast)
    return call, replace(call, function=baseline)


def passes_of(workload: Workload) -> dict[str, bool]:
    """The name of each pass, and whether it includes backward."""
    return {"forward": False, "forward+backward": True} if workload.backward else {"forward": False}


@contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    before, matmul.allow_tf32 = matmul.allow_tf32, allowed
    try:
        yield
    finally:
        matmul.allow_tf32 = before


def tensors_in(value: object) -> list[Tensor]:
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def map_arguments(
    convert: Callable[[Any], Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    def visit(value: Any) -> Any:
        return type(value)(map(visit, value)) if type(value) in (tuple, list) else convert(value)

    return visit(tuple(args)), {name: visit(value) for name, value in kwargs.items()}


def _make_argument(spec: object, device: torch.device) -> object:
    if isinstance(spec, Sample):
        return _draw(spec, device)
    return spec(device) if callable(spec) else spec


def _draw(sample: Sample, device: torch.device) -> Tensor:
    shape = sample.shape
    if sample.transposed:
        shape = (*shape[:-2], shape[-1], shape[-2])
    low, high = sample.values.low, sample.values.high
    values = torch.empty(shape, device=device, dtype=torch.promote_types(sample.dtype, torch.float32))
    if math.isinf(low) and math.isinf(high):
        values.normal_()
    else:
        # A range with one bound gets a width like that of normal values.
        values.uniform_(low if math.isfinite(low) else high - 4, high if math.isfinite(high) else low + 4)
    values = values.to(sample.dtype)
    if sample.transposed:
        values = values.transpose(-1, -2)
    return values.requires_grad_(sample.requires_grad and values.is_floating_point())
