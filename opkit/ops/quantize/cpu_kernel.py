import torch
from torch import Tensor


def forward(x: Tensor, format: str) -> tuple[Tensor, Tensor]:
    most = 127 if format == "int8" else 448
    scale = (x.abs().amax(-1, keepdim=True) / x.new_full((), most)).float().to(x.dtype)  # as the caller gets it
    scale = scale.where(scale != 0, 1).where(scale.isfinite(), torch.nan)
    return (x / scale).clamp(-most, most).where(~scale.isnan(), 0), scale
