from collections.abc import Sequence

import torch
from torch import Tensor

from opkit.core import Rowwise, per_row, row
from opkit.core.rowwise.workloads import on_both_axes

_op = Rowwise(
    __file__,
    tensors={"input": row()},
    outputs={"y": per_row()},
    statistics=["top", "log_total"],
    autocast="float32",
    ignores_order=True,
    baseline=torch.logsumexp,
    workloads=on_both_axes(),
)


def logsumexp(input: Tensor, dim: int | Sequence[int], keepdim: bool = False) -> Tensor:
    """log(sum(exp(input))) along dim.

    >>> logsumexp(torch.tensor([1000.0, 1000.0]), 0)
    tensor(1000.6932)
    """
    y: Tensor = _op.along(dim, input, keepdim=keepdim, needs_dim=True)
    return y


def test_edges_are_torch_s(device: str) -> None:
    x = torch.tensor([[-torch.inf, -torch.inf], [torch.inf, 0.0]], device=device)
    assert logsumexp(x, 1).tolist() == [-torch.inf, torch.inf]
    assert logsumexp(x[:, :0], 1).tolist() == [-torch.inf, -torch.inf]
