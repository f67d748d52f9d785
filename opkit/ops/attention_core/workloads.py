"""The rows of `opkit bench attention_core`: AlphaFold's extra-MSA attention with its mask, and biased attention."""

import torch
from torch import Tensor

from opkit.core import Sample, Workload

KEPT_KEYS = 0.9
FURTHER_PEERS = "opkit.suite.attention:CORE_SDPA", "opkit.suite.attention:CORE_SDPA_EFFICIENT"


def baseline(
    q: Tensor, k: Tensor, v: Tensor, bias_1: Tensor | None = None, bias_2: Tensor | None = None, *, scale: float = 1.0
) -> Tensor:
    logits = (q if scale == 1 else q * scale) @ k.mT
    for bias in (bias_1, bias_2):
        if bias is not None:
            logits = logits + bias
    return logits.softmax(-1).to(v.dtype) @ v


def workload(shape: tuple[int, int, int, int], name: str, dtype: torch.dtype, speed_up: float) -> Workload:
    rows, _, tokens, _ = shape

    def mask_bias(device: torch.device) -> Tensor:
        kept = torch.rand(rows, 1, 1, tokens, device=device) < KEPT_KEYS
        return torch.where(kept, 0.0, -1e9).to(dtype)

    qkv = Sample(shape, dtype)
    return Workload(
        f"{'x'.join(map(str, shape))} {name}, mask bias",
        (qkv, qkv, qkv, mask_bias),
        baseline=baseline,
        target=(speed_up, speed_up),
        # In fp32 SDPA has only one fused kernel, so there is no second to try.
        peers=("eager", "sdpa") if dtype == torch.float32 else ("eager", "sdpa", "sdpa-efficient"),
        further_peers=FURTHER_PEERS,
        floor=False,
    )


def biased_workload(shape: tuple[int, int, int, int]) -> Workload:
    """One bias for each head, which takes a gradient, and which the batch shares."""
    batch, heads, tokens, width = shape
    qkv = Sample(shape, torch.bfloat16)
    return Workload(
        f"{'x'.join(map(str, shape))} bf16, {'shared' if batch > 1 else 'full'} bias",
        (qkv, qkv, qkv, Sample((1, heads, tokens, tokens), torch.bfloat16)),
        {"scale": width**-0.5},
        baseline=baseline,
        peers=("sdpa", "sdpa-efficient"),
        further_peers=FURTHER_PEERS,
        floor=False,
    )


WORKLOADS = [
    workload((1024, 8, 256, 8), "bf16", torch.bfloat16, 1.3),
    workload((1024, 8, 256, 8), "fp32", torch.float32, 2.0),
    biased_workload((1, 16, 768, 24)),
    biased_workload((2, 16, 4096, 128)),
    Workload(
        "1x4x32x32 bf16, full bias",
        (Sample((1, 4, 32, 32), torch.bfloat16),) * 4,
        baseline=baseline,
        peers=("sdpa",),
        further_peers=FURTHER_PEERS,
        chained=True,
        host_target=(2.5, 3.0),
    ),
]
