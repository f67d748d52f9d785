"""Watches one run of a plan, and notes its allocations, launches and torch operations as lines of Python.

Views leave no line: a tensor is written down as the buffer that it lies in, its offset and its strides.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from opkit.backends.torch_private import EagerMode, mutates, pushed

_ALLOCATORS = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

# What each of opkit's own operators runs. A recording follows it there, so that a replay skips the dispatcher.
inlined: dict[Any, Callable[..., Any]] = {}


@dataclass(eq=False)
class Buffer:
    """One storage. In a replay, t<number> is a tensor of this layout in it, and p<number> that tensor's address."""

    number: int
    layout: tuple[tuple[int, ...], tuple[int, ...], torch.dtype]
    offset: int  # of that tensor, in elements
    nbytes: int
    to_allocate: bool = False  # else it is read, or a torch operation returns it
    as_tensor: bool = False
    as_address: bool = False


class Step(NamedTuple):
    line: str
    uses: list[Buffer]
    makes: list[Buffer]


class Address(int):
    """An address that knows its tensor, which a recording and the emulator need."""

    tensor: Tensor

    @classmethod
    def within(cls, tensor: Tensor, address: int) -> "Address":
        marked = cls(address)
        marked.tensor = tensor
        return marked

    def __add__(self, offset: int) -> "Address":
        return self.within(self.tensor, int(self) + offset)


class Recorder(EagerMode):
    """`complete` turns False if the run does what a replay cannot repeat, such as reading a value."""

    def __init__(self, place: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.place, self.complete, self.calls_torch = place, True, False
        self.steps: list[Step] = []
        self.constants: dict[str, Any] = {}
        self._buffers: WeakKeyDictionary[Any, Buffer] = WeakKeyDictionary()
        self._count = 0

    def add(self, tensor: Tensor, to_allocate: bool = False) -> Buffer:
        storage, layout = tensor.untyped_storage(), (tuple(tensor.shape), tensor.stride(), tensor.dtype)
        self._buffers[storage] = Buffer(
            self._count, layout, int(tensor.storage_offset()), storage.nbytes(), to_allocate
        )
        self._count += 1
        self.complete &= tensor.device == self.place
        return self._buffers[storage]

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func in inlined:
            with pushed(self):
                return inlined[func](*args, **(kwargs or {}))
        result = func(*args, **(kwargs or {}))
        results = result if isinstance(result, tuple | list) else [result]
        if _READS_VALUES & set(func.tags):
            self.complete = False
        elif not all(isinstance(each, Tensor) for each in results):  # such as `equal`, or the harmless `promote_types`
            self.complete &= not any(isinstance(arg, Tensor | list) for arg in args)
        elif func.overloadpacket.__name__ in _ALLOCATORS:
            self.add(result, to_allocate=True)
        else:  # the storages tell a view, since `reshape` may be either
            known = [self._buffers.get(each.untyped_storage()) for each in results]
            self.complete &= all(
                b is None or b.nbytes == t.untyped_storage().nbytes() for b, t in zip(known, results, strict=True)
            )
            writes = mutates(func) and torch.Tag.inplace_view not in func.tags
            if writes or None in known:
                made = [None if buffer else self.add(each) for buffer, each in zip(known, results, strict=True)]
                names = "".join(f"t{b.number}, " if b else "_, " for b in made)
                target = f"{names if result is results else names[:-2]} = " if any(made) else ""
                self.note(func, args, kwargs or {}, target, [buffer for buffer in made if buffer])
                self.calls_torch = True
        return result

    def note(
        self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], target: str = "", makes: Any = ()
    ) -> None:
        uses: list[Buffer] = []
        written = [self.written(arg, uses) for arg in args]
        written += [f"{name}={self.written(value, uses)}" for name, value in kwargs.items()]
        self.steps.append(Step(f"{target}{self.constant(function)}({', '.join(written)})", uses, list(makes)))

    def written(self, value: Any, uses: list[Buffer]) -> str:
        """The Python that gives `value` in a replay. The buffers that it names are added to `uses`."""
        if isinstance(value, list | tuple):
            return f"[{', '.join(self.written(each, uses) for each in value)}]"
        if not isinstance(value, Address | Tensor):
            return repr(value) if value is None or type(value) in (int, bool) else self.constant(value)
        tensor = value.tensor if isinstance(value, Address) else value
        if (buffer := self._buffers.get(tensor.untyped_storage())) is None:  # it outlives the call, and may change
            self.complete = False
            return ""
        uses.append(buffer)
        shape, strides, dtype = buffer.layout
        if isinstance(value, Address):
            buffer.as_address = True
            offset = tensor.storage_offset() * tensor.itemsize - buffer.offset * dtype.itemsize
            return f"p{buffer.number} + {offset}" if offset else f"p{buffer.number}"
        buffer.as_tensor = True
        self.complete &= tensor.dtype == dtype and not tensor.is_neg()
        view = tuple(tensor.shape), tensor.stride(), tensor.storage_offset() - buffer.offset
        return f"t{buffer.number}" if view == (shape, strides, 0) else f"view(t{buffer.number}, {str(view)[1:-1]})"

    def constant(self, value: Any) -> str:
        self.constants[name := f"c{len(self.constants)}"] = value
        return name
