"""What the modules on a pair representation share: their Linears, their checks, and their steps in plain torch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from opkit import dropout_add
from opkit.core import reals
from opkit.errors import InputError, InputTypeError
from opkit.nn.plain_numbers import plain
from opkit.nn.precision import cast, product_dtype
from opkit.nn.projections import Weights

_TRUNCATED_STD = 0.87962566103423978  # of a standard normal cut at -2 and 2
_CHANCES = reals(0, 1)


class LecunLinear(nn.Linear):
    """Its weight starts as a truncated normal of variance 1 / fan_in, and its bias as zeros."""

    def reset_parameters(self) -> None:
        std = self.in_features**-0.5 / _TRUNCATED_STD
        nn.init.trunc_normal_(self.weight, std=std, a=-2 * std, b=2 * std)
        if self.bias is not None:
            nn.init.zeros_(self.bias)


class ZeroLinear(nn.Linear):
    """A gate or an output projection. It starts at zero, so that a fresh residual block is the identity."""

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            nn.init.zeros_(parameter)


def check_sizes(module: nn.Module, **sizes: object) -> list[int]:
    """The sizes, as Python's integers."""
    checked = []
    for name, given in sizes.items():
        size = plain(given)
        if not isinstance(size, int) or isinstance(size, bool) or size < 1:
            raise InputError(f"{type(module).__name__}: {name} must be a positive integer, not {given!r}")
        checked.append(size)
    return checked


def check_pair(module: nn.Module, name: str, x: Tensor, mask: Tensor | None, weight: Tensor) -> None:
    """`weight` is that of a Linear that reads x."""
    owner, width = type(module).__name__, weight.shape[1]
    if not isinstance(x, Tensor) or not x.is_floating_point():
        found = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise InputTypeError(f"{owner}: {name} must be a floating-point tensor, not {found}")
    if x.dim() < 3 or x.shape[-3] != x.shape[-2] or x.shape[-1] != width:
        raise InputError(f"{owner}: {name} has the shape {tuple(x.shape)}, and must be square: (*, N, N, {width})")
    if x.device != weight.device:
        raise InputError(f"{owner}: {name} is on {x.device}, but the parameters are on {weight.device}")
    if mask is None:
        return
    if not isinstance(mask, Tensor):
        raise InputTypeError(f"{owner}: mask must be a tensor or None, not {type(mask).__name__}")
    fits = 2 <= mask.dim() < x.dim() and mask.shape[-2:] == x.shape[-3:-1]
    if not fits or any(mask.shape[axis] not in (1, x.shape[axis - 1]) for axis in range(-mask.dim(), -2)):
        raise InputError(
            f"{owner}: mask has the shape {tuple(mask.shape)}, and must be {tuple(x.shape[:-1])}, "
            "of which only the axes before the last two may be 1 or left out"
        )
    if mask.device != x.device:
        raise InputError(f"{owner}: mask is on {mask.device}, but {name} is on {x.device}")


def one_batch_axis(tensor: Tensor, leading: torch.Size, kept: int) -> Tensor:
    """All but the last `kept` axes, broadcast to `leading`, as one axis."""
    last = tensor.shape[-kept:]
    return tensor.expand(*leading, *last).reshape(leading.numel(), *last)


def checked_dropout(module: nn.Module, dropout: Any, shared_axis: Any) -> float:
    owner = type(module).__name__
    if type(shared_axis) is not int:
        raise InputTypeError(f"{owner}: shared_axis must be one axis, such as -3, not {shared_axis!r}")
    chance: float = _CHANCES.accept(dropout, f"{owner}: dropout")
    return chance


def with_residual(update: Tensor, z: Tensor, dropout: float, shared_axis: int) -> Tensor:
    """z + dropout(update), with one mask for all places along `shared_axis`."""
    return dropout_add(update, z, dropout, shared_dims=shared_axis) if dropout > 0 else z + update


def torch_linear(x: Tensor, linear: nn.Linear | Weights) -> Tensor:
    """In x's dtype, whatever the parameters' is."""
    return F.linear(x, linear.weight.to(x.dtype), cast(linear.bias, x.dtype))


def torch_norm(x: Tensor, norm: nn.LayerNorm | Weights, eps: float) -> Tensor:
    """Computed in at least fp32, and rounded to the dtype of the products that follow."""
    wide = torch.promote_types(x.dtype, torch.float32)
    y = F.layer_norm(x.to(wide), x.shape[-1:], cast(norm.weight, wide), cast(norm.bias, wide), eps)
    return y.to(product_dtype(x))
