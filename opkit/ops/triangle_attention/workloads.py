"""The rows of `opkit bench triangle_attention`: a pair bias that takes a gradient, and a random or a padded mask."""

from dataclasses import replace

import torch
from torch import Tensor

from opkit.core import Sample, Workload, reals

HEADS, WIDTH = 4, 32
KEPT_KEYS = 0.9
PADDED_KEYS = 8

# trifast never uses TF32, and cuEquivariance has no backward in full fp32.
PEERS = {
    "bf16": ("eager", "sdpa", "trifast", "cuequivariance"),
    "TF32": ("eager", "sdpa", "cuequivariance"),
    "fp32": ("eager", "sdpa", "trifast"),
}
FURTHER_PEERS = (
    "opkit.suite.attention:TRIANGLE_SDPA",
    "opkit.suite.attention:TRIANGLE_TRIFAST",
    "opkit.suite.attention:TRIANGLE_CUEQUIVARIANCE",
    "opkit.suite.attention:TRIANGLE_FLEX",
    "opkit.suite.attention:TRIANGLE_MINIWORLD",
    "opkit.suite.attention:TRIANGLE_FLASHPAIRFORMER",
)


def baseline(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor | None = None, scale: float | None = None
) -> Tensor:
    logits = (q * (q.shape[-1] ** -0.5 if scale is None else scale)) @ k.mT + bias
    if mask is not None:
        logits = torch.where(mask, logits, -1e9)
    return logits.softmax(-1).to(v.dtype) @ v


def workload(tokens: int, precision: str, target: tuple[float, float], width: int = WIDTH) -> Workload:
    def mask(device: torch.device) -> Tensor:
        return torch.rand(1, tokens, 1, 1, tokens, device=device) < KEPT_KEYS

    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    qkv = Sample((1, tokens, HEADS, tokens, width), dtype)
    return Workload(
        f"N={tokens} H={HEADS} D={width} {precision}",
        (qkv, qkv, qkv, Sample((1, 1, HEADS, tokens, tokens), dtype), mask),
        baseline=baseline,
        target=target,
        peers=PEERS[precision],
        further_peers=FURTHER_PEERS,
        allow_tf32=precision == "TF32",
        floor=False,
    )


def padded_workload(tokens: int, backward: bool) -> Workload:
    """Every row drops the same last keys: the only mask that the fastest peers take. One of them cannot train."""

    def mask(device: torch.device) -> Tensor:
        return (torch.arange(tokens, device=device) < tokens - PADDED_KEYS).repeat(1, tokens, 1, 1, 1)

    random = workload(tokens, "bf16", (1.0, 1.25))
    return replace(
        random,
        label=f"{random.label}, padded{'' if backward else ', inference'}",
        args=(*random.args[:-1], mask),
        backward=backward,
        peers=("cuequivariance", "flex", "miniworld") if backward else ("cuequivariance", "flashpairformer"),
    )


def awkward_workloads(tokens: int) -> list[Workload]:
    """Inputs that leave the kernels' shortest path, and a head width that has no kernels of its own."""

    def mask(device: torch.device) -> Tensor:
        kept = torch.arange(tokens, device=device) < tokens * 3 // 4
        return (kept[:, None] & kept).view(1, tokens, 1, 1, tokens)

    usual, wide = (
        replace(workload(tokens, "bf16", (1.0, 1.0), width), peers=("sdpa", "cuequivariance")) for width in (WIDTH, 48)
    )
    *qkv, bias, random_mask = usual.args
    extreme = Sample((1, 1, HEADS, tokens, tokens), torch.bfloat16, reals(-1000.0, 1000.0))
    return [
        replace(usual, label=f"{usual.label}, empty rows", args=(*qkv, bias, mask)),
        replace(usual, label=f"{usual.label}, extreme bias", args=(*qkv, extreme, random_mask)),
        wide,
    ]


WORKLOADS = [
    workload(384, "bf16", (1.3, 1.5)),
    workload(768, "bf16", (1.3, 1.5)),
    workload(500, "bf16", (1.0, 1.0)),
    workload(384, "TF32", (1.2, 1.2)),
    workload(384, "fp32", (1.5, 1.5)),
    *(padded_workload(tokens, backward) for tokens in (384, 768) for backward in (True, False)),
    *awkward_workloads(384),
    # Up to 100 tokens cuEquivariance runs plain torch in place of its kernels.
    replace(workload(128, "bf16", (1.0, 1.0)), peers=("cuequivariance",), chained=True, host_target=(0.3, 0.35)),
]
