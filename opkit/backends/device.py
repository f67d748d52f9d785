"""What every backend offers: kernels by symbol, and launches that are checked before they run."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from struct import Struct
from typing import Any, NamedTuple

from torch import Tensor

from opkit.backends.replay import address
from opkit.build.unit import Param, Unit
from opkit.errors import LaunchError

Dim3 = tuple[int, int, int]

# Takes an address and gives the tensor map for it.
Mapper = Callable[[int], bytes]
# Takes the values for its packer and queues the kernel.
Launcher = Callable[..., None]

# Launches so far by (backend, op): how tests prove that a kernel ran.
launch_counts: Counter[tuple[str, str]] = Counter()

MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_BLOCK = (1024, 1024, 64)
MAX_THREADS = 1024

# The compute capabilities that the emulator poses as, each with the shared memory that a block may have.
POSED_SHARED_BYTES = {
    arch: kib * 1024 for arch, kib in {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}.items()
}


@dataclass(frozen=True)
class Limits:
    arch: int  # compute capability, such as 90
    multiprocessors: int
    shared_bytes: int  # the most that one block may opt in to


class Pass(NamedTuple):
    """The names in an op's forward or backward."""

    op: str
    reads: Sequence[str]
    results: Sequence[str]
    by_author: bool  # the folder's own Python makes the launches
    writable: Sequence[str] = ()  # among the reads


class Device(ABC):
    """One GPU, or the emulator."""

    emulated = False
    limits: Limits

    def launcher(self, unit: Unit, symbol: str, packer: Struct, grid: Dim3, block: Dim3, shared: int = 0) -> Launcher:
        """Build and load `unit` if need be, and bind one of its kernels to a launch geometry.

        `packer` lays the kernel's parameters out one after another, each at its natural alignment.
        """
        where = f"{unit.op}: cannot launch {symbol}"
        if any(not 0 <= size <= most for size, most in zip(grid, MAX_GRID, strict=True)):
            raise LaunchError(f"{where}: the grid {grid} is outside the limit {MAX_GRID}")
        if prod(block) > MAX_THREADS or any(not 1 <= size <= most for size, most in zip(block, MAX_BLOCK, strict=True)):
            raise LaunchError(f"{where}: the block {block} is outside the limit {MAX_BLOCK}, {MAX_THREADS} in all")
        if not 0 <= shared <= self.limits.shared_bytes:
            raise LaunchError(
                f"{where}: it asks for {shared} bytes of shared memory, and the limit is {self.limits.shared_bytes}"
            )
        expected = packed(unit, symbol)[1]
        if packer.size != expected:
            raise LaunchError(f"{where}: it takes {expected} bytes of arguments, but {packer.size} were given")
        if 0 in grid:  # CuPy would run one block, on null pointers
            return lambda *values: None
        return self._launcher(unit, symbol, packer, grid, block, shared)

    def watched(self, described: Pass, plan: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
        """`plan`, with whatever this device does around a pass."""
        return plan

    def tensor_map(self, tensor: Tensor, box: Sequence[int], swizzle: int = 0) -> bytes:
        """The 128 bytes with which a kernel copies boxes of `tensor`, whose rows are swizzled over so many bytes."""
        return self.mapper(tensor, box, swizzle)(address(tensor))

    def mapper(self, tensor: Tensor, box: Sequence[int], swizzle: int = 0) -> Mapper:
        """Gives `tensor_map` for a tensor of this layout at any aligned address."""
        *outer, inner = (stride * tensor.itemsize for stride in tensor.stride() or (0,))
        if not (1 <= tensor.dim() == len(box) <= 5 and all(1 <= size <= 256 for size in box) and tensor.numel()):
            raise LaunchError(f"a tensor map needs 1 to 5 axes, each with a box of 1 to 256: {tensor.shape}, {box}")
        if inner != tensor.itemsize or any(each % 16 for each in (tensor.data_ptr(), box[-1] * inner, *outer)):
            raise LaunchError("a tensor map needs dense rows; they and the box's rows must be aligned to 16 bytes")
        if swizzle and (swizzle not in (32, 64, 128) or box[-1] * inner != swizzle):
            raise LaunchError(f"the swizzle must be the 32, 64 or 128 bytes of the box's rows, or 0, not {swizzle}")
        return self._mapper(tensor, box, swizzle)

    @abstractmethod
    def _mapper(self, tensor: Tensor, box: Sequence[int], swizzle: int) -> Mapper: ...

    @abstractmethod
    def _launcher(self, unit: Unit, symbol: str, packer: Struct, grid: Dim3, block: Dim3, shared: int) -> Launcher:
        """Bind a checked, non-empty launch. Each call of the result adds one to `launch_counts`."""


def packed(unit: Unit, symbol: str) -> tuple[list[tuple[int, Param]], int]:
    """Each of a kernel's parameters with its offset, and their size."""
    for entry in unit.entries:
        if entry.symbol == symbol:
            placed, size = [], 0
            for param in entry.params:
                placed.append((offset := size + -size % param.align, param))
                size = offset + param.size
            return placed, size
    known = ", ".join(entry.symbol for entry in unit.entries)
    raise LaunchError(f"{unit.op}: {symbol} is not among its kernels ({known})")
