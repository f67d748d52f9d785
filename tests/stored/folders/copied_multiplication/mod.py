from typing import Literal

import torch
from torch import Tensor

from opkit.core import Custom, integers, reals, shaped
from opkit.core.custom.spec import Shaped
from opkit.errors import InputError
from opkit.ops.triangle_multiplicative_update.precision import PRECISIONS, padded, plane_dtype
from opkit.ops.triangle_multiplicative_update.workloads import WORKLOADS

_NAME = "triangle_multiplicative_update"
_DIRECTIONS = ("outgoing", "incoming")
_MASK_DTYPES = (torch.float32, torch.bool, torch.bfloat16, torch.float16, torch.float64, torch.int32, torch.int64)
_MOST_TOKENS = 46_336  # cuBLAS counts a plane's values in an int32


def _parameter(layout: str) -> Shaped:
    return shaped(layout, dtype="any", optional=len(layout.split()) == 1, values=reals(-2.0, 2.0, finite=True))


_op = Custom(
    __file__,
    tensors={
        "x": shaped("... N N C", values=reals(-100.0, 100.0, finite=True)),
        "mask": shaped("... N N", optional=True, broadcasts=True, dtype=_MASK_DTYPES, values=reals(0, 1, finite=True)),
        "norm_in_weight": _parameter("C"),
        "norm_in_bias": _parameter("C"),
        "p_in_weight": _parameter("twice_D C"),
        "p_in_bias": _parameter("twice_D"),
        "g_in_weight": _parameter("twice_D C"),
        "g_in_bias": _parameter("twice_D"),
        "norm_out_weight": _parameter("D"),
        "norm_out_bias": _parameter("D"),
        "p_out_weight": _parameter("C D"),
        "p_out_bias": _parameter("C"),
        "g_out_weight": _parameter("C C"),
        "g_out_bias": _parameter("C"),
    },
    scalars={
        "incoming": integers(0, 1),
        "eps": reals(1e-5, 0.1, strict=False),
        "precision": integers(0, len(PRECISIONS) - 1),
    },
    outputs={"out": shaped("... N N C")},
    statistics={name: shaped("... D P P", dtype=lambda s: plane_dtype(s.precision, s.dtype)) for name in "abt"},
    axes={
        "N": integers(0, _MOST_TOKENS),
        "C": integers(1, 2**20),
        "D": integers(1, 2**20),
        "twice_D": lambda s: 2 * s.D,
        "P": lambda s: padded(s.N),
    },
    drawn={"N": (3, 0, 1, 8), "C": (8, 1, 37), "D": (6, 1, 19)},
    autocast="lower",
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
    if direction not in _DIRECTIONS:
        raise InputError(f'{_NAME}: direction={direction!r} is not one of "outgoing", "incoming"')
    if precision not in PRECISIONS:
        raise InputError(f'{_NAME}: precision={precision!r} is not one of None, "ieee", "tf32", "bfloat16"')
    if isinstance(mask, Tensor) and isinstance(x, Tensor):
        mask = _pair_mask(mask, x)
    parameters = (
        *(norm_in_weight, norm_in_bias, p_in_weight, p_in_bias, g_in_weight, g_in_bias),
        *(norm_out_weight, norm_out_bias, p_out_weight, p_out_bias, g_out_weight, g_out_bias),
    )
    out: Tensor = _op(x, mask, *parameters, _DIRECTIONS.index(direction), eps, PRECISIONS.index(precision))
    return out


def _pair_mask(mask: Tensor, x: Tensor) -> Tensor:
    # A mask of single tokens would broadcast, and then mask only the columns.
    if x.dim() >= 3 and x.shape[-3] == x.shape[-2] and mask.shape[-2:] != x.shape[-3:-1]:
        shapes = f"{tuple(mask.shape)}, but beside x {tuple(x.shape)} it must end in {tuple(x.shape[-3:-1])}"
        raise InputError(f"{_NAME}: mask has the shape {shapes}")
    return mask.int() if mask.dtype in (torch.uint8, torch.int8, torch.int16) else mask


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
