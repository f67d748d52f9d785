import torch
from torch import Tensor

import opkit
from opkit.core import Custom, Sample, Workload, indices, integers, reals, shaped
from opkit.kernels.messages.samples import ATOMS, random_pairs
from opkit.kernels.messages.tiling import MOST_ATOMS


def _backward(grad_out: Tensor, neighbors: Tensor, atoms: int, directed: int) -> tuple[None, Tensor]:
    zeros = grad_out.new_zeros(()).expand(atoms, grad_out.shape[1])
    return None, opkit.pass_messages(neighbors, grad_out, zeros, directed=bool(directed))


def _baseline(neighbors: Tensor, states: Tensor) -> Tensor:
    return states.index_select(0, neighbors[0]) + states.index_select(0, neighbors[1])


_op = Custom(
    __file__,
    tensors={
        "neighbors": shaped("2 P", values=indices("A", padding=-1)),
        "states": shaped("A F", values=reals(-1e3, 1e3)),
    },
    scalars={"directed": integers(0, 1)},
    outputs={"out": shaped("P F")},
    axes={"A": integers(0, MOST_ATOMS)},
    independent=["P", "F"],
    saves=["neighbors", "A"],
    backward=_backward,
    drawn={"P": (11, 0, 1, 70), "A": (3, 0, 1), "F": (8, 0, 1, 6, 12)},
    replay=True,
    workloads=[
        Workload("1.6M sorted pairs F=48 fp32", (random_pairs, Sample((ATOMS, 48), torch.float32)), baseline=_baseline)
    ],
)


def gather_messages(neighbors: Tensor, states: Tensor, *, directed: bool = False) -> Tensor:
    """For each pair in `neighbors` [2, P], the sum of its atoms' rows of `states` [A, F]: pass_messages' adjoint.

    If `directed`, it is the first atom's row alone. A pair with either end outside [0, A) gives zeros.

    >>> gather_messages(torch.tensor([[0, -1, 1], [0, -1, 2]]), torch.tensor([[1.0], [2.0], [4.0]])).flatten()
    tensor([2., 0., 6.])
    """
    out: Tensor = _op(neighbors, states, int(directed))
    return out


def test_an_index_out_of_range_gives_zeros(device: str) -> None:
    neighbors = torch.tensor([[0, 3, 1, 2**32], [1, 0, -2, 2]], device=device)
    assert gather_messages(neighbors, torch.ones(3, 1, device=device)).flatten().tolist() == [2, 0, 0, 0]
