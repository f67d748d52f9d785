"""The rows of `opkit bench triangle_multiplicative_update`: norms with biases, projections without, a random mask."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, linear

from opkit.core import Sample, Workload, reals

KEPT_PAIRS = 0.9


def baseline(x: Tensor, direction: str, mask: Tensor, *parameters: Any) -> Tensor:
    norm_in, p_in, g_in, norm_out, p_out, g_out = zip(parameters[::2], parameters[1::2], strict=True)
    y = layer_norm(x, x.shape[-1:], *norm_in)
    a, b = (mask.unsqueeze(-1) * linear(y, *g_in).sigmoid() * linear(y, *p_in)).chunk(2, -1)
    t = torch.einsum("...ikd,...jkd->...ijd" if direction == "outgoing" else "...kid,...kjd->...ijd", a, b)
    return linear(layer_norm(t, t.shape[-1:], *norm_out), *p_out) * linear(y, *g_out).sigmoid()


def random_mask(tokens: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return (torch.rand(1, tokens, tokens, device=device) < KEPT_PAIRS).to(dtype)


def workload(
    tokens: int, name: str, x: torch.dtype, parameters: torch.dtype, width: int = 128, **fields: Any
) -> Workload:
    def projection(rows: int) -> tuple[Sample, None]:
        bound = (3 / width) ** 0.5
        return Sample((rows, width), parameters, reals(-bound, bound)), None

    fields.setdefault("peers", ("eager", "cuequivariance"))
    norm = Sample((width,), parameters, reals(0.5, 1.5)), Sample((width,), parameters, reals(-0.5, 0.5))
    weights = *norm, *projection(2 * width) * 2, *norm, *projection(width) * 2
    return Workload(
        f"N={tokens} C={width} {name}",
        (Sample((1, tokens, tokens, width), x), "outgoing", partial(random_mask, tokens, x), *weights),
        baseline=baseline,
        further_peers=("opkit.suite.multiplication:UPDATE_CUEQUIVARIANCE",),
        floor=False,
        **fields,
    )


_BF16, _FP32 = torch.bfloat16, torch.float32

WORKLOADS = [
    workload(384, "bf16, fp32 parameters, autocast", _BF16, _FP32, autocast=_BF16, target=(1.3, 1.3)),
    workload(384, "bf16", _BF16, _BF16, target=(1.0, 1.1), peers=("eager", "compile", "cuequivariance")),
    workload(768, "bf16", _BF16, _BF16, target=(1.0, 1.1)),
    workload(500, "bf16", _BF16, _BF16),
    workload(384, "bf16", _BF16, _BF16, width=256),
    workload(384, "TF32", _FP32, _FP32, allow_tf32=True),
    # Up to 100 tokens cuEquivariance runs plain torch in place of its kernels.
    workload(128, "bf16", _BF16, _BF16, peers=("cuequivariance",), chained=True, host_target=(0.1, 0.12)),
]
