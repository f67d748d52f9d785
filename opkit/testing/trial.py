"""One case made real: its tensors on a backend, the op's results there, and the formula's beside them."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from opkit.backends.device import launch_counts
from opkit.backends.selection import AUTO, BACKENDS
from opkit.backends.torch_versions import allowing_tf32
from opkit.core.declare.declaration import Wanted, as_listed
from opkit.core.declare.dtypes import FLOATS
from opkit.core.op import Op
from opkit.testing import counted
from opkit.testing.accuracy import Mismatch, Values, hold_close, hold_equal, hold_to_formula
from opkit.testing.cases import Case, describe, laid_out
from opkit.testing.draw_effects import conformed

# What the ops run on for each of the checker's backends, posed ones such as "sanitized:90" included.
SETTINGS = BACKENDS | {"cuda": AUTO}


def as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def in_dtype(tensors: Sequence[Tensor | None], dtype: torch.dtype) -> list[Any]:
    """Detached CPU copies, the floating ones in `dtype`."""
    return [t if t is None else t.detach().to("cpu", dtype if t.dtype in FLOATS else t.dtype) for t in tensors]


def _copy(tensor: Tensor) -> Tensor:
    """With the same strides and alignment."""
    start, size = tensor.storage_offset(), tensor.untyped_storage().nbytes() // tensor.itemsize
    if size > 4 * (tensor.numel() + 16):  # its slices lie far apart, in memory that must stay untouched
        axis = max(range(-tensor.dim(), 0), key=tensor.stride)
        return laid_out(tensor, f"far{axis}", tensor.device)
    whole = torch.empty(size, dtype=tensor.dtype, device=tensor.device)
    return whole.copy_(tensor.as_strided((size,), (1,), 0)).as_strided(tensor.shape, tensor.stride(), start)


@contextmanager
def deterministic() -> Iterator[None]:
    previous = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* is declared with deterministic=False")
            yield
    finally:
        torch.use_deterministic_algorithms(previous[0], warn_only=previous[1])


@contextmanager
def torch_settings(case: Case) -> Iterator[None]:
    with deterministic() if case.deterministic else nullcontext(), allowing_tf32() if case.tf32 else nullcontext():
        yield


class Trial:
    def __init__(self, op: Op, case: Case, backend: str) -> None:
        case = conformed(op.declaration, case)
        self.op, self.case, self.scalars = op, case, case.scalars
        self.runs_on = backend
        self.runs_kernel = backend != "reference"
        self.backend = SETTINGS[backend]
        self.device = "cuda" if backend == "cuda" else "cpu"
        self.tensors = case.place(self._values(), self.device)

    def _values(self) -> list[Tensor | None]:
        op, values = self.op, self.case.values()
        if op.fix_up is None:
            return values
        named = SimpleNamespace(**dict(zip((*op.tensors, *op.scalars), (*values, *self.scalars), strict=True)))
        op.fix_up(named)
        return [getattr(named, name) for name in op.tensors]

    def __str__(self) -> str:
        random = {name: spec.random for name, spec in self.op.tensors.items() if spec.random}
        return describe([*self.op.tensors, *self.op.scalars], self.tensors, self.case, random)

    @property
    def wanted(self) -> Wanted:
        return self.op.declaration.wanted(self.tensors) or [None] * len(self.tensors)

    def with_other_values(self) -> "Trial":
        return Trial(self.op, replace(self.case, seed=self.case.seed + 1), self.runs_on)

    def spare(self, tensors: Sequence[Any] = ()) -> list[Any]:
        """The inputs, with a copy of each that the op would write to."""
        written = self.op.declaration.written.values()
        return [_copy(t) if index in written else t for index, t in enumerate(tensors or self.tensors)]

    def call(self, *args: Any, function: Callable[..., Any] | None = None) -> tuple[Tensor, ...]:
        """The op's outputs, and then the new values of what it mutates. `args` stay as they are."""
        spare = self.spare(args)
        outputs = as_listed((function or self.op)(*spare))
        return *outputs, *(spare[position] for position in self.op.declaration.written.values())

    def outputs(self, function: Callable[..., Any] | None = None, tensors: Sequence[Any] = ()) -> tuple[Tensor, ...]:
        outputs = as_tuple((function or self.call)(*(tensors or self.tensors), *self.scalars))
        return as_tuple(self.op.canonical(*outputs)) if self.op.canonical else outputs

    def named_outputs(self, outputs: Sequence[Tensor]) -> Values:
        return dict(zip(self.op.outputs, outputs, strict=True))

    def named_gradients(self, gradients: Sequence[Tensor | None]) -> Values:
        named = zip(self.op.tensors, gradients, strict=True)
        return {f"the gradient of {name}": gradient for name, gradient in named if gradient is not None}

    def gradients(
        self, outputs: Sequence[Tensor], grads: Sequence[Any], tensors: Sequence[Any] = (), **options: bool
    ) -> list[Any]:
        """By autograd: one for each tensor input, with None where none is needed."""
        tensors = tensors or self.tensors
        leaves = [t for t in tensors if t is not None and t.requires_grad]
        used = [(out, grad) for out, grad in zip(outputs, grads, strict=True) if grad is not None and out.requires_grad]
        if used and all(out.shape == grad.shape for out, grad in used):  # else rounding has moved a count
            roots, seeds = zip(*used, strict=True)
            found = iter(torch.autograd.grad(roots, leaves, seeds, materialize_grads=True, **options))
        else:
            found = map(torch.zeros_like, leaves)
        return [next(found) if t is not None and t.requires_grad else None for t in tensors]

    def everything(self, function: Callable[..., Any] | None = None, grads: Sequence[Any] = ()) -> Values:
        """The outputs and the gradients."""
        outputs = self.outputs(function)
        gradients = self.gradients(outputs, grads or self.case.upstream(outputs))
        return {**self.named_outputs(outputs), **self.named_gradients(gradients)}

    def leaves(self, dtype: torch.dtype) -> list[Any]:
        """The inputs on the CPU in `dtype`, needing the same gradients."""
        copies = in_dtype(self.tensors, dtype)
        return [
            c if c is None else c.requires_grad_(t.requires_grad) for c, t in zip(copies, self.tensors, strict=True)
        ]

    def dtype_of(self, outputs: Sequence[Tensor]) -> torch.dtype:
        """The op's own, which sets the precision of its arithmetic. A custom op's first float output tells it."""
        floats = [out.dtype for out in outputs if out.dtype in FLOATS]
        if self.op.family == "custom" and floats:
            return floats[0]
        return self.op.runner.rule.forward(self.tensors, self.scalars).dtype

    def check_forward(self) -> None:
        before = launch_counts.total()
        outputs = self.outputs()
        has_work = all(t is None or t.numel() for t in (*outputs, *self.tensors))
        if self.runs_kernel and has_work and launch_counts.total() == before:
            raise Mismatch("no kernel was launched")
        for (name, spec), out in zip(self.op.declaration.outputs.items(), outputs, strict=True):
            if out.requires_grad and not spec.differentiable:
                raise Mismatch(f"{name} is a constant, but it has a gradient")
        if not self._rounding_decided(outputs):
            self.hold_outputs(outputs)

    @property
    def counts(self) -> bool:
        return counted.counts(self.op, self.tensors, self.scalars)

    def _rounding_decided(self, outputs: Sequence[Tensor]) -> bool:
        def evaluate(dtype: torch.dtype) -> tuple[Tensor, ...]:
            return as_tuple(self.op.formula(*in_dtype(self.tensors, dtype), *self.scalars))

        return self.counts and counted.rounding_decided(outputs, evaluate, self.dtype_of(outputs))

    def hold_outputs(self, outputs: Sequence[Tensor], tensors: Sequence[Any] = ()) -> None:
        hold_to_formula(
            self.named_outputs(outputs),
            lambda dtype: self.named_outputs(self.outputs(self.op.formula, in_dtype(tensors or self.tensors, dtype))),
            self.dtype_of(outputs),
            unbiased=self.runs_kernel,
        )

    def check_backward(self) -> None:
        outputs = self.call(*self.tensors, *self.scalars)  # in the kernel's order, as what it saved is
        node: Any = next((out.grad_fn for out in outputs if out.grad_fn), None)
        grads = self.case.upstream(outputs)
        if node is not None and any(grad is not None for grad in grads) and not self._rounding_decided(outputs):
            saved = node.saved_tensors
            self.hold_gradients(self.gradients(outputs, grads), outputs, grads, saved)

    def hold_gradients(
        self, gradients: Sequence[Any], outputs: Sequence[Tensor], grads: Sequence[Any], saved: Sequence[Any]
    ) -> None:
        """The formula starts from what was really saved: an output is saved as rounded."""

        def evaluate(dtype: torch.dtype) -> Values:
            wanted = [spec and (spec[0], dtype) for spec in self.wanted]
            found = self.op.runner.formula.gradients(in_dtype([*grads, *saved], dtype), wanted, self.scalars)
            return self.named_gradients(found)

        # A kernel may take a slope as torch does, though cpu_kernel.py has a more careful form.
        peer = None if self.op.canonical else partial(self.by_autograd, grads)
        found, dtype = self.named_gradients(gradients), self.dtype_of(outputs)
        hold_to_formula(found, evaluate, dtype, unbiased=self.runs_kernel, peer=peer)

    def by_autograd(self, grads: Sequence[Any], dtype: torch.dtype) -> Values:
        """The outputs of the formula's forward in `dtype`, and autograd's gradients of it."""
        leaves = self.leaves(dtype)
        outputs = self.outputs(self.op.formula, leaves)
        gradients = self.gradients(outputs, in_dtype(grads, dtype), leaves)
        return {**self.named_outputs(outputs), **self.named_gradients(gradients)}

    def hold_same(self, found: Values, expected: Values, why: str) -> None:
        """Two runs of this trial have the same bits, unless the op declares that they need not."""
        try:
            hold_equal(found, expected, why)
        except Mismatch as mismatch:
            if self.op.family != "custom":
                raise
            outputs = [expected[name] for name in self.op.outputs]
            evaluate = partial(self.by_autograd, self.case.upstream(outputs))
            hold_close(found, expected, evaluate, self.dtype_of(outputs), why)
            if self.op.declaration.deterministic:
                advice = "Only the last bits differ. If atomics are the cause, declare deterministic=False in mod.py."
                raise Mismatch(f"{mismatch}\n{advice}") from None
