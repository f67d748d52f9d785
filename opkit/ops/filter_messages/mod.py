from typing import Any

import torch
from torch import Tensor

import opkit
from opkit.core import Custom, indices, integers, reals, shaped
from opkit.kernels.messages.tiling import MOST_ATOMS

from .cpu_kernel import BOTH_ENDS, FIRST_END, SECOND_END
from .workloads import workloads

_VALUES = reals(-30.0, 30.0)  # whether a sum of huge values overflows depends on its order


def _backward(grad_out: Tensor, neighbors: Tensor, filters: Tensor, states: Tensor, receivers: int) -> tuple[Any, ...]:
    directed, reverse = receivers != BOTH_ENDS, receivers == SECOND_END
    ends = (states, grad_out) if reverse else (grad_out, states)
    return (
        None,
        lambda: opkit.multiply_ends(neighbors, *ends, directed=directed),
        lambda: filter_messages(neighbors, filters, grad_out, directed=directed, reverse=not reverse),
    )


_op = Custom(
    __file__,
    tensors={
        "neighbors": shaped("2 P", values=indices("A", padding=-1)),
        "filters": shaped("P F", values=_VALUES),
        "states": shaped("A F", values=_VALUES),
    },
    scalars={"receivers": integers(BOTH_ENDS, SECOND_END)},
    outputs={"out": shaped("A F")},
    axes={"A": integers(0, MOST_ATOMS)},
    independent=["F"],
    backward=_backward,
    drawn={"P": (11, 0, 1, 300), "A": (3, 0, 1), "F": (4, 0, 1, 6)},
    autocast="float32",
    replay=True,
    workloads=workloads(lambda *args, **options: filter_messages(*args, **options)),
)


def filter_messages(
    neighbors: Tensor, filters: Tensor, states: Tensor, *, directed: bool, reverse: bool = False
) -> Tensor:
    """For each atom i, the sum of filters[p] * states[j] over the pairs p = (i, j) of `neighbors` [2, P].

    `filters` is [P, F] and `states` is [A, F]. Unless `directed`, j also gets filters[p] * states[i]; with `reverse`,
    only j does. So a full list is directed, and a half list is not. Padding is skipped, as in `pass_messages`.

    >>> neighbors, filters = torch.tensor([[0, -1], [1, -1]]), torch.tensor([[2.0], [5.0]])
    >>> filter_messages(neighbors, filters, torch.tensor([[1.0], [3.0]]), directed=False).flatten()
    tensor([6., 2.])
    """
    out: Tensor = _op(neighbors, filters, states, (SECOND_END if reverse else FIRST_END) if directed else BOTH_ENDS)
    return out


def test_a_skipped_pair_may_have_any_filter(device: str) -> None:
    neighbors = torch.tensor([[0, 3, 1, 2**32], [1, 0, -2, 2]], device=device)
    filters = torch.tensor([[2.0], [torch.nan], [torch.inf], [1]], device=device)
    out = filter_messages(neighbors, filters, torch.ones(3, 1, device=device), directed=False)
    assert out.flatten().tolist() == [2, 2, 0]
