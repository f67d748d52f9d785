import torch
from torch import Tensor

from opkit.core import Rowwise, row
from opkit.core.rowwise.workloads import sized, sweep

_LIGER = ("opkit.suite.liger:SOFTMAX",)

_op = Rowwise(
    __file__,
    tensors={"input": row()},
    saves=["y"],
    autocast="float32",
    baseline=torch.softmax,
    workloads=[
        sized(262144, 384, lambda x: (x, 1), further_peers=_LIGER),
        sized(16384, 4096, lambda x: (x, 1), (1.5, 1.15), further_peers=_LIGER),
        sized(2048, 50257, lambda x: (x, 1), (1.2, 1.5), further_peers=_LIGER),
        sized(65536, 833, lambda x: (x, 1), further_peers=_LIGER),
        *sweep(lambda x: (x, 1)),
        *sweep(lambda x: (x, 0), [4096], "dim 0"),
    ],
)


def softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """exp(input) / sum(exp(input)) along dim. `dtype` casts the input first.

    >>> softmax(torch.tensor([1000.0, 1001.0]), 0)
    tensor([0.2689, 0.7311])
    """
    y: Tensor = _op.along(dim, input, dtype=dtype, needs_dim=True)
    return y


def test_the_maximum_is_the_row_s_own(device: str) -> None:
    y = softmax(torch.tensor([[1000.0, 1001.0], [-1000.0, -1001.0]], device=device), 1)
    torch.testing.assert_close(y.cpu(), torch.tensor([[0.2689, 0.7311], [0.7311, 0.2689]]), rtol=0, atol=1e-4)


def test_a_row_of_minus_infinity_gives_nan_as_in_torch(device: str) -> None:
    assert softmax(torch.full((2,), -torch.inf, device=device), 0).isnan().all()
