"""Running a custom op's formula in slices along "..." and its independent axes, so that it takes bounded memory.

An intermediate, such as attention's scores, may be far larger than any input, and the declaration does not tell. So
the formula first runs on the smallest slices, to count what each further cell of those axes makes it allocate.
"""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property
from math import prod
from typing import Any

import torch
from torch import Tensor

from opkit.backends.torch_private import EagerMode, mutates
from opkit.core.declare.declaration import Plan, Scalars, Tensors, Wanted
from opkit.core.declare.dtypes import compute_dtype
from opkit.core.declare.layout import Layout
from opkit.core.declare.rule import ShapeRule
from opkit.core.declare.sharding import Labels
from opkit.core.kernel.geometry import ceil_div

# A slice may allocate this many bytes in all, or as many as the call's tensors hold if that is more.
BUDGET = 32 << 20
# Below either of these, counting would cost more than slices can save.
LEAST_CELLS, LEAST_WORK = 16, 1 << 21

Compute = Callable[[Tensors, Wanted, Scalars], list[Any]]  # `Wanted` is the shape and dtype of each result
Layouts = Sequence[Layout | None]
Window = Mapping[Hashable, slice]


def forward(rule: ShapeRule, formula: Plan, tensors: Tensors, scalars: Scalars, layouts: Layouts) -> Plan:
    labels = rule.axis_labels([*tensors, *map(_without_values, layouts)], scalars)
    inputs, results = labels[: len(tensors)], labels[len(tensors) :]
    return _Slices(lambda reads, _, scalars: formula(reads, scalars), tensors, inputs, layouts, results, results).plan()


def backward(rule: ShapeRule, gradients: Compute, reads: Tensors, scalars: Scalars, layouts: Layouts) -> Plan:
    op = rule.declaration
    results, unsaved = list(op.results), op.stand_ins
    names = (*op.outputs, *op.saves, *op.statistics, *unsaved)
    present = {name: t for name, t in zip(names, reads, strict=True) if t is not None}
    # The stand-in for an input that was not saved has one more axis, last and empty.
    present |= {name: torch.empty(present[name].shape[:-1], device="meta") for name in unsaved if name in present}
    declared = (*op.tensors, *results)
    labels = dict(zip(declared, rule.axis_labels([present.get(name) for name in declared], scalars), strict=True))
    read_labels = [(*labels[name], None) if name in unsaved else labels[name] for name in names]
    deciding = [labels[name] for name in results if name in present]
    return _Slices(gradients, reads, read_labels, layouts, [labels[name] for name in op.tensors], deciding).plan()


def _without_values(layout: Layout | None) -> Tensor | None:
    return None if layout is None else torch.empty(layout.shape, device="meta")


def _part(tensor: Tensor | None, labels: Labels, window: Window) -> Any:
    if tensor is None:
        return None
    whole = slice(None)  # an axis of one value is broadcast
    axes = zip(labels, tensor.shape, strict=True)
    return tensor[tuple(whole if size == 1 else window.get(label, whole) for label, size in axes)]


class _Allocations(EagerMode):
    total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not (func.is_view or mutates(func)):
            results = result if isinstance(result, tuple | list) else (result,)
            self.total += sum(t.nbytes for t in results if isinstance(t, Tensor) and t.layout == torch.strided)
        return result


class _Slices:
    """For tensors laid out as `like`. It slices the axes that all of `deciding`, forward's results, have."""

    def __init__(
        self,
        compute: Compute,
        like: Tensors,
        labels: Sequence[Labels],
        layouts: Layouts,
        result_labels: Sequence[Labels],
        deciding: Sequence[Labels],
    ) -> None:
        self._compute, self._labels, self._layouts, self._result_labels = compute, labels, layouts, result_labels
        self._wanted = [layout and (layout.shape, layout.dtype) for layout in layouts]
        pairs = zip((*like, *layouts), (*labels, *result_labels), strict=True)
        self._tensors = [(list(zip(own, t.shape, strict=True)), t.dtype) for t, own in pairs if t is not None]
        sizes = {label: size for axes, _ in self._tensors for label, size in axes if label is not None and size > 1}
        self._sizes = {a: sizes[a] for a in deciding[0] if a in sizes and all(a in each for each in deciding)}
        self._steps: dict[Hashable, int] | None = None

    def plan(self) -> Plan:
        cells = prod(self._sizes.values())
        rest = max(prod(size for label, size in axes if label not in self._sizes) for axes, _ in self._tensors)
        return self._run if cells >= LEAST_CELLS and cells * rest >= LEAST_WORK else self._whole

    def _whole(self, tensors: Tensors, scalars: Scalars) -> list[Any]:
        return self._compute(tensors, self._wanted, scalars)

    def _run(self, tensors: Tensors, scalars: Scalars) -> list[Any]:
        if self._steps is None:  # at the first run, since a native function may take every call
            self._steps = self._choose_steps(tensors, scalars)
        if not self._steps:
            return self._whole(tensors, scalars)
        # A gradient that lacks a sliced axis is a sum over the slices, which is rounded once, at the end.
        summed = [p and any(axis not in own for axis in self._steps) for p, own in self._result_axes]
        results = [
            p and (p._replace(dtype=compute_dtype(p.dtype)).empty().zero_() if is_sum else p.empty())
            for p, is_sum in zip(self._layouts, summed, strict=True)
        ]
        cuts = [[slice(i, i + step) for i in range(0, self._sizes[axis], step)] for axis, step in self._steps.items()]
        for cut in itertools.product(*cuts):
            parts, values = self._slice(dict(zip(self._steps, cut, strict=True)), tensors, scalars, results)
            for part, value, is_sum in zip(parts, values, summed, strict=True):
                if part is not None:
                    (part.add_ if is_sum else part.copy_)(value)
        return results

    @cached_property
    def _result_axes(self) -> list[tuple[Layout | None, list[Hashable]]]:
        """Each result, and the axes that it has and is not broadcast along."""
        return [
            (p, [label for label, size in zip(labels, p.shape, strict=True) if size > 1] if p else [])
            for p, labels in zip(self._layouts, self._result_labels, strict=True)
        ]

    def _slice(self, window: Window, tensors: Tensors, scalars: Scalars, results: Tensors) -> tuple[Tensors, Tensors]:
        """The parts of `results` in the window, and the formula's values for them."""
        parts = [_part(t, labels, window) for t, labels in zip(results, self._result_labels, strict=True)]
        inputs = [_part(t, labels, window) for t, labels in zip(tensors, self._labels, strict=True)]
        return parts, self._compute(inputs, [None if t is None else (t.shape, t.dtype) for t in parts], scalars)

    def _choose_steps(self, tensors: Tensors, scalars: Scalars) -> dict[Hashable, int]:
        """How far a slice reaches along each axis that is cut. The outermost axes are cut first."""
        held = sum(prod(size for _, size in axes) * dtype.itemsize for axes, dtype in self._tensors)
        cost = self._bytes_of_a_cell(tensors, scalars)
        if cost <= 0:
            return {}
        allowed, inner, steps = max(BUDGET, held) // cost, prod(self._sizes.values()), {}
        for axis, size in self._sizes.items():
            if inner <= allowed:
                break
            inner //= size
            steps[axis] = ceil_div(size, ceil_div(size, max(allowed // inner, 1)))  # slices of about one size
        return steps

    def _bytes_of_a_cell(self, tensors: Tensors, scalars: Scalars) -> int:
        """The least growth along any axis: along the others, parts of the inputs grow too. 0 if slices do not work."""
        results = [p and torch.empty(p.shape, dtype=p.dtype, device="meta") for p in self._layouts]
        totals = []
        for doubled in (None, *self._sizes):
            window = {axis: slice(1 + (axis == doubled)) for axis in self._sizes}
            try:
                with _Allocations() as allocations:  # type: ignore[no-untyped-call]
                    parts, values = self._slice(window, tensors, scalars, results)
            except Exception:  # an op may refuse some sizes. Any other error comes again from the whole call.
                return 0
            if any(part is not None and part.shape != value.shape for part, value in zip(parts, values, strict=True)):
                return 0
            totals.append(allocations.total)
        return int(min(totals[1:]) - totals[0])
