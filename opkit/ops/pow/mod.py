import torch
from torch import Tensor

from opkit.core import Elementwise, reals

_op = Elementwise(
    __file__,
    tensors={"input": reals()},
    scalars={"exponent": reals(-4.0, 4.0, edges=(-2.0, -1.0, -0.5, 0.0, 0.5, 1.0, 2.0, 3.0), strict=False)},
    autocast="float32",
    workloads=[
        *Elementwise.rows("x**3", lambda x: (x, 3.0)),
        *Elementwise.rows("x**1.7", lambda x: (x, 1.7), reals(0.0, 4.0)),
    ],
)


def pow(input: Tensor, exponent: float) -> Tensor:
    """input ** exponent, for an exponent that is a number.

    >>> pow(torch.tensor([-2.0, 3.0]), 3)
    tensor([-8., 27.])
    """
    result = _op(input, exponent)
    # As in torch, x ** 0 stops even an infinite gradient. No other exponent does, so the op has no gate.
    return result.fill_(1) if not isinstance(exponent, (torch.SymFloat, torch.SymInt)) and exponent == 0 else result


def test_zero_to_the_zero_is_one_and_flat(device: str) -> None:
    x = torch.zeros(1, device=device, requires_grad=True)
    y = pow(x, 0)
    assert (y.item(), torch.autograd.grad(y, x)[0].item()) == (1.0, 0.0)
