"""The rows of `opkit bench transition`: a pair stack's SwiGLU layer with its residual."""

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, linear, silu

from opkit.core import Sample, Workload, reals


def baseline(x: Tensor, weight: Tensor, bias: Tensor, up: Tensor, out: Tensor, gate: Tensor, residual: bool) -> Tensor:
    y = layer_norm(x, x.shape[-1:], weight, bias)
    update = linear(silu(linear(y, gate)) * linear(y, up), out)
    return x + update if residual else update


def workload(tokens: int, width: int, target: tuple[float, float] = (1.0, 1.0), chained: bool = False) -> Workload:
    def matrix(rows: int, columns: int) -> Sample:
        bound = (3 / columns) ** 0.5
        return Sample((rows, columns), torch.bfloat16, reals(-bound, bound))

    norm = (Sample((width,), torch.bfloat16, values) for values in (reals(0.5, 1.5), reals(-0.5, 0.5)))
    up, out = matrix(4 * width, width), matrix(width, 4 * width)
    return Workload(
        f"N={tokens} C={width} hidden {4 * width} bf16",
        (Sample((tokens, tokens, width), torch.bfloat16), *norm, up, out, up),
        {"residual": True},
        baseline=baseline,
        floor=False,
        target=target,
        chained=chained,
    )


WORKLOADS = [
    workload(768, 128, target=(2.0, 1.5)),
    workload(500, 128),
    workload(384, 64),
    workload(384, 256),
    workload(8, 64, chained=True),
]
