import torch
from torch import Tensor

from opkit.core import Rowwise, column, reals, row

_op = Rowwise(
    __file__,
    tensors={"x": row(), "gain": column(default=1.0)},
    scalars={"eps": reals(1e-12, 1.0)},
    statistics=["scale"],
)


def along_rows(x: Tensor, gain: Tensor | None = None, eps: float = 1e-12, dim: int = -1) -> Tensor:
    """Scale each row to unit length: x / sqrt(sum(x**2) + eps) * gain.

    >>> along_rows(torch.tensor([3.0, 4.0]))
    tensor([0.6000, 0.8000])
    """
    y: Tensor = _op.along(dim, x, gain, eps)
    return y


def test_rows_get_unit_length(device: str) -> None:
    lengths = along_rows(torch.randn(3, 100, device=device)).norm(dim=-1)
    torch.testing.assert_close(lengths, torch.ones(3, device=device))
