"""Arguments for benchmarks, in bf16."""

import torch

from opkit.core import Sample, reals


def pairs(tokens: int, width: int) -> Sample:
    return Sample((tokens * tokens, width), torch.bfloat16)


def norm(width: int) -> tuple[Sample, Sample]:
    """Its weight and bias."""
    return Sample((width,), torch.bfloat16, reals(0.5, 1.5)), Sample((width,), torch.bfloat16, reals(-0.5, 0.5))


def weight(outputs: int, inputs: int) -> Sample:
    """It keeps its input's variance."""
    bound = (3 / inputs) ** 0.5
    return Sample((outputs, inputs), torch.bfloat16, reals(-bound, bound))
