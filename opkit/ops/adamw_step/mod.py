from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from opkit.core import Elementwise, Sample, Workload, number, reals
from opkit.errors import InputError

Tensors = Tensor | Sequence[Tensor]

_RATES = reals(1e-4, 1, strict=False)
_BLOCK = [(768, 2304), (2304,), (768, 768), (768, 3072), (3072,), (3072, 768), *[(768,)] * 6]
_GPT2 = [(50257, 768), (1024, 768), *_BLOCK * 12, (768,), (768,)]


def _fused(params: Any, grads: Any, means: Any, squares: Any, steps: Any) -> None:
    options: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "lr": 1e-3, "weight_decay": 1e-2, "eps": 1e-8}
    adamw(params, grads, means, squares, [], steps, fused=True, amsgrad=False, maximize=False, **options)


_STEP_OF_GPT2 = Workload(
    "the 148 fp32 tensors of GPT-2",
    (
        *(
            [Sample(shape, torch.float32, values) for shape in _GPT2]
            for values in (reals(), reals(), reals(), reals(1))
        ),
        [lambda device: torch.zeros((), device=device)] * len(_GPT2),  # the steps that torch counts
    ),
    function=lambda params, grads, means, squares, steps: adamw_step(params, grads, means, squares, 1),
    baseline=_fused,
    backward=False,
    mutates=True,
    floor=False,
    peers=("eager",),
    host_target=(2, 2),
)

_op = Elementwise(
    __file__,
    tensors={
        "params": reals(),
        "grads": reals(),
        "exp_avgs": reals(),
        "exp_avg_sqs": reals(0),
        "step": number(reals(1, finite=True)),
        "lr": number(reals(0, finite=True)),
    },
    # A rate is 1 - beta. In fp32, beta itself would keep only four digits of 0.001.
    scalars={"rate1": _RATES, "rate2": _RATES, "eps": reals(0), "weight_decay": reals(0)},
    mutates=["params", "exp_avgs", "exp_avg_sqs"],
    workloads=[_STEP_OF_GPT2],
)


def adamw_step(
    params: Tensors,
    grads: Tensors,
    exp_avgs: Tensors,
    exp_avg_sqs: Tensors,
    step: float | Tensor,
    lr: float | Tensor = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
) -> None:
    """One step of torch.optim.AdamW in place, on tensors or on lists of them. `step` counts from 1.

    `step` and `lr` may be 0-d tensors on the GPU, which a CUDA graph reads at each replay.

    >>> w = torch.tensor([1.0, 1.0])
    >>> adamw_step(w, torch.tensor([3.0, -0.1]), torch.zeros(2), torch.zeros(2), 1, lr=0.5, weight_decay=0)
    >>> w
    tensor([0.5000, 1.5000])
    """
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise InputError(f"adamw_step: betas must be two numbers from 0 up to, and without, 1, not {betas}")
    _op(params, grads, exp_avgs, exp_avg_sqs, step, lr, 1 - betas[0], 1 - betas[1], eps, weight_decay)


def test_betas_of_zero_keep_no_history(device: str) -> None:
    w, grad, mean, square = torch.tensor([[1.0], [-2.0], [5.0], [5.0]], device=device)
    adamw_step(w, grad, mean, square, 7, lr=0.5, betas=(0, 0), eps=0, weight_decay=0)
    assert [t.item() for t in (w, mean, square)] == [1.5, -2.0, 4.0]
