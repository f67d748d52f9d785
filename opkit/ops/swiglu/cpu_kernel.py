from typing import Any

from torch import Tensor

from opkit.kernels.native import is_narrow
from opkit.ops.silu import cpu_kernel as silu


def forward(gate: Tensor, up: Tensor) -> Tensor:
    return silu.forward(gate) * up


def derivative(gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    return silu.derivative(gate) * up, silu.forward(gate)


def native_forward(gate: Tensor, up: Tensor) -> Any:
    return NotImplemented if is_narrow(gate) or is_narrow(up) else silu.native_forward(gate) * up


def native_backward(grad: Tensor, gate: Tensor, up: Tensor, wanted: list[bool]) -> Any:
    if is_narrow(grad):
        return NotImplemented
    grad_gate = silu.native_backward(grad, gate, wanted).mul_(up) if wanted[0] else None
    return grad_gate, silu.native_forward(gate.expand_as(grad)).mul_(grad) if wanted[1] else None
