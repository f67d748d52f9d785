from typing import Literal

import torch
from torch import Tensor

from opkit.core import Custom, shaped
from opkit.kernels.multiplication import declaration

from .workloads import WORKLOADS

_NAME = "triangle_multiplicative_update"

_op = Custom(
    __file__,
    tensors=declaration.tensors("twice_D"),
    scalars=declaration.SCALARS,
    outputs={"out": shaped("... N N C")},
    statistics=declaration.STATISTICS,
    axes={**declaration.AXES, "twice_D": lambda s: 2 * s.D},
    drawn=declaration.DRAWN,
    flops=declaration.flops,
    autocast="lower",
    replay=True,
    workloads=WORKLOADS,
)


def triangle_multiplicative_update(
    x: Tensor,
    direction: Literal["outgoing", "incoming"] = "outgoing",
    mask: Tensor | None = None,
    norm_in_weight: Tensor | None = None,
    norm_in_bias: Tensor | None = None,
    p_in_weight: Tensor | None = None,
    p_in_bias: Tensor | None = None,
    g_in_weight: Tensor | None = None,
    g_in_bias: Tensor | None = None,
    norm_out_weight: Tensor | None = None,
    norm_out_bias: Tensor | None = None,
    p_out_weight: Tensor | None = None,
    p_out_bias: Tensor | None = None,
    g_out_weight: Tensor | None = None,
    g_out_bias: Tensor | None = None,
    eps: float = 1e-5,
    precision: Literal["ieee", "tf32", "bfloat16"] | None = None,
) -> Tensor:
    """AlphaFold's triangle multiplication of x [*, N, N, C], without the residual.

        y = norm_in(x)
        a, b = split(mask * sigmoid(g_in(y)) * p_in(y))
        t[i, j] = sum_k a[i, k] * b[j, k] if outgoing, and sum_k a[k, i] * b[k, j] if incoming
        result = p_out(norm_out(t)) * sigmoid(g_out(y))

    The four projection weights are needed: p_in and g_in are [2D, C] with a's rows first, p_out [C, D] and g_out
    [C, C]. Parameters may have any float dtype. mask is [*, N, N], and may lack x's leading axes. `precision` is that
    of the products; None follows x's dtype and torch's TF32 setting. fp64 always computes in fp64.

    >>> x, ones = torch.randn(3, 3, 2), torch.ones(2, 2)
    >>> triangle_multiplicative_update(
    ...     x, p_in_weight=ones, g_in_weight=ones, p_out_weight=ones[:, :1], g_out_weight=ones
    ... ).shape
    torch.Size([3, 3, 2])
    """
    scalars = declaration.scalars(_NAME, direction, eps, precision)
    parameters = (
        *(norm_in_weight, norm_in_bias, p_in_weight, p_in_bias, g_in_weight, g_in_bias),
        *(norm_out_weight, norm_out_bias, p_out_weight, p_out_bias, g_out_weight, g_out_bias),
    )
    out: Tensor = _op(x, declaration.pair_mask(_NAME, mask, x), *parameters, *scalars)
    return out


def test_the_fused_kernels_agree_with_the_staged_ones(device: str) -> None:
    """The drawn widths are too small to be fused."""
    shapes = {"p_in_weight": (128, 64), "g_in_weight": (128, 64), "p_out_weight": (64, 64), "g_out_weight": (64, 64)}
    x = torch.randn(9, 9, 64, device=device, dtype=torch.bfloat16, requires_grad=True)
    weights = {name: (torch.randn(shape, device=device) / 8).requires_grad_() for name, shape in shapes.items()}
    upstream, results = torch.randn_like(x), []
    for precision in ("bfloat16", "ieee"):
        out = triangle_multiplicative_update(x, precision=precision, **weights)  # type: ignore[arg-type]
        results.append((out, *torch.autograd.grad(out, [x, *weights.values()], upstream)))
    for fused, staged in zip(*results, strict=True):
        assert (fused - staged).norm() < 2 * torch.finfo(torch.bfloat16).eps * staged.norm()
