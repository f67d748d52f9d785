"""cuEquivariance's triangle functions."""

from enum import Enum
from typing import Literal, cast, overload

import torch
from torch import Tensor

from opkit import triangle_multiplicative_update as _multiplicative_update
from opkit.compat._arguments import check_broadcasts, check_tensors, misfit
from opkit.core import Custom
from opkit.core.discovery import open_folder
from opkit.errors import InputError, InputTypeError

_attention_core = cast(Custom, open_folder("attention_core").op)
_triangle_attention = cast(Custom, open_folder("triangle_attention").op)
_NAME = "triangle_attention"
# Three TF32 products stand in for one of fp32, so TF32x3 asks for full accuracy.
_PRECISIONS: dict[str, Literal["ieee", "tf32", "bfloat16"] | None] = {
    "none": None,
    "default": None,
    "tf32": "tf32",
    "tf32x3": "ieee",
    "ieee": "ieee",
    "bfloat16": "bfloat16",
}


@overload
def triangle_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor,
    mask: Tensor | None = None,
    scale: float | None = None,
    return_aux: Literal[False] = False,
    *,
    kv_lengths: Tensor | None = None,
) -> Tensor: ...


@overload
def triangle_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor,
    mask: Tensor | None = None,
    scale: float | None = None,
    return_aux: bool = False,
    *,
    kv_lengths: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor, Tensor]: ...


def triangle_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor,
    mask: Tensor | None = None,
    scale: float | None = None,
    return_aux: bool = False,
    *,
    kv_lengths: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """`opkit.triangle_attention` on [B, N, H, Q, D]. Missing leading axes are added, and stay in the result.

    Args:
        mask: [B, N, 1, 1, K]; true or non-zero keeps a key.
        return_aux: also return each row's log-sum-exp and maximum, as fp32 [B, N, H, Q] without gradients.
        kv_lengths: in place of `mask`, how many of its first keys each row keeps, as int32 [B, N, 1, 1, 1].
            A row that keeps none gives zeros.
    """
    check_tensors(_NAME, q=q, k=k, v=v, bias=bias)
    q, k, v, bias = (_with_five_axes(tensor) for tensor in (q, k, v, bias))
    if scale is None:
        scale = max(q.shape[-1], 1) ** -0.5
    arguments: tuple[object, ...]
    if kv_lengths is None:
        if mask is not None:
            check_tensors(_NAME, mask=mask)
            mask = _with_five_axes(mask).bool()
        op, arguments = _triangle_attention, (q, k, v, bias, mask, scale)
    elif mask is None:
        if bias.shape[-4] != 1:
            raise misfit(_NAME, "bias", bias, "B 1 H Q K", "so all rows must share it")
        check_broadcasts(_NAME, "bias", bias, "B 1 H Q K", (*q.shape[:-4], 1, *q.shape[-3:-1], k.shape[-2]))
        # A mask would give an empty row the mean of v. Under -inf it gives zeros, with no further pass.
        op, arguments = _attention_core, (q, k, v, _length_bias(kv_lengths, k), bias, scale, 0)
    else:
        raise InputError(f"{_NAME}: give mask or kv_lengths, not both")

    if not return_aux:
        out: Tensor = op(*arguments)
        return out
    out, top, log_total = op.with_statistics(*arguments)
    return out, (top + log_total).float(), top.float()


def _with_five_axes(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() >= 5 else tensor[(None,) * (5 - tensor.dim())]


def _length_bias(kv_lengths: Tensor, k: Tensor) -> Tensor:
    check_tensors(_NAME, kv_lengths=kv_lengths)
    if kv_lengths.dtype not in (torch.int32, torch.int64):
        raise InputTypeError(f"{_NAME}: kv_lengths has the unsupported dtype {kv_lengths.dtype}; use int32 or int64")
    if kv_lengths.device != k.device:
        raise InputError(f"{_NAME}: kv_lengths is on {kv_lengths.device}, but k is on {k.device}")
    check_broadcasts(_NAME, "kv_lengths", kv_lengths, "B N 1 1 1", (*k.shape[:-3], 1, 1, 1))
    return torch.where(torch.arange(k.shape[-2], device=k.device) < kv_lengths, 0.0, -torch.inf)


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
    precision: Enum | str | None = None,
) -> Tensor:
    """`opkit.triangle_multiplicative_update`. `precision` may also be a `TriMulPrecision`, or the name of one."""
    name = precision.name if isinstance(precision, Enum) else str(precision)
    if (key := name.strip().lower()) not in _PRECISIONS:
        raise InputError(
            f"triangle_multiplicative_update: precision={precision!r} is not one of {', '.join(_PRECISIONS)}"
        )
    inward = norm_in_weight, norm_in_bias, p_in_weight, p_in_bias, g_in_weight, g_in_bias
    outward = norm_out_weight, norm_out_bias, p_out_weight, p_out_bias, g_out_weight, g_out_bias
    return _multiplicative_update(x, direction, mask, *inward, *outward, eps, _PRECISIONS[key])
