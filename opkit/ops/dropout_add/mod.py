from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from opkit import add
from opkit.core import Elementwise, Sample, Workload, random_like, reals, uniform

_CHANCES = reals(0, 1)

_op = Elementwise(
    __file__,
    tensors={"x": reals(), "residual": reals(), "noise": uniform()},
    scalars={"p": _CHANCES, "scale": reals(0, 10, strict=False)},
    saves={"x": ["noise"], "residual": []},
    baseline=lambda x, residual, p: residual + F.dropout(x, p),
    workloads=[Workload("32768x3072 bf16", (*[Sample((32768, 3072), torch.bfloat16)] * 2, 0.1), random=True)],
)


def dropout_add(
    x: Tensor, residual: Tensor, p: float = 0.5, training: bool = True, shared_dims: int | Sequence[int] = ()
) -> Tensor:
    """residual + dropout(x), in one pass and with no mask stored. One draw serves all places along `shared_dims`.

    It follows torch.manual_seed, but draws other numbers than F.dropout does.

    >>> dropout_add(torch.ones(2), torch.tensor([3.0, 4.0]), p=1.0)
    tensor([3., 4.])
    """
    p = _CHANCES.accept(p, "dropout_add: p")
    if not training or p == 0:
        return add(residual, x)
    return _op(x, residual, random_like(x, shared_dims), p, 1 / (1 - p) if p < 1 else 0.0)


def test_the_gradient_has_the_mask_of_the_value(device: str) -> None:
    x = torch.ones(3, 100, device=device, requires_grad=True)
    y = dropout_add(x, torch.zeros((), device=device), 0.5, shared_dims=0)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    assert set(y.sum(0).tolist()) == {0.0, 6.0}
