from torch import Tensor

from opkit.kernels.messages.formulas import filtered, multiplied


def forward(neighbors: Tensor, left: Tensor, right: Tensor, directed: int) -> Tensor:
    return multiplied(neighbors, left, right, directed)


def backward(
    grad_out: Tensor, neighbors: Tensor, left: Tensor, right: Tensor, directed: int
) -> tuple[None, Tensor, Tensor]:
    return None, filtered(neighbors, grad_out, right, directed), filtered(neighbors.flip(0), grad_out, left, directed)
