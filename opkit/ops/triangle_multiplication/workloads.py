"""The rows of `opkit bench triangle_multiplication`: those of the update alone, with the sum."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from opkit.core import Workload
from opkit.kernels.multiplication import samples


def baseline(x: Tensor, *arguments: Any, residual: bool) -> Tensor:
    update = samples.baseline(x, *arguments)
    return x + update if residual else update


_workload = partial(
    samples.workload,
    kwargs={"residual": True},
    baseline=baseline,
    further_peers=("opkit.suite.multiplication:SUM_CUEQUIVARIANCE",),
)
_BF16, _FP32 = torch.bfloat16, torch.float32

WORKLOADS: list[Workload] = [
    _workload(384, "bf16", _BF16, _BF16, target=(1.05, 1.25)),
    _workload(768, "bf16", _BF16, _BF16, target=(1.05, 1.25)),
    _workload(500, "bf16", _BF16, _BF16),
    _workload(384, "fp32, autocast", _FP32, _FP32, autocast=_BF16),
    _workload(384, "bf16", _BF16, _BF16, width=256, target=(1.0, 1.1)),
    _workload(128, "bf16", _BF16, _BF16, peers=("cuequivariance",), chained=True),
]
