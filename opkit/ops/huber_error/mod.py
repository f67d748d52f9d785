import math

import torch
from torch import Tensor

from opkit.core import Elementwise, reals
from opkit.errors import InputError

_op = Elementwise(
    __file__,
    tensors={"x": reals(), "y": reals()},
    scalars={"delta": reals(0.01, 100.0, edges=(1.0,), strict=False)},
    autocast="float32",
    baseline=lambda x, y, delta: torch.nn.functional.huber_loss(x, y.expand_as(x), reduction="none", delta=delta),
)


def huber_error(x: Tensor, y: Tensor | float, delta: float = 1.0) -> Tensor:
    """Huber loss, unreduced: d**2 / 2 where d = |x - y| < delta, else delta * (d - delta / 2).

    >>> huber_error(torch.tensor([0.5, 3.0]), torch.zeros(2))
    tensor([0.1250, 2.5000])
    """
    if isinstance(delta, (int, float)) and not delta > 0:
        raise InputError(f"huber_error: delta must be positive, not {delta}")
    return _op(x, y, delta)


def test_slope_stops_at_delta(device: str) -> None:
    x = torch.tensor([-1e30, -2.0, 0.5, math.inf], device=device, requires_grad=True)
    assert torch.autograd.grad(huber_error(x, 0.0, 2.0).sum(), x)[0].tolist() == [-2.0, -2.0, 0.5, 2.0]
