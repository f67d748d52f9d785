import torch
from torch import Tensor

from opkit.core import Rowwise, row
from opkit.core.rowwise.workloads import sized, sweep

_op = Rowwise(
    __file__,
    tensors={"input": row()},
    saves=["y"],
    autocast="float32",
    baseline=torch.log_softmax,
    workloads=[sized(4096, 128256, lambda x: (x, 1)), *sweep(lambda x: (x, 1), [128, 833, 4096, 50257])],
)


def log_softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """input - log(sum(exp(input))) along dim. `dtype` casts the input first.

    >>> log_softmax(torch.tensor([0.0, 0.0]), 0)
    tensor([-0.6931, -0.6931])
    """
    y: Tensor = _op.along(dim, input, dtype=dtype, needs_dim=True)
    return y


def test_stays_finite_where_softmax_is_zero(device: str) -> None:
    assert log_softmax(torch.tensor([0.0, 1000.0], device=device), 0).tolist() == [-1000.0, 0.0]
