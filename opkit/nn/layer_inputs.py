"""What the layers of structure models do with their inputs first."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from opkit.errors import InputError, InputTypeError
from opkit.nn.precision import under_autocast

ALIGNED = 8  # cuBLAS's fast kernels need rows of whole 16-byte packs


def check_input(
    module: nn.Module, name: str, x: Any, *axes: int | str, within: Sequence[int] | None = None, mask: bool = False
) -> None:
    """`axes` are x's last ones: a size, or the name of an axis that may have any. The others broadcast to `within`.

    A mask may have any dtype.
    """
    owner = type(module).__name__
    if not isinstance(x, Tensor) or not (mask or x.is_floating_point()):
        found = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise InputTypeError(f"{owner}: {name} must be a {'' if mask else 'floating-point '}tensor, not {found}")
    leading, last = tuple(x.shape[: -len(axes)]), x.shape[-len(axes) :]
    if len(last) < len(axes) or any(not isinstance(a, str) and a != size for a, size in zip(axes, last, strict=True)):
        wanted = ", ".join(map(str, axes))
        raise InputError(f"{owner}: {name} has the shape {tuple(x.shape)}, and must be (*, {wanted})")
    if within is not None and not _broadcasts_to(leading, within):
        raise InputError(f"{owner}: {name} has the leading axes {leading}, which must broadcast to {tuple(within)}")
    if x.device != (device := next(module.parameters()).device):
        raise InputError(f"{owner}: {name} is on {x.device}, but the parameters are on {device}")


def _broadcasts_to(shape: Sequence[int], whole: Sequence[int]) -> bool:
    return len(shape) <= len(whole) and all(shape[-i] in (1, whole[-i]) for i in range(1, len(shape) + 1))


def in_own_dtype(x: Tensor) -> AbstractContextManager[Any]:
    """Turns autocast off, where it would cast x."""
    return torch.autocast(x.device.type, enabled=False) if under_autocast(x) else nullcontext()


def at_least_fp32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def as_factor(mask: Tensor, rows: Tensor) -> Tensor:
    """A mask of any dtype, as floats that multiply whole rows."""
    return (mask if mask.is_floating_point() else mask.to(rows.dtype))[..., None]


def for_each_example(function: Callable[..., Tensor], *inputs: tuple[Any, int]) -> Tensor:
    """Calls `function` on each place of the inputs' leading axes. Each comes with the number of its others."""
    leading = torch.Size(torch.broadcast_shapes(*[x.shape[:-axes] for x, axes in inputs if x is not None]))
    count = leading.numel()
    columns = [[None] * max(count, 1) if x is None else _examples(x, axes, leading) for x, axes in inputs]
    results = [function(*example) for example in zip(*columns, strict=True)]
    return (results[0] if count == 1 else torch.stack(results)[:count]).view(*leading, *results[0].shape)


def _examples(x: Tensor, axes: int, leading: torch.Size) -> list[Tensor]:
    last = x.shape[-axes:]
    if leading.numel() == 1:  # the backward of `unbind` would copy
        return [x.view(last)]
    examples = x.expand(*leading, *last).reshape(leading.numel(), *last)
    return list(examples.unbind()) if len(examples) else [examples.sum(0)]  # one, to find the result's shape
