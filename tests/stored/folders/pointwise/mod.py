import torch
from torch import Tensor

from opkit.core import Elementwise, reals

_op = Elementwise(__file__, tensors={"x": reals()}, scalars={"limit": reals(0.01, 100.0)})


def pointwise(x: Tensor, limit: float = 1.0) -> Tensor:
    """Bound x smoothly: limit * tanh(x / limit).

    >>> pointwise(torch.tensor([0.0, 50.0]), limit=2.0)
    tensor([0., 2.])
    """
    return _op(x, limit)


def test_saturates(device: str) -> None:
    assert pointwise(torch.tensor([-50.0, 50.0], device=device), 2.0).tolist() == [-2.0, 2.0]
