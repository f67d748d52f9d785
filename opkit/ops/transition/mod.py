from typing import Any

import torch
from torch import Tensor

from opkit.core import Custom, flag, shaped
from opkit.kernels.products import autocast_of
from opkit.kernels.projections.declaring import AUTOCAST, NORM_SCALARS, NORMED, WIDTHS, parameter

from .workloads import WORKLOADS


def _flops(s: Any) -> tuple[int, int]:
    products = 3 if "gate_weight" in s.given else 2
    forward = 2 * products * s.batch * s.C * s.H
    return forward, 2 * forward


_op = Custom(
    __file__,
    tensors={
        **NORMED,
        "up_weight": parameter("H C", optional=False),
        "out_weight": parameter("C H", optional=False),
        "gate_weight": parameter("H C"),
        "up_bias": parameter("H"),
        "out_bias": parameter("C"),
    },
    scalars={"eps": NORM_SCALARS["eps"], "residual": flag(), "autocast": AUTOCAST},
    outputs={"out": shaped("... C")},
    axes={"C": WIDTHS, "H": WIDTHS},
    drawn={"C": (8, 1, 37), "H": (16, 1, 19)},
    flops=_flops,
    replay=True,
    workloads=WORKLOADS,
)


def transition(
    x: Tensor,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    up_weight: Tensor,
    out_weight: Tensor,
    gate_weight: Tensor | None = None,
    up_bias: Tensor | None = None,
    out_bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    residual: bool = False,
) -> Tensor:
    """A LayerNorm and a feed-forward layer on x [*, C], which keeps no hidden activation for backward.

        y = norm(x)
        hidden = silu(gate(y)) * up(y) if there is a gate_weight, and relu(up(y)) if not
        result = out(hidden), plus x if `residual`

    up_weight and gate_weight are [H, C], and out_weight [C, H]. Parameters may have any float dtype. The result has x's
    dtype, so under autocast an fp32 residual stays fp32 beside 16-bit products.

    >>> transition(torch.tensor([3.0, 1.0]), None, None, torch.eye(2), torch.eye(2), eps=0, residual=True)
    tensor([4., 1.])
    """
    parameters = norm_weight, norm_bias, up_weight, out_weight, gate_weight, up_bias, out_bias
    out: Tensor = _op(x, *parameters, eps, residual, autocast_of(x))
    return out


def test_the_residual_keeps_its_digits_under_autocast(device: str) -> None:
    x, weight = torch.randn(3, 64, device=device), torch.zeros(64, 64, device=device)
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(transition(x, None, None, weight, weight, weight, residual=True), x)
