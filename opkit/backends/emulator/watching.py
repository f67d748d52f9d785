"""Tells the emulator which memory a launch may touch, and holds a pass's results to having been written."""

import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode

from opkit.backends.debugging import byte_span, memory_of
from opkit.backends.device import Pass
from opkit.backends.emulator.library import Region, with_source
from opkit.backends.torch_private import without_dispatch_modes, without_function_modes
from opkit.errors import LaunchError

_UNWRITTEN = 0xF5, 0xFF  # as in runtime/types.h
_MOST_FILLED = 2**28  # bytes
_ALLOCATORS = {torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty, Tensor.new_empty_strided}


class _Watch(TorchFunctionMode):
    """One run of a pass. As a mode, it sees each address that is taken and each tensor that is left unwritten."""

    def __init__(self, reads: dict[str, Tensor], checked: bool, writable: Sequence[str] = ()) -> None:
        super().__init__()
        self.reads, self.checked, self.writable = reads, checked, writable
        self.lent: WeakSet[UntypedStorage] = WeakSet()  # their addresses may reach a kernel as numbers, or in a table
        self.doubts: dict[int, str] = {}  # by the address of the storage

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is Tensor.data_ptr and args[0].is_cpu:
            self.lent.add(args[0].untyped_storage())
        elif self.checked and func in _ALLOCATORS and result.is_cpu and byte_span(result)[1] <= _MOST_FILLED:
            with without_dispatch_modes():
                memory = memory_of(result)
                memory[0::2], memory[1::2] = _UNWRITTEN
        return result


class _Now(threading.local):
    watch: _Watch | None = None


_now = _Now()


def watched(described: Pass, plan: Callable[..., list[Any]], checked: bool) -> Callable[..., list[Any]]:
    def run(reads: Sequence[Any], scalars: Sequence[Any]) -> list[Any]:
        named = {name: tensor for name, tensor in zip(described.reads, reads, strict=False) if tensor is not None}
        previous, _now.watch = _now.watch, (watch := _Watch(named, checked, described.writable))
        try:
            with watch if checked or described.by_author else nullcontext():
                results = plan(reads, scalars)
        finally:
            _now.watch = previous
        for name, result in zip(described.results, results, strict=False):
            doubt = result is not None and watch.doubts.get(result.untyped_storage().data_ptr())
            if doubt and _has_unwritten(result):
                raise LaunchError(f"{described.op}: unwritten memory reached a result, {name}. {doubt}")
        return results

    return run


def _has_unwritten(tensor: Tensor) -> bool:
    raw = tensor.detach().reshape(-1, 1).clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return bool(((raw == _UNWRITTEN[0]) | (raw == _UNWRITTEN[1])).all(1).any())


class Memory:
    """The regions of one launch, one for each storage. An input's reaches only from its first value to its last."""

    def __init__(self, values: Sequence[Any]) -> None:
        self._watch = watch = _now.watch or _Watch({}, checked=False)
        found: dict[int, Region] = {}
        with without_function_modes():
            for storage in watch.lent:
                found[storage.data_ptr()] = Region(b"a tensor", storage.data_ptr(), storage.nbytes(), 1, True)
            carried: list[Tensor] = [value.tensor for value in values if hasattr(value, "tensor")]
            for tensor in carried if carried or _now.watch else _owners(values):
                found[tensor.untyped_storage().data_ptr()] = _whole(tensor)
            inputs: dict[int, Region] = {}
            for name, tensor in watch.reads.items():
                if (key := tensor.untyped_storage().data_ptr()) in found:
                    inputs[key] = self._input(name, tensor, inputs.get(key))
        self._storages, self.regions = list(found), list((found | inputs).values())

    def _input(self, name: str, tensor: Tensor, sibling: Region | None) -> Region:
        storage = tensor.untyped_storage()
        offset, size = byte_span(tensor) if self._watch.checked else (0, storage.nbytes())
        start, end = storage.data_ptr() + offset, storage.data_ptr() + offset + size
        writable = not self._watch.checked or name in self._watch.writable
        if sibling is not None:
            writable |= sibling.writable
            name = f"{sibling.name.decode()} and {name}"
            start, end = min(start, sibling.start), max(end, sibling.start + sibling.size)
        return Region(name.encode(), start, end - start, tensor.itemsize, writable)

    def note_doubts(self, symbol: str, doubts: dict[int, str]) -> None:
        for index, lines in doubts.items():
            self._watch.doubts[self._storages[index]] = with_source(f"{symbol} read it{lines}")


def _whole(tensor: Tensor) -> Region:
    name = f"the {str(tensor.dtype).removeprefix('torch.')} tensor of the shape {tuple(tensor.shape)}"
    storage = tensor.untyped_storage()
    return Region(name.encode(), storage.data_ptr(), storage.nbytes(), tensor.itemsize, True)


def _owners(values: Sequence[Any]) -> Iterator[Tensor]:
    """For a launch outside any op that is given bare addresses: the live tensors that they point into. This is slow."""
    addresses = [value for value in values if isinstance(value, int) and value >= 2**16]
    for each in gc.get_objects() if addresses else ():
        if type(each) in (Tensor, torch.nn.Parameter) and each.is_cpu:
            with suppress(RuntimeError):  # it has no storage
                storage = each.untyped_storage()
                if any(0 <= address - storage.data_ptr() < storage.nbytes() for address in addresses):
                    yield each
