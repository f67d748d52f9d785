import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from opkit.core import Elementwise, Sample, reals
from opkit.errors import InputError


def _never_tying(x: Sample) -> tuple[Callable[[torch.device], Tensor], ...]:
    """An input and two bounds on grids of their own, since torch's gradient at a tie depends on its version."""

    def draw(shape: tuple[int, ...], offset: float, device: torch.device) -> Tensor:
        swapped = x.transposed and len(shape) > 1
        values = (torch.randint(-16, 16, shape[::-1] if swapped else shape, device=device) / 8 + offset).to(x.dtype)
        return (values.mT if swapped else values).requires_grad_()

    return partial(draw, x.shape, 0), partial(draw, x.shape[1:], 1 / 32), partial(draw, x.shape[1:], 1 / 16)


_op = Elementwise(
    __file__,
    tensors={"input": reals(), "min": reals(), "max": reals()},
    gates=True,
    baseline=torch.clamp,
    workloads=[
        *Elementwise.rows("numbers", lambda x: (x, -0.3, 0.3)),  # no 16-bit value is on these bounds
        *Elementwise.rows("broadcast", _never_tying),
    ],
)


def clamp(input: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    """min(max(input, min), max). Each bound is a tensor, a number or None.

    >>> clamp(torch.tensor([-2.0, 0.5, 2.0]), 0, 1)
    tensor([0.0000, 0.5000, 1.0000])
    """
    if min is None and max is None:
        raise InputError("clamp: at least one of min and max must be given")
    return _op(input, -math.inf if min is None else min, math.inf if max is None else max)


def test_gradient_passes_at_the_bounds(device: str) -> None:
    x = torch.tensor([-1.0, 0.0, 1.0, 2.0], device=device, requires_grad=True)
    assert torch.autograd.grad(clamp(x, 0, 1).sum(), x)[0].tolist() == [0.0, 1.0, 1.0, 0.0]


def test_max_wins_when_the_bounds_cross(device: str) -> None:
    assert clamp(torch.tensor([0.0, 3.0], device=device), 2, 1).tolist() == [1.0, 1.0]
