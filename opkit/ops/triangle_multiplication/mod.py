from typing import Any, Literal

import torch
from torch import Tensor

from opkit.core import Custom, flag, random_like, reals, shaped, uniform
from opkit.errors import InputError
from opkit.kernels.multiplication import declaration
from opkit.kernels.multiplication.declaration import parameter

from .workloads import WORKLOADS

_NAME = "triangle_multiplication"
_CHANCES = reals(0, 1)

_op = Custom(
    __file__,
    tensors={
        **declaration.tensors("R"),
        "b_p_weight": parameter("S C"),
        "b_p_bias": parameter("S"),
        "b_g_weight": parameter("S C"),
        "b_g_bias": parameter("S"),
        "noise": shaped("... N C", optional=True, values=uniform()),
    },
    scalars={
        **declaration.SCALARS,
        "separate": flag(),
        "residual": flag(),
        "chance": _CHANCES,
        "scale": reals(0, 10, strict=False),
        "by_row": flag(),
    },
    outputs={"out": shaped("... N N C")},
    statistics=declaration.STATISTICS,
    # Where p_in and g_in have b's rows too, its own parameters have none.
    axes={**declaration.AXES, "R": lambda s: s.D if s.separate else 2 * s.D, "S": lambda s: s.D if s.separate else 0},
    drawn=declaration.DRAWN,
    flops=declaration.flops,
    replay=True,
    workloads=WORKLOADS,
)


def triangle_multiplication(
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
    b_p_weight: Tensor | None = None,
    b_p_bias: Tensor | None = None,
    b_g_weight: Tensor | None = None,
    b_g_bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    precision: Literal["ieee", "tf32", "bfloat16"] | None = None,
    residual: bool = False,
    dropout: float = 0.0,
    shared_axis: Literal[-3, -2] = -3,
) -> Tensor:
    """`triangle_multiplicative_update` of x [*, N, N, C] with dropout, plus x if `residual`.

    With b_p_weight and b_g_weight, each [D, C], p_in and g_in have only a's rows. One choice of dropout serves all
    places along `shared_axis`, and they are those that `dropout_add` would draw. The result has x's dtype, so under
    autocast an fp32 residual stays fp32 beside bf16 products.

    >>> x, ones = torch.randn(3, 3, 2), torch.ones(2, 2)
    >>> weights = {"p_in_weight": ones, "g_in_weight": ones, "p_out_weight": ones[:, :1], "g_out_weight": ones}
    >>> torch.equal(triangle_multiplication(x, **weights, residual=True, dropout=1.0), x)
    True
    """
    chance = _CHANCES.accept(dropout, f"{_NAME}: dropout")
    if shared_axis not in (-3, -2):
        raise InputError(f"{_NAME}: shared_axis={shared_axis!r} is not one of the token axes, -3 and -2")
    is_pair = isinstance(x, Tensor) and x.dim() >= 3  # if not, the op says so
    separate = not (b_p_weight is None and b_p_bias is None and b_g_weight is None and b_g_bias is None)
    if isinstance(p_in_weight, Tensor) and not separate:
        b_p_weight = b_g_weight = p_in_weight.new_empty(0, *p_in_weight.shape[1:])
    out: Tensor = _op(
        *(x, declaration.pair_mask(_NAME, mask, x)),
        *(norm_in_weight, norm_in_bias, p_in_weight, p_in_bias, g_in_weight, g_in_bias),
        *(norm_out_weight, norm_out_bias, p_out_weight, p_out_bias, g_out_weight, g_out_bias),
        *(b_p_weight, b_p_bias, b_g_weight, b_g_bias),
        random_like(x).diagonal(0, -3, -2).mT if chance and is_pair else None,
        *declaration.scalars(_NAME, direction, eps, _by_autocast(x) if precision is None and is_pair else precision),
        *(separate, residual, chance, 1 / (1 - chance) if chance < 1 else 0.0, shared_axis == -2),
    )
    return out


def _by_autocast(x: Tensor) -> str | None:
    """TF32 has the digits of fp16."""
    kind = x.device.type
    if x.dtype != torch.float32 or kind == "meta" or not torch.is_autocast_enabled(kind):
        return None
    return {torch.bfloat16: "bfloat16", torch.float16: "tf32"}.get(torch.get_autocast_dtype(kind))


def test_the_residual_keeps_its_digits_under_autocast(device: str) -> None:
    x, zeros = torch.randn(3, 3, 8, device=device), torch.zeros(8, 8, device=device)
    weights: dict[str, Any] = {f"{name}_weight": zeros for name in ("p_in", "g_in", "b_p", "b_g", "p_out", "g_out")}
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(triangle_multiplication(x, **weights, residual=True), x)
