from typing import Any

import torch
from torch import Tensor

from opkit.kernels.native import is_narrow


def forward(gate: Tensor, x: Tensor) -> Tensor:
    return torch.sigmoid(gate) * x


def derivative(gate: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    share = torch.sigmoid(gate)
    return share * (1 - share) * x, share


def native_backward(grad: Tensor, gate: Tensor, x: Tensor, wanted: list[bool]) -> Any:
    if is_narrow(grad):
        return NotImplemented
    share = gate.expand_as(grad).sigmoid()
    grad_gate = torch.ops.aten.sigmoid_backward.default(grad, share).mul_(x) if wanted[0] else None
    return grad_gate, share.mul_(grad) if wanted[1] else None
