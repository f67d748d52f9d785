"""Benchmark rows for row-wise ops."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from opkit.core.declare.workload import Sample, Workload, sample_for
from opkit.core.op import Op

WIDTHS = (16, 64, 128, 256, 384, 768, 833, 4096, 50257)
_ELEMENTS = 2**26  # well beyond any L2 cache

Arguments = Callable[[Sample], tuple[Any, ...]]


def sized(
    rows: int, width: int, arguments: Arguments, target: tuple[float, float] = (1.0, 1.0), **details: Any
) -> Workload:
    """A bf16 row for a public function whose `arguments` are made around one sample."""
    return Workload(f"{rows}x{width} bf16", arguments(Sample((rows, width), torch.bfloat16)), target=target, **details)


def sweep(arguments: Arguments, widths: Sequence[int] = WIDTHS, label: str = "sweep") -> list[Workload]:
    """Rows of the same size and different widths, against eager torch."""
    rows = [sized(_ELEMENTS // width, width, arguments) for width in widths]
    return [Workload(f"{label} {row.label}", row.args, peers=("eager",)) for row in rows]


def on_both_axes(widths: Sequence[int] = (64, 833, 4096)) -> list[Workload]:
    """Rows for a reduction that takes (input, dim), few very long rows among them."""
    return sweep(lambda x: (x, 1), (*widths, _ELEMENTS // 4), "dim 1") + sweep(
        lambda x: (x, 0), (*widths, _ELEMENTS // 16, _ELEMENTS // 4), "dim 0"
    )


def default_workloads(op: Op) -> list[Workload]:
    def arguments(x: Sample) -> tuple[Any, ...]:
        shapes: dict[str | None, tuple[int, ...]] = {"row": x.shape, "column": x.shape[1:], "per_row": x.shape[:1]}
        tensors = [
            (lambda device: torch.randint(x.shape[1], x.shape[:1], device=device))
            if spec.is_index
            else sample_for(spec, shapes.get(spec.extent, ()), x.dtype)
            for spec in op.tensors.values()
        ]
        return (*tensors, *(domain.example for domain in op.scalars.values()))

    details: dict[str, Any] = {"function": op, "baseline": op.formula, "backward": op.declaration.has_backward}
    details |= {"mutates": bool(op.declaration.mutates), "floor": not op.declaration.mutates}
    return [sized(_ELEMENTS // w, w, arguments, **details) for w in (128, 833, 4096)]
