from torch import Tensor

from opkit.kernels.messages.formulas import gather, scatter


def forward(neighbors: Tensor, messages: Tensor, states: Tensor, directed: int) -> Tensor:
    return scatter(neighbors, messages, states, directed)


def backward(grad_out: Tensor, neighbors: Tensor, directed: int) -> tuple[None, Tensor, Tensor]:
    return None, gather(neighbors, grad_out, directed), grad_out
