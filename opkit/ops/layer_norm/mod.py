from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opkit.core import Rowwise, Sample, column, reals, row
from opkit.core.rowwise.workloads import sized, sweep

_LIGER = ("opkit.suite.liger:LAYER_NORM",)


def _arguments(x: Sample) -> tuple[Any, ...]:
    return x, x.shape[1:], Sample(x.shape[1:], x.dtype), Sample(x.shape[1:], x.dtype)


_op = Rowwise(
    __file__,
    tensors={"input": row(), "weight": column(default=1.0), "bias": column(default=0.0)},
    scalars={"eps": reals(1e-7, 1.0, edges=(1e-5,), strict=False)},
    statistics=["mean", "rstd"],
    saves=["input", "weight"],
    baseline=torch.nn.functional.layer_norm,
    workloads=[
        sized(589824, 128, _arguments, (1.0, 1.1), further_peers=_LIGER),
        sized(65536, 768, _arguments, (1.0, 1.1), further_peers=_LIGER),
        sized(16384, 4096, _arguments, (1.0, 1.15), further_peers=_LIGER),
        sized(65536, 833, _arguments, further_peers=_LIGER),
        *sweep(_arguments),
        sized(32, 128, _arguments, peers=("eager",), chained=True, host_target=(1.3, 2.0)),
    ],
)


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """(input - mean) / sqrt(variance + eps) * weight + bias, over the last axes.

    Unlike torch's, the result has input's dtype also with fp32 parameters, and under autocast.

    >>> layer_norm(torch.tensor([1.0, 2.0, 3.0]), [3])
    tensor([-1.2247,  0.0000,  1.2247])
    """
    y: Tensor = _op.over(normalized_shape, input, weight, bias, eps)
    return y


def test_a_large_mean_costs_no_accuracy(device: str) -> None:
    y = layer_norm(torch.arange(10000.0, 10004.0, device=device), 4)
    torch.testing.assert_close(y.cpu(), torch.tensor([-1.3416, -0.4472, 0.4472, 1.3416]), rtol=0, atol=1e-4)


def test_a_constant_row_gives_the_bias(device: str) -> None:
    for width in (1, 4, 777):
        bias = torch.randn(width, device=device)
        assert layer_norm(torch.full((3, width), 5.1, device=device), width, None, bias).eq(bias).all()
