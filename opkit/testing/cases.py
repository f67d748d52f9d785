"""One input to an op, as data whose repr is the Python that makes it again."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from opkit.core.declare.dtypes import FLOATS
from opkit.core.declare.layout import dense_strides
from opkit.core.declare.random import Random
from opkit.testing.far import can_be_far, far_apart

LAYOUTS = ("contiguous", "transposed", "misaligned", "gapped", "padded", "expanded", "rotated")

_MOST_REMEMBERED = 20_000  # elements of one tensor


class _BriefRepr:
    def __repr__(self) -> str:
        shown = [f for f in fields(self) if getattr(self, f.name) != f.default]  # type: ignore[arg-type]
        return f"{type(self).__name__}({', '.join(f'{f.name}={getattr(self, f.name)!r}' for f in shown)})"


@dataclass(frozen=True, repr=False)
class Drawn(_BriefRepr):
    """A tensor: seeded random values from `low` to `high`, whose first ones are replaced by `planted`."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    layout: str = "contiguous"
    planted: tuple[float, ...] = ()
    scale: float = 1.0
    low: float = -math.inf
    high: float = math.inf
    requires_grad: bool = True
    center: float = 0.0  # of the random floats
    step: float = 0.0  # they are multiples of this, so that many are equal

    def values(self, seed: int) -> Tensor:
        # Planted values make a poor key, as 0.0 equals -0.0.
        if self.planted or math.prod(self.shape) > _MOST_REMEMBERED:
            return self._draw(seed)
        return _remembered(self, seed).clone()

    def _draw(self, seed: int) -> Tensor:
        generator = torch.Generator().manual_seed(seed)
        uniform = torch.rand(self.shape, generator=generator, dtype=torch.float64)
        if not self.dtype.is_floating_point:
            return self._with_planted((self.low + uniform * (self.high + 1 - self.low)).floor()).to(self.dtype)
        values = torch.randn(self.shape, generator=generator, dtype=torch.float64) * self.scale
        if self.center:
            values = (values + self.center).clamp(self.low, self.high)
        elif math.isfinite(self.high - self.low):
            values = values.where((values > self.low) & (values < self.high), torch.lerp(*self._bounds(), uniform))
        elif math.isfinite(self.low):
            values = self.low + values.abs()
        elif math.isfinite(self.high):
            values = self.high - values.abs()
        if self.step:
            stepped = (values / self.step).round() * self.step + 0.0  # the sum turns -0.0 into 0.0
            values = stepped.where((stepped >= self.low) & (stepped <= self.high), values)
        return self._rounded(self._with_planted(values))

    def _with_planted(self, values: Tensor) -> Tensor:
        planted = self.planted[: values.numel()]
        values.view(-1)[: len(planted)] = torch.tensor(planted, dtype=torch.float64)
        return values

    def _bounds(self) -> tuple[Tensor, Tensor]:
        return torch.tensor(self.low, dtype=torch.float64), torch.tensor(self.high, dtype=torch.float64)

    def _rounded(self, values: Tensor) -> Tensor:
        """In the dtype, without leaving the range or turning infinite."""
        most = torch.finfo(self.dtype).max
        if self.dtype.itemsize == 1:  # torch has no arithmetic in fp8
            rounded = values.clamp(-most, most).to(self.dtype).double()
            every = torch.arange(256, dtype=torch.uint8).view(self.dtype).double()
            inside = every[(every >= self.low) & (every <= self.high) & every.isfinite()]
            return rounded.clamp(inside.min(), inside.max()).to(self.dtype)
        rounded = values.where(values.isinf(), values.clamp(-most, most)).to(self.dtype)
        infinity = torch.full_like(rounded, math.inf)
        rounded = rounded.nextafter(infinity).where(rounded.double() < self.low, rounded)
        return rounded.nextafter(-infinity).where(rounded.double() > self.high, rounded)


# Most fixed cases differ from the usual one in a single tensor.
_remembered = lru_cache(maxsize=256)(Drawn._draw)


@dataclass(frozen=True, repr=False)
class Case(_BriefRepr):
    tensors: tuple[Drawn | None, ...]
    scalars: tuple[Any, ...] = ()
    grad_layout: str = "contiguous"
    unused_outputs: tuple[int, ...] = ()  # these get no incoming gradient
    seed: int = 0
    tf32: bool = False  # torch's settings during the call
    deterministic: bool = False

    def values(self) -> list[Tensor | None]:
        return [drawn.values(self.seed * 64 + i) if drawn else None for i, drawn in enumerate(self.tensors)]

    def place(self, values: Sequence[Tensor | None], device: str) -> list[Any]:
        """`values` in the drawn layouts, as leaves."""
        return [
            None
            if drawn is None or value is None
            else laid_out(value, drawn.layout, device).requires_grad_(drawn.requires_grad and value.dtype in FLOATS)
            for drawn, value in zip(self.tensors, values, strict=True)
        ]

    def upstream(self, outputs: Sequence[Tensor]) -> list[Any]:
        """Random incoming gradients: under a plain sum, the gradient of a softmax or a norm is zero."""
        return [
            laid_out(
                Drawn(tuple(out.shape), out.dtype).values(self.seed * 64 + 63 - index), self.grad_layout, out.device
            )
            if out.dtype in FLOATS and index not in self.unused_outputs
            else None
            for index, out in enumerate(outputs)
        ]


def laid_out(values: Tensor, layout: str, device: str | torch.device) -> Tensor:
    """A copy with the strides that `layout` names. Its storage ends at its last value, and any gap holds NaN."""
    if layout.startswith("far") and can_be_far(values.shape, axis := int(layout.removeprefix("far"))):
        return far_apart(values, axis)
    if layout == "key" and values.numel():  # as `random_like` gives
        return values.flatten()[0].to(device, copy=True).expand(values.shape)
    shape, rank = list(values.shape), values.dim()
    order, padded = list(reversed(range(rank))), list(shape)
    if layout == "transposed":
        order[:2] = reversed(order[:2])
    elif layout == "rotated":
        order = order[-1:] + order[:-1]
    elif layout == "padded" and rank:
        padded[-1] += 1
    elif layout == "expanded" and rank and values.numel():
        return laid_out(values[:1], "contiguous", device).expand(shape)
    strides = [stride * (2 if layout == "gapped" else 1) for stride in dense_strides(padded, order)]
    offset = int(layout == "misaligned")
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) if values.numel() else 0
    storage = torch.full((offset + span,), math.nan if values.is_floating_point() else 1, dtype=values.dtype)
    storage.as_strided(shape, strides, offset).copy_(values)
    return storage.to(device).as_strided(shape, strides, offset).detach()


def describe(
    names: Sequence[str], tensors: Sequence[Tensor | None], case: Case, random: Mapping[str, Random] | None = None
) -> str:
    """The case for a reader. `names` has the tensors' names and then the scalars'. Keys are shown as numbers."""
    parts = []
    for name, tensor, drawn in zip(names, tensors, case.tensors, strict=False):
        if tensor is None or drawn is None:
            parts.append(f"{name} = None")
            continue
        shown = random[name].numbers(tensor, torch.float64) if random and name in random else tensor
        values = f" = {shown.tolist()}" if tensor.numel() <= 8 else ""
        strides = "" if drawn.layout == "contiguous" else f", {drawn.layout}, strides {tensor.stride()}"
        parts.append(
            f"{name}{values} ({str(tensor.dtype).removeprefix('torch.')}, shape {tuple(tensor.shape)}{strides})"
        )
    parts += [f"{name} = {value!r}" for name, value in zip(names[len(tensors) :], case.scalars, strict=True)]
    parts += ["TF32 allowed"] * case.tf32 + ["deterministic algorithms"] * case.deterministic
    return "; ".join(parts)
