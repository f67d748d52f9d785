"""The rows of `opkit bench triangle_multiplicative_update`."""

from functools import partial

import torch

from opkit.kernels.multiplication import samples

_workload = partial(samples.workload, further_peers=("opkit.suite.multiplication:UPDATE_CUEQUIVARIANCE",))
_BF16, _FP32 = torch.bfloat16, torch.float32

WORKLOADS = [
    _workload(384, "bf16, fp32 parameters, autocast", _BF16, _FP32, autocast=_BF16, target=(1.3, 1.3)),
    _workload(384, "bf16", _BF16, _BF16, target=(1.0, 1.1), peers=("eager", "compile", "cuequivariance")),
    _workload(768, "bf16", _BF16, _BF16, target=(1.0, 1.1)),
    _workload(500, "bf16", _BF16, _BF16),
    _workload(384, "bf16", _BF16, _BF16, width=256, target=(1.0, 1.1)),
    _workload(384, "TF32", _FP32, _FP32, allow_tf32=True),
    # Up to 100 tokens cuEquivariance runs plain torch in place of its kernels.
    _workload(128, "bf16", _BF16, _BF16, peers=("cuequivariance",), chained=True, host_target=(0.1, 0.12)),
]
