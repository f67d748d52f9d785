from typing import Any

import torch
from torch import Tensor

import opkit
from opkit.core import Custom, Sample, Workload, indices, integers, reals, shaped
from opkit.kernels.messages.samples import ATOMS, random_pairs
from opkit.kernels.messages.tiling import MOST_ATOMS

_VALUES = reals(-30.0, 30.0)
_ROWS = Sample((ATOMS, 48), torch.float32)


def _backward(grad_out: Tensor, neighbors: Tensor, left: Tensor, right: Tensor, directed: int) -> tuple[Any, ...]:
    return (
        None,
        lambda: opkit.filter_messages(neighbors, grad_out, right, directed=bool(directed)),
        lambda: opkit.filter_messages(neighbors, grad_out, left, directed=bool(directed), reverse=True),
    )


def _baseline(neighbors: Tensor, left: Tensor, right: Tensor, *, directed: bool) -> Tensor:
    return left.index_select(0, neighbors[0]) * right.index_select(0, neighbors[1])


_op = Custom(
    __file__,
    tensors={
        "neighbors": shaped("2 P", values=indices("A", padding=-1)),
        "left": shaped("A F", values=_VALUES),
        "right": shaped("A F", values=_VALUES),
    },
    scalars={"directed": integers(0, 1)},
    outputs={"out": shaped("P F")},
    axes={"A": integers(0, MOST_ATOMS)},
    independent=["P", "F"],
    backward=_backward,
    drawn={"P": (11, 0, 1, 70), "A": (3, 0, 1), "F": (4, 0, 1, 6)},
    autocast="float32",
    replay=True,
    workloads=[
        Workload("1.6M sorted pairs F=48 fp32", (random_pairs, _ROWS, _ROWS), {"directed": True}, baseline=_baseline)
    ],
)


def multiply_ends(neighbors: Tensor, left: Tensor, right: Tensor, *, directed: bool) -> Tensor:
    """For each pair (i, j) of `neighbors` [2, P], left[i] * right[j]: the gradient of filter_messages' filters.

    Both are [A, F]. Unless `directed`, left[j] * right[i] is added. A pair with either end outside [0, A) gives zeros.

    >>> rows = torch.tensor([[2.0], [3.0]])
    >>> multiply_ends(torch.tensor([[0, -1], [1, -1]]), rows, rows + 1, directed=True).flatten()
    tensor([8., 0.])
    """
    out: Tensor = _op(neighbors, left, right, int(directed))
    return out


def test_an_index_out_of_range_gives_zeros(device: str) -> None:
    neighbors, ones = torch.tensor([[0, 3, 1, 2**32], [1, 0, -2, 2]], device=device), torch.ones(3, 1, device=device)
    assert multiply_ends(neighbors, ones, ones, directed=False).flatten().tolist() == [2, 0, 0, 0]
