"""Giving what cpu_kernel.py computed the layout that the op promises, and memory of its own."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opkit.backends.torch_private import is_view


class Promise(NamedTuple):
    """A result without its memory, which a cached plan must not hold."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)


def promises(empties: Sequence[Tensor | None]) -> list[Promise | None]:
    return [None if t is None else Promise(t.shape, t.stride(), t.dtype, t.device) for t in empties]


def fresh(values: Sequence[Any], promised: Sequence[Promise | None], others: Sequence[Tensor | None]) -> list[Any]:
    """Each value as promised, or None where nothing is, sharing memory with no other value or `others`."""
    taken = [0, *[other.untyped_storage().data_ptr() for other in others if other is not None]]
    results: list[Any] = []
    for value, promise in zip(values, promised, strict=True):
        if promise is None:
            results.append(None)
        elif (
            (value.shape, value.stride(), value.dtype, value.device) == promise
            and not (value.storage_offset() or is_view(value))
            and (address := value.untyped_storage().data_ptr()) not in taken
        ):
            taken.append(address)
            results.append(value)
        else:
            results.append(promise.empty().copy_(value))
    return results
