import torch
from torch import Tensor

from opkit.core import Elementwise, reals

_op = Elementwise(
    __file__,
    tensors={"gate": reals(), "up": reals()},
    saves={"gate": ["gate", "up"], "up": ["gate"]},
    keep_kernel=True,  # it sits between two products, and Inductor would compute its output again in backward
    baseline=lambda gate, up: torch.nn.functional.silu(gate) * up,
)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up, in one pass and rounded once.

    >>> swiglu(torch.tensor([0.0, 1.0]), torch.tensor([2.0, 2.0]))
    tensor([0.0000, 1.4621])
    """
    return _op(gate, up)


def test_takes_the_halves_of_one_projection(device: str) -> None:
    x = torch.tensor([[0.0, 100.0, 4.0, 3.0]], device=device, requires_grad=True)
    assert torch.autograd.grad(swiglu(*x.chunk(2, dim=-1)).sum(), x)[0].tolist() == [[2.0, 3.0, 0.0, 100.0]]
