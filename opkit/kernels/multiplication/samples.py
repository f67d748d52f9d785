"""The triangle multiplication's benchmark rows: norms with biases, projections without, a random mask."""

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

    fields = {"peers": ("eager", "cuequivariance"), "baseline": baseline, **fields}
    norm = Sample((width,), parameters, reals(0.5, 1.5)), Sample((width,), parameters, reals(-0.5, 0.5))
    weights = *norm, *projection(2 * width) * 2, *norm, *projection(width) * 2
    return Workload(
        f"N={tokens} C={width} {name}",
        (Sample((1, tokens, tokens, width), x), "outgoing", partial(random_mask, tokens, x), *weights),
        floor=False,
        **fields,
    )
