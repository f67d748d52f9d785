import torch
from torch import Tensor

from opkit.core import Custom, Sample, Workload, reals, shaped

_op = Custom(
    __file__,
    tensors={"x": shaped("... D")},
    scalars={"eps": reals(1e-12, 1.0)},
    outputs={"out": shaped("... D", like="x")},
    statistics={"scale": shaped("...", dtype="real")},
    replay=True,  # cuda_kernel.py reads no tensor's values, so its launches may be recorded once
    workloads=[Workload("32768x3072 bf16", (Sample((32768, 3072), torch.bfloat16), 1e-6))],
)


def my_op(x: Tensor, eps: float = 1e-6) -> Tensor:
    """Scale the last axis to unit length: x / sqrt(sum(x^2) + eps).

    >>> my_op(torch.tensor([3.0, 4.0]))
    tensor([0.6000, 0.8000])
    """
    out: Tensor = _op(x, eps)
    return out


def test_zero_stays_zero(device: str) -> None:
    assert my_op(torch.zeros(2, device=device)).tolist() == [0.0, 0.0]
