"""Row inputs that broadcast. The kernels see them expanded, and their gradients are summed afterwards."""

from collections.abc import Callable
from typing import Any

from opkit.core.declare.declaration import Declaration, Plan, Scalars, Tensors
from opkit.core.declare.dtypes import compute_dtype
from opkit.core.rowwise.rule import Rows


def with_whole_rows(
    op: Declaration, direction: str, frame: Rows, reads: Tensors, plan_for: Callable[[Rows, Tensors], Plan]
) -> Plan:
    """The plan that `plan_for` makes for operands of the whole shape, fitted to those that broadcast to it."""
    shape, names = tuple(frame.shape), op.tensors if direction == "FORWARD" else op.backward_reads
    smaller = [
        t is not None and op.specs[name].broadcasts and t.shape != shape for name, t in zip(names, reads, strict=True)
    ]
    summed = {
        name: spec
        for name, spec in frame.results.items()
        if spec and op.specs[name].broadcasts and tuple(spec[0]) != shape
    }
    if not (any(smaller) or summed):
        return plan_for(frame, reads)

    def expanded(reads: Tensors) -> Tensors:
        return [t.expand(shape) if small else t for t, small in zip(reads, smaller, strict=True)]

    terms = shape, compute_dtype(frame.dtype)  # not yet rounded, since a sum of many would show it
    plan = plan_for(frame.with_results({**frame.results, **dict.fromkeys(summed, terms)}), expanded(reads))
    sums = [summed.get(name) for name in frame.results]

    def run(reads: Tensors, scalars: Scalars) -> list[Any]:
        results = zip(plan(expanded(reads), scalars), sums, strict=True)
        return [t.sum_to_size(spec[0]).to(spec[1]) if spec else t for t, spec in results]

    return run
