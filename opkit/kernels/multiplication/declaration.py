"""What the triangle multiplication's two ops declare and check alike."""

from typing import Any

import torch
from torch import Tensor

from opkit.core import TensorSpec, integers, reals, shaped
from opkit.errors import InputError

from .precision import PRECISIONS, padded, plane_dtype

_DIRECTIONS = ("outgoing", "incoming")
_MASK_DTYPES = (torch.float32, torch.bool, torch.bfloat16, torch.float16, torch.float64, torch.int32, torch.int64)
_MOST_TOKENS = 46_336  # cuBLAS counts a plane's values in an int32

SCALARS: dict[str, Any] = {
    "incoming": integers(0, 1),
    "eps": reals(1e-5, 0.1, strict=False),
    "precision": integers(0, len(PRECISIONS) - 1),
}
STATISTICS: dict[str, TensorSpec] = {
    name: shaped("... D P P", dtype=lambda s: plane_dtype(s.precision, s.dtype)) for name in "abt"
}
AXES: dict[str, Any] = {
    "N": integers(0, _MOST_TOKENS),
    "C": integers(1, 2**20),
    "D": integers(1, 2**20),
    "P": lambda s: padded(s.N),
}
DRAWN: dict[str, tuple[int, ...]] = {"N": (3, 0, 1, 8), "C": (8, 1, 37), "D": (6, 1, 19)}


def parameter(layout: str) -> TensorSpec:
    """A vector is optional."""
    return shaped(layout, dtype="any", optional=" " not in layout, values=reals(-2.0, 2.0, finite=True))


def tensors(rows: str) -> dict[str, TensorSpec]:
    """`rows` names the first axis of p_in and g_in."""
    return {
        "x": shaped("... N N C", values=reals(-100.0, 100.0, finite=True)),
        "mask": shaped("... N N", optional=True, broadcasts=True, dtype=_MASK_DTYPES, values=reals(0, 1, finite=True)),
        "norm_in_weight": parameter("C"),
        "norm_in_bias": parameter("C"),
        "p_in_weight": parameter(f"{rows} C"),
        "p_in_bias": parameter(rows),
        "g_in_weight": parameter(f"{rows} C"),
        "g_in_bias": parameter(rows),
        "norm_out_weight": parameter("D"),
        "norm_out_bias": parameter("D"),
        "p_out_weight": parameter("C D"),
        "p_out_bias": parameter("C"),
        "g_out_weight": parameter("C C"),
        "g_out_bias": parameter("C"),
    }


def flops(s: Any) -> tuple[int, int]:
    forward = 2 * s.batch * s.N**2 * (5 * s.D * s.C + s.C**2 + s.N * s.D)
    return forward, 2 * forward


def scalars(op: str, direction: str, eps: float, precision: str | None) -> tuple[int, float, int]:
    """The values of SCALARS."""
    if direction not in _DIRECTIONS:
        raise InputError(f'{op}: direction={direction!r} is not one of "outgoing", "incoming"')
    if precision not in PRECISIONS:
        raise InputError(f'{op}: precision={precision!r} is not one of None, "ieee", "tf32", "bfloat16"')
    return _DIRECTIONS.index(direction), eps, PRECISIONS.index(precision)


def pair_mask(op: str, mask: Tensor | None, x: Tensor) -> Tensor | None:
    """The mask in a dtype that the kernels read."""
    if not (isinstance(mask, Tensor) and isinstance(x, Tensor)):
        return mask
    # A mask of single tokens would broadcast, and then mask only the columns.
    if x.dim() >= 3 and x.shape[-3] == x.shape[-2] and mask.shape[-2:] != x.shape[-3:-1]:
        shapes = f"{tuple(mask.shape)}, but beside x {tuple(x.shape)} it must end in {tuple(x.shape[-3:-1])}"
        raise InputError(f"{op}: mask has the shape {shapes}")
    return mask.int() if mask.dtype in (torch.uint8, torch.int8, torch.int16) else mask
