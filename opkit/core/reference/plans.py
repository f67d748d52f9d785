"""The plans of the reference backend: on the CPU they try an op's native functions, and then run its formula."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from opkit.core.reference import native, slices
from opkit.core.reference.results import Promise, fresh, promises

if TYPE_CHECKING:
    from opkit.core.op import Op, Plan, Scalars, Tensors, Wanted


def forward_plan(op: Op, tensors: Tensors, scalars: Scalars) -> Plan:
    promised = promises(op.empty_results(tensors, scalars))
    formula: Plan = partial(op.formula_results, getattr(op.source.cpu, "fast_forward", op.source.cpu.forward))
    if not _has_work_on_the_cpu(tensors, promised):
        return _first_to_accept([formula], promised)
    if op.family == "custom":
        formula = slices.forward(op, formula, tensors, scalars, promised)
    return _first_to_accept([*native.forward(op, tensors, promised), formula], promised)


def backward_plan(op: Op, reads: Tensors, wanted: Wanted, scalars: Scalars) -> Plan:
    count = len(op.outputs)
    promised = promises(op.empty_gradients(reads[:count], reads[count:], wanted, scalars))

    def gradients(wanted: Wanted, reads: Tensors, scalars: Scalars) -> list[Any]:
        return op.formula_gradients(reads[:count], reads[count:], wanted, scalars)

    formula: Plan = partial(gradients, wanted)
    # A custom op's reads end in a stand-in without values for each input that was not saved.
    saves = getattr(op, "saves", ())
    real = count + len(saves) + len(op.statistics) if op.family == "custom" else len(reads)
    if not _has_work_on_the_cpu(reads[:real], promised):
        return _first_to_accept([formula], promised)
    if op.family == "custom":
        formula = slices.backward(op, saves, gradients, reads, scalars, promised)
    return _first_to_accept([*native.backward(op, reads[:real], promised), formula], promised)


def _has_work_on_the_cpu(tensors: Tensors, promised: Sequence[Promise | None]) -> bool:
    return all(each.device.type == "cpu" and 0 not in each.shape for each in (*tensors, *promised) if each is not None)


def _first_to_accept(ways: Sequence[Plan], promised: Sequence[Promise | None]) -> Plan:
    """The last of `ways` is the formula, which never declines."""

    def run(tensors: Tensors, scalars: Scalars) -> list[Any]:
        if torch.is_grad_enabled():
            with torch.no_grad():
                return run(tensors, scalars)
        for way in ways:
            if (values := way(tensors, scalars)) is not NotImplemented:
                break
        return fresh(values, promised, tensors)

    return run
