"""The plans of the reference backend: on the CPU they try an op's native functions, and then run its formula."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from opkit.backends.selection import Backend
from opkit.core.declare.declaration import Declaration, Plan, Scalars, Tensors, Wanted
from opkit.core.declare.dtypes import compute_dtype
from opkit.core.declare.layout import Layout
from opkit.core.declare.rule import Frame, ShapeRule
from opkit.core.formula import native, slices
from opkit.core.formula.formula import Formula

Layouts = Sequence[Layout | None]


def forward_plan(rule: ShapeRule, formula: Formula, frame: Frame, tensors: Tensors, scalars: Scalars) -> Plan:
    declaration, layouts = rule.declaration, frame.layouts(tensors)
    ways: list[Plan] = [partial(formula.results, function=getattr(declaration.source.cpu, "fast_forward", None))]
    if not frame.uncounted and _has_work_on_the_cpu(tensors, layouts):
        last = slices.forward(rule, ways[0], tensors, scalars, layouts) if _may_slice(declaration) else ways[0]
        ways = [*native.forward(declaration, tensors, layouts), last]
    plan = _counting(ways[0], frame) if frame.uncounted else _first_to_accept(ways, layouts)
    real = compute_dtype(frame.dtype)

    def run(tensors: Tensors, scalars: Scalars) -> list[Any]:
        declaration.runtime_scalars(scalars, real)  # it refuses what a kernel would
        return plan(tensors, scalars)

    return run if declaration.scalars else plan


def backward_plan(
    rule: ShapeRule, formula: Formula, frame: Frame, reads: Tensors, wanted: Wanted, scalars: Scalars
) -> Plan:
    declaration, layouts = rule.declaration, frame.layouts(reads)
    last: Plan = lambda reads, scalars: formula.gradients(reads, wanted, scalars)  # noqa: E731
    if not _has_work_on_the_cpu(with_values := reads[: len(declaration.backward_reads)], layouts):
        return _first_to_accept([last], layouts)
    if _may_slice(declaration):
        last = slices.backward(rule, formula.gradients, reads, scalars, layouts)
    return _first_to_accept([*native.backward(declaration, with_values, layouts), last], layouts)


def delegated_plan(
    formula: Formula, delegate: Callable[..., Any], backend: Backend, frame: Frame, reads: Tensors
) -> Plan:
    """Backward by the ops that mod.py names, on any backend."""
    return _first_to_accept([partial(formula.delegated, delegate, backend, frame)], frame.layouts(reads))


def _may_slice(op: Declaration) -> bool:
    return op.family == "custom" and not op.is_random  # a slice would count its random numbers from 0


def _counting(formula: Plan, frame: Frame) -> Plan:
    """The results' layouts are known only once the formula has run."""

    @torch.no_grad()
    def run(tensors: Tensors, scalars: Scalars) -> list[Any]:
        values = formula(tensors, scalars)
        return _adopted(values, frame.fitted(values).layouts(tensors), tensors)

    return run


def _adopted(values: Sequence[Any], layouts: Layouts, reads: Tensors) -> list[Any]:
    """Each result gets its layout, and memory of its own."""
    results: list[Any] = []
    for value, layout in zip(values, layouts, strict=True):
        results.append(layout and layout.adopt(value, (*reads, *results)))
    return results


def _has_work_on_the_cpu(tensors: Tensors, layouts: Layouts) -> bool:
    return all(each.device.type == "cpu" and 0 not in each.shape for each in (*tensors, *layouts) if each is not None)


def _first_to_accept(ways: Sequence[Plan], layouts: Layouts) -> Plan:
    """The last of `ways` never declines."""

    def run(reads: Tensors, scalars: Scalars) -> list[Any]:
        if torch.is_grad_enabled():
            with torch.no_grad():
                return run(reads, scalars)
        for way in ways:
            if (values := way(reads, scalars)) is not NotImplemented:
                break
        return _adopted(values, layouts, reads)

    return run
