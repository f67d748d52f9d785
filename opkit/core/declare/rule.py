"""The first half of a family: the shapes of an op's results, and how its tensors look to cpu_kernel.py."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from opkit.core.declare.declaration import Declaration, Scalars, Spec, Tensors, Wanted
from opkit.core.declare.dtypes import FLOATS, compute_dtype
from opkit.core.declare.layout import Layout, Shape, dense_strides
from opkit.core.declare.sharding import Labels
from opkit.core.declare.tensors import TensorSpec, allowed_dtypes


class Frame(ABC):
    """What follows from the arguments of one pass, forward or backward. Plans keep it, so it holds no tensor."""

    op: Declaration
    dtype: torch.dtype  # the op's own
    device: torch.device
    results: Mapping[str, Spec | None]  # by name, with None for a gradient that is not wanted
    sizes: Any  # of the axes, by name
    uncounted: Sequence[str] = ()  # the axes whose sizes the values have yet to decide

    def for_flops(self) -> Any:
        """What the declaration's `flops` is called with."""
        return self.sizes

    def fitted(self, results: Sequence[Any]) -> "Frame":
        """With the uncounted axes as long as they are in forward's `results`."""
        return self

    def traced(self) -> "Frame":
        """With a new symbol for each uncounted axis. Only an operator's fake kernel may ask."""
        return self

    def layouts(self, reads: Tensors) -> list[Layout | None]:
        return [
            spec and Layout(tuple(spec[0]), tuple(self.strides(name, spec[0], reads)), spec[1], self.device)
            for name, spec in self.results.items()
        ]

    def strides(self, name: str, shape: Shape, reads: Tensors) -> Shape:
        return dense_strides(shape)

    def stored(self, name: str, tensor: Tensor | None) -> Tensor | None:
        """The tensor, or what stands for it if it is absent."""
        return tensor

    def argument(self, name: str, tensor: Tensor | None) -> Tensor | None:
        """A tensor as the formula gets it: in the compute dtype, unless it holds indices or a custom op's integers."""
        spec, real = self.op.specs[name], compute_dtype(self.dtype)
        if (tensor := self.stored(name, tensor)) is None:
            return None
        if spec.random:
            return spec.random.numbers(tensor, real)
        return tensor if not tensor.is_floating_point() and self.op.keeps_integers(name) else tensor.to(real)

    @abstractmethod
    def result(self, name: str, value: Any, shape: Shape, reads: Tensors) -> Tensor:
        """What the formula returned for `name`, in its shape."""


class ShapeRule(ABC):
    """`forward_takes` and `backward_takes` name the arguments of cpu_kernel.py's two functions."""

    declaration: Declaration
    forward_takes: Sequence[str]
    backward_takes: Sequence[str]
    backward_name = "backward"
    differentiable_backward: Callable[..., Any] | None = None  # by other ops, in place of the formula's
    reads_real_scalars = False  # a result's shape or dtype, or a check, may depend on one
    may_count = False  # values may decide a result's shape

    @abstractmethod
    def forward(self, tensors: Tensors, scalars: Scalars, *, any_floats: bool = False) -> Frame:
        """Check the arguments. The formula takes `any_floats`, because tests run it in other precisions."""

    @abstractmethod
    def backward(self, reads: Tensors, wanted: Wanted, scalars: Scalars) -> Frame: ...

    def narrowed(self, backward: Callable[..., Any], reads: Tensors, wanted: Wanted) -> Callable[..., Any]:
        """cpu_kernel.py's backward, or one that leaves out what this call does not need."""
        return backward

    @abstractmethod
    def axis_labels(self, tensors: Tensors, scalars: Scalars) -> Sequence[Labels]:
        """For sharding: labels for each of `tensors`, which are the inputs and then all of forward's results."""

    @abstractmethod
    def batched(
        self, returned: Sequence[str], size: int, tensors: Tensors, dims: Sequence[int | None], scalars: Scalars
    ) -> Sequence[Any] | None:
        """For vmap: the arguments of one call whose `returned` have the batch axis first, if there is such a call."""


def empties(frame: Frame, reads: Tensors) -> list[Any]:
    """What a pass would make, without values."""
    return [layout and layout.empty() for layout in frame.layouts(reads)]


def accepted_dtypes(spec: TensorSpec, own: torch.dtype, any_floats: bool) -> Sequence[torch.dtype]:
    """For an input of an element-wise or row-wise op."""
    return FLOATS if spec.dtype is None or (any_floats and spec.is_floating) else allowed_dtypes(spec.dtype, own)


def result_dtypes(op: Declaration, tensors: Tensors, scalars: Scalars, own: torch.dtype) -> dict[str, torch.dtype]:
    """For the same two families. A mutated input keeps its dtype."""
    named = SimpleNamespace(**dict(zip(op.scalars, scalars, strict=True)))
    dtypes = {
        name: spec.dtype(named) if callable(spec.dtype) else allowed_dtypes(spec.dtype, own)[0]
        for name, spec in op.results.items()
    }
    return dtypes | {list(op.outputs)[result]: tensors[position].dtype for result, position in op.written.items()}


def own_dtypes(op: Declaration, reads: Tensors, wanted: Wanted) -> list[torch.dtype]:
    """In a backward, the dtypes that tell the op's own: its outputs' if they have that, and else its inputs'."""
    grads = {name: t.dtype for name, t in zip(op.outputs, reads, strict=False) if t is not None}
    if own := [dtype for name, dtype in grads.items() if op.outputs[name].dtype is None]:
        return own
    inputs = {name: spec[1] for name, spec in zip(op.tensors, wanted, strict=True) if spec}
    inputs |= {name: t.dtype for name, t in zip(op.backward_reads, reads, strict=False) if t is not None and t.dim()}
    own = [inputs[name] for name, spec in op.tensors.items() if spec.dtype is None and name in inputs]
    return [torch.float64] if torch.float64 in grads.values() else own or [torch.float32]


def gradient_specs(declaration: Declaration, wanted: Wanted) -> dict[str, Spec | None]:
    return {f"grad_{name}": spec for name, spec in zip(declaration.tensors, wanted, strict=True)}
