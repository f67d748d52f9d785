"""An axis whose size the values decide, and the places in which a call with one cannot run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from opkit.core.declare.declaration import Plan, Scalars, Tensors
from opkit.errors import UsageError

_REASONS = {
    "under vmap": "each sample would have its own. Call it once for each sample",
    "on DTensors": "each process would have its own. Call it on to_local() or full_tensor()",
    "in a CUDA graph's capture": "it waits for the GPU to learn it. Call it outside the graph",
    "on meta tensors": "they have none. Use FakeTensorMode with a ShapeEnv, as torch.compile does",
}


@dataclass(frozen=True)
class Counted:
    """A rule for a derived axis that gives None where the call must count."""

    unless: Callable[[Any], int | None] | None

    def __call__(self, sizes: Any) -> int | None:
        return None if self.unless is None else self.unless(sizes)


def counted(*, unless: Callable[[Any], int | None] | None = None) -> Counted:
    """An axis of the results whose size the values decide. A call waits for the GPU to learn it.

    `unless` gets the other sizes and the scalars by name. Where it gives a size and not None, the call is an ordinary
    one with that size.
    """
    return Counted(unless)


def refuse_counting(op: str, axes: Sequence[str], where: str) -> None:
    """Raise if the call has any `axes` to count."""
    if axes:
        raise UsageError(
            f"{op}: this call cannot run {where}, since values decide the size of {' and '.join(axes)}, "
            f"and {_REASONS[where]}"
        )


def is_capturing(place: torch.device) -> bool:
    return place.type == "cuda" and torch.cuda.is_current_stream_capturing()


def outside_graphs(op: str, axes: Sequence[str], place: torch.device, plan: Plan) -> Plan:
    """`plan`, refused before it queues anything. A wait would end the capture with an error that names no op."""

    def run(reads: Tensors, scalars: Scalars) -> list[Any]:
        if is_capturing(place):
            refuse_counting(op, axes, "in a CUDA graph's capture")
        return plan(reads, scalars)

    return run
