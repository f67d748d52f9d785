import torch
from torch import Tensor

from opkit.core import Elementwise, reals

_op = Elementwise(
    __file__,
    tensors={"gate": reals(), "x": reals()},
    saves={"gate": ["gate", "x"], "x": ["gate"]},
    baseline=lambda gate, x: torch.sigmoid(gate) * x,
)


def sigmoid_gate(gate: Tensor, x: Tensor) -> Tensor:
    """sigmoid(gate) * x, in one pass and rounded once.

    >>> sigmoid_gate(torch.tensor([0.0, 1.0]), torch.tensor([2.0, 2.0]))
    tensor([1.0000, 1.4621])
    """
    return _op(gate, x)


def test_a_saturated_gate_is_shut_or_open(device: str) -> None:
    gate = torch.tensor([-200.0, 200.0], device=device, requires_grad=True)
    y = sigmoid_gate(gate, torch.full((2,), 3.0, device=device))
    assert (y.tolist(), torch.autograd.grad(y.sum(), gate)[0].tolist()) == ([0.0, 3.0], [0.0, 0.0])
