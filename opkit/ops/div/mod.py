import torch
from torch import Tensor

from opkit import rounded_div
from opkit.core import Elementwise, reals

_op = Elementwise(
    __file__,
    tensors={"input": reals(), "other": reals(edges=(0.0,))},
    saves={"input": ["other"], "other": ["input", "other"]},
)


def div(input: Tensor | float, other: Tensor | float, *, rounding_mode: str | None = None) -> Tensor:
    """input / other. With rounding_mode "trunc" or "floor", this is `rounded_div`.

    >>> div(torch.tensor([1.0, 3.0]), 2)
    tensor([0.5000, 1.5000])
    """
    return _op(input, other) if rounding_mode is None else rounded_div(input, other, rounding_mode)


def test_keeps_huge_and_subnormal_values(device: str) -> None:
    x = torch.tensor([2.0**127, 2.0**-140], device=device)
    assert div(x, x).tolist() == [1.0, 1.0]


def test_gradient_does_not_square_the_divisor(device: str) -> None:
    x = torch.tensor([2.0**100], device=device, requires_grad=True)
    assert torch.autograd.grad(div(2.0**100, x).sum(), x)[0].tolist() == [-(2.0**-100)]
