"""Debug mode: each kernel is waited for, and held to leaving its inputs alone."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import TypeVar

import torch
from torch import Tensor

from opkit.errors import LaunchError

T = TypeVar("T")

debugging = SimpleNamespace(on=os.environ.get("OPKIT_DEBUG", "0") not in ("", "0"))


@contextmanager
def debug() -> Iterator[None]:
    """Wait for every kernel, on every thread, so that a fault names its op, and a write to an input names the input.

    OPKIT_DEBUG=1 does the same.
    """
    previous, debugging.on = debugging.on, True
    try:
        yield
    finally:
        debugging.on = previous


def leaving_alone(where: str, reads: Mapping[str, Tensor | None], run: Callable[[], T], but: Sequence[str] = ()) -> T:
    """`run()`. If it changes one of `reads`, that gets its values back, and the error names it."""
    given = {name: tensor for name, tensor in reads.items() if tensor is not None}
    writable = {given[name].untyped_storage().data_ptr() for name in but}
    present = {name: memory_of(t) for name, t in given.items() if t.untyped_storage().data_ptr() not in writable}
    if any(memory.is_cuda for memory in present.values()) and torch.cuda.is_current_stream_capturing():
        return run()
    before = {name: memory.clone() for name, memory in present.items()}
    result = run()
    if changed := [name for name, memory in present.items() if not torch.equal(memory, before[name])]:
        for name in changed:
            present[name].copy_(before[name])
        raise LaunchError(f"{where} changed {' and '.join(changed)}, which it may only read")
    return result


def byte_span(tensor: Tensor) -> tuple[int, int]:
    """Where in its storage the bytes from its first value to its last start, and how many they are."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return int(tensor.storage_offset()) * tensor.itemsize, (last + 1) * tensor.itemsize if tensor.numel() else 0


def memory_of(tensor: Tensor) -> Tensor:
    start, length = byte_span(tensor)
    memory = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return memory.set_(tensor.untyped_storage(), start, (length,), (1,))
