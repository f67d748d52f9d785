from torch import Tensor

from opkit.kernels.messages.formulas import filtered, multiplied

BOTH_ENDS, FIRST_END, SECOND_END = range(3)  # the values of `receivers`


def forward(neighbors: Tensor, filters: Tensor, states: Tensor, receivers: int) -> Tensor:
    return filtered(neighbors.flip(0) if receivers == SECOND_END else neighbors, filters, states, receivers)


def backward(
    grad_out: Tensor, neighbors: Tensor, filters: Tensor, states: Tensor, receivers: int
) -> tuple[None, Tensor, Tensor]:
    ends = neighbors.flip(0) if receivers == SECOND_END else neighbors
    return None, multiplied(ends, grad_out, states, receivers), filtered(ends.flip(0), filters, grad_out, receivers)
