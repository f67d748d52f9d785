import torch
from torch import Tensor

from opkit.core import Elementwise, reals

_op = Elementwise(__file__, tensors={"x": reals()}, scalars={"frequency": reals(0.1, 10.0)})


def snake(x: Tensor, frequency: float = 1.0) -> Tensor:
    """A periodic activation: x + sin(frequency * x)**2 / frequency.

    >>> snake(torch.tensor([0.0, torch.pi / 2]))
    tensor([0.0000, 2.5708])
    """
    return _op(x, frequency)


def test_meets_the_identity_each_period(device: str) -> None:
    x = torch.arange(4, device=device) * torch.pi / 2
    torch.testing.assert_close(snake(x, 2.0), x)
