"""Benchmark rows for element-wise ops."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from opkit.core.declare.declaration import Declaration
from opkit.core.declare.domains import Reals
from opkit.core.declare.workload import Sample, Workload, sample_for

_SHAPE = (32768, 3072)
_SIZE = "x".join(map(str, _SHAPE))
_FORMS = {"bf16": (torch.bfloat16, False), "fp32": (torch.float32, False), "bf16 transposed": (torch.bfloat16, True)}


def rows(label: str, arguments: Callable[[Sample], tuple[Any, ...]], values: Reals | None = None) -> list[Workload]:
    """The family's usual bench rows, for a public function whose `arguments` are made around one large sample."""
    return [
        Workload(f"{label} {_SIZE} {name}", arguments(Sample(_SHAPE, dtype, values or Reals(), swapped)))
        for name, (dtype, swapped) in _FORMS.items()
    ]


def default_workloads(
    op: Declaration, call: Callable[..., Any], public: Callable[..., Any], names_outputs: bool = False
) -> list[Workload]:
    """The scalars are the defaults of the `public` function."""
    defaults = {name: parameter.default for name, parameter in inspect.signature(public).parameters.items()}
    usual = {
        name: defaults[name] if isinstance(defaults.get(name), int | float | str) else domain.example
        for name, domain in op.scalars.items()
    }
    forms = {
        name: [sample_for(spec, _SHAPE, dtype, swapped) for spec in op.tensors.values()]
        for name, (dtype, swapped) in _FORMS.items()
    }
    *_, (last_name, last) = op.tensors.items()
    if len(op.tensors) > 1 and last_name not in op.mutates:
        forms["bf16 broadcast"] = [*forms["bf16"][:-1], sample_for(last, _SHAPE[1:], torch.bfloat16)]
    # Where every partial is 0, backward reads nothing, so there are no bytes to hold its time to.
    sloped = op.has_backward and (
        names_outputs or bool(op.saves) or bool(torch.tensor(op.source.cpu.derivative(*usual.values())).any())
    )
    return [
        Workload(
            " ".join((*map(str, options), _SIZE, label)),
            (*samples, *(usual | dict(zip(op.choices, options, strict=True))).values()),
            function=call,
            backward=sloped,
            floor=not op.mutates,
            mutates=bool(op.mutates),
        )
        for options in op.option_combinations()
        for label, samples in forms.items()
    ]
