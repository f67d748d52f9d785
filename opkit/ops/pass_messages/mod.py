import torch
from torch import Tensor

import opkit
from opkit.core import Custom, indices, integers, reals, shaped
from opkit.kernels.messages.tiling import MOST_ATOMS

from .workloads import WORKLOADS

_VALUES = reals(-1e3, 1e3)  # whether a sum of huge values overflows depends on its order


def _backward(grad_out: Tensor, neighbors: Tensor, directed: int) -> tuple[None, Tensor, Tensor]:
    return None, opkit.gather_messages(neighbors, grad_out, directed=bool(directed)), grad_out


_op = Custom(
    __file__,
    tensors={
        "neighbors": shaped("2 P", values=indices("A", padding=-1)),
        "messages": shaped("P F", values=_VALUES),
        "states": shaped("A F", values=_VALUES),
    },
    scalars={"directed": integers(0, 1)},
    outputs={"out": shaped("A F")},
    axes={"A": integers(0, MOST_ATOMS)},
    independent=["F"],
    saves=["neighbors"],
    backward=_backward,
    passes_gradient={"states": "out"},
    drawn={"P": (11, 0, 1, 300), "A": (3, 0, 1, 40), "F": (4, 0, 1, 6)},
    autocast="float32",
    replay=True,
    workloads=WORKLOADS,
)


def pass_messages(neighbors: Tensor, messages: Tensor, states: Tensor, *, directed: bool = False) -> Tensor:
    """`states` [A, F] with each row of `messages` [P, F] added to both atoms of its pair in `neighbors` [2, P].

    If `directed`, it is added to the first only. A pair with either end outside [0, A), such as the padding -1, is
    skipped: its message may be NaN, and gets the gradient 0.

    >>> neighbors = torch.tensor([[0, -1, 1], [0, -1, 3]])
    >>> pass_messages(neighbors, torch.tensor([[1.0], [5.0], [1.0]]), torch.zeros(4, 1)).flatten()
    tensor([2., 1., 0., 1.])
    """
    out: Tensor = _op(neighbors, messages, states, int(directed))
    return out


def test_an_index_out_of_range_skips_its_pair(device: str) -> None:
    neighbors = torch.tensor([[0, 3, 1, 2**32], [1, 0, -2, 2]], device=device)
    out = pass_messages(neighbors, torch.ones(4, 1, device=device), torch.zeros(3, 1, device=device))
    assert out.flatten().tolist() == [1, 1, 0]
