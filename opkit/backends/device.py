"""What every backend offers: kernels by symbol, and launches that are checked before they run."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from struct import Struct

from opkit.build.unit import Unit
from opkit.errors import LaunchError

Dim3 = tuple[int, int, int]

# Takes the values for its packer and queues the kernel.
Launcher = Callable[..., None]

# Launches so far by (backend, op): how tests prove that a kernel ran.
launch_counts: Counter[tuple[str, str]] = Counter()

MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_BLOCK = (1024, 1024, 64)
MAX_THREADS = 1024


@dataclass(frozen=True)
class Limits:
    arch: int  # compute capability, such as 90
    multiprocessors: int
    shared_bytes: int  # the most that one block may opt in to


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
        expected = _packed_size(unit, symbol)
        if packer.size != expected:
            raise LaunchError(f"{where}: it takes {expected} bytes of arguments, but {packer.size} were given")
        if 0 in grid:  # CuPy would run one block, on null pointers
            return lambda *values: None
        return self._launcher(unit, symbol, packer, grid, block, shared)

    @abstractmethod
    def _launcher(self, unit: Unit, symbol: str, packer: Struct, grid: Dim3, block: Dim3, shared: int) -> Launcher:
        """Bind a checked, non-empty launch. Each call of the result adds one to `launch_counts`."""


def _packed_size(unit: Unit, symbol: str) -> int:
    for entry in unit.entries:
        if entry.symbol == symbol:
            size = 0
            for param in entry.params:
                size += -size % param.align + param.size
            return size
    known = ", ".join(entry.symbol for entry in unit.entries)
    raise LaunchError(f"{unit.op}: {symbol} is not among its kernels ({known})")
