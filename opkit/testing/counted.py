"""What the checks do differently for a call whose results have a counted axis."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opkit.core.declare.dtypes import compute_dtype
from opkit.core.op import Op
from opkit.errors import UsageError
from opkit.testing.accuracy import Mismatch


def counts(op: Op, tensors: Sequence[Any], scalars: Sequence[Any]) -> bool:
    return op.family == "custom" and bool(op.runner.rule.forward(tensors, scalars).uncounted)


def shapes(results: Sequence[Tensor]) -> list[torch.Size]:
    return [result.shape for result in results]


def rounding_decided(
    outputs: Sequence[Tensor], evaluate: Callable[[torch.dtype], Sequence[Tensor]], dtype: torch.dtype
) -> bool:
    """Whether the count is the formula's at the working precision, but not in fp64, which then has nothing to compare.

    That happens where a value lies at a threshold, which fp32 rounds.
    """
    found = shapes(outputs)
    return found != shapes(evaluate(torch.float64)) and found == shapes(evaluate(compute_dtype(dtype)))


def require_refusal(call: Callable[[], object], where: str) -> None:
    try:
        call()
    except UsageError:
        return
    raise Mismatch(f"a call that waits for its count was not refused {where}")
