from torch import Tensor

from opkit.kernels.messages.formulas import gather, scatter


def forward(neighbors: Tensor, states: Tensor, directed: int) -> Tensor:
    return gather(neighbors, states, directed)


def backward(grad_out: Tensor, neighbors: Tensor, atoms: int, directed: int) -> tuple[None, Tensor]:
    return None, scatter(neighbors, grad_out, grad_out.new_zeros(atoms, grad_out.shape[1]), directed)
