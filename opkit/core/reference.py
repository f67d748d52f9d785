"""How a call runs cpu_kernel.py when no derivative has to see inside it: the plans of the reference backend."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from opkit.core.layout import all_fresh

if TYPE_CHECKING:
    from opkit.core.op import Op, Plan, Scalars, Tensors, Wanted


def forward_plan(op: Op, tensors: Tensors, scalars: Scalars) -> Plan:
    function = getattr(op.source.cpu, "fast_forward", op.source.cpu.forward)

    def run(tensors: Tensors, scalars: Scalars) -> list[Any]:
        with torch.no_grad():
            values = op.formula_results(function, tensors, scalars)
            return all_fresh(values, op.empty_results(tensors, scalars), tensors)

    return run


def backward_plan(op: Op, reads: Tensors, wanted: Wanted, scalars: Scalars) -> Plan:
    count = len(op.outputs)

    def run(reads: Tensors, scalars: Scalars) -> list[Any]:
        arguments = reads[:count], reads[count:], wanted, scalars
        return all_fresh(op.formula_gradients(*arguments), op.empty_gradients(*arguments), reads)

    return run
