"""The emulator as a Device: one for each GPU that it poses as, with its checks on or off."""

import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from math import prod
from struct import Struct
from types import SimpleNamespace
from typing import Any, Literal

from torch import Tensor

from opkit.backends.device import POSED_SHARED_BYTES, Device, Dim3, Launcher, Limits, Mapper, Pass, launch_counts
from opkit.backends.emulator import tensor_maps, watching
from opkit.backends.emulator.checked import in_checked_process
from opkit.backends.emulator.library import Kernel, Module, Setup
from opkit.build import Target, Unit, build
from opkit.errors import LaunchError, UsageError

# Without a time limit, a launch is given up once no block has ended for this long.
STALL_S = 120.0

_settings = SimpleNamespace(reversed=False, seconds=None, launched=None)  # of every emulator in the process

longest_launches: dict[str, float] = {}  # by op, in seconds of CPU time

# By the unit's identity: after an edit of op.cu, a new Unit is equal to the old one.
_modules: dict[tuple[int, int], Module] = {}


@contextmanager
def _setting(name: str, value: object) -> Iterator[None]:
    previous = getattr(_settings, name)
    setattr(_settings, name, value)
    try:
        yield
    finally:
        setattr(_settings, name, previous)


class Emulator(Device):
    """Runs kernels on CPU tensors. A launch returns when the kernel has ended."""

    emulated = True
    limits = Limits(arch=80, multiprocessors=2, shared_bytes=99 * 1024)

    def __init__(self, arch: int | None = None, checked: bool = False) -> None:
        self.checked = checked or in_checked_process()
        if arch is not None:
            if arch not in POSED_SHARED_BYTES:
                raise UsageError(f"the emulator poses as {', '.join(map(str, POSED_SHARED_BYTES))}, not as {arch!r}")
            self.limits = Limits(arch, Emulator.limits.multiprocessors, POSED_SHARED_BYTES[arch])

    @contextmanager
    def thread_order(self, order: Literal["forward", "reversed"]) -> Iterator[None]:
        """Run the lanes, warps and blocks of every launch in this order."""
        if order not in ("forward", "reversed"):
            raise UsageError(f"the thread order must be 'forward' or 'reversed', not {order!r}")
        with _setting("reversed", order == "reversed"):
            yield

    @contextmanager
    def time_limit(self, seconds: float) -> Iterator[None]:
        """End any one launch that takes longer than this with a LaunchError."""
        if not 0 < seconds < 1e9:
            raise UsageError(f"the time limit must be a positive number of seconds, not {seconds!r}")
        with _setting("seconds", seconds):
            yield

    @contextmanager
    def noting_kernels(self) -> Iterator[set[Kernel]]:
        """Gives a set that collects each kernel that is launched. A kernel knows which of its instructions have run."""
        with _setting("launched", launched := set[Kernel]()):
            yield launched

    def forget_coverage(self) -> None:
        """Of every kernel that the process has loaded."""
        for module in list(_modules.values()):
            module.forget_coverage()

    def kernel(self, unit: Unit, symbol: str) -> Kernel:
        key = id(unit), self.limits.arch
        if key not in _modules:
            _modules.setdefault(key, Module(build([unit], Target("host", self.limits.arch))[0]))
            weakref.finalize(unit, _modules.pop, key, None)
        return _modules[key].kernel(symbol)

    def watched(self, described: Pass, plan: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
        return watching.watched(described, plan, self.checked)

    def _mapper(self, tensor: Tensor, box: Sequence[int], swizzle: int) -> Mapper:
        return tensor_maps.mapper(tensor, box, swizzle)

    def _launcher(self, unit: Unit, symbol: str, packer: Struct, grid: Dim3, block: Dim3, shared: int) -> Launcher:
        kernel = self.kernel(unit, symbol)
        if problem := self._misfit(kernel, grid, block, shared):
            raise LaunchError(f"{unit.op}: cannot launch {symbol}: {problem}")
        counted, multiprocessors = ("emulator", unit.op), self.limits.multiprocessors

        def launch(*values: object) -> None:
            launch_counts[counted] += 1
            if _settings.launched is not None:
                _settings.launched.add(kernel)
            setup = Setup(grid, block, shared, multiprocessors, self.checked, _settings.reversed)
            memory, start = watching.Memory(values), time.thread_time()
            memory.note_doubts(symbol, kernel.run(setup, packer.pack(*values), memory.regions, _timekeeper()))
            longest_launches[unit.op] = max(longest_launches.get(unit.op, 0.0), time.thread_time() - start)

        return launch

    def _misfit(self, kernel: Kernel, grid: Dim3, block: Dim3, shared: int) -> str | None:
        if prod(block) > kernel.most_threads:
            return f"the block {block} has more than the {kernel.most_threads} threads of its __launch_bounds__"
        if any(kernel.required_block) and block != kernel.required_block:
            return f"it needs the block {kernel.required_block}, not {block}"
        if (total := shared + kernel.static_shared) > self.limits.shared_bytes:
            return f"it needs {total} bytes of shared memory; the limit is {self.limits.shared_bytes}"
        if prod(kernel.cluster) > 8 or any(size % part for size, part in zip(grid, kernel.cluster, strict=True)):
            return f"its clusters of {kernel.cluster} must divide the grid {grid}, and have at most 8 blocks"
        return None


def _timekeeper() -> Callable[[int], str | None]:
    start, limit, ended = time.monotonic(), _settings.seconds, 0

    def objection(ended_now: int) -> str | None:
        nonlocal start, ended
        if limit is None and ended_now > ended:
            start, ended = time.monotonic(), ended_now
        if time.monotonic() - start <= (limit or STALL_S):
            return None
        if limit is None:
            return f"no block has ended for {STALL_S:g} s. If the kernel is only slow, set emulator().time_limit"
        return f"it has passed the time limit of {limit:g} s"

    return objection


def emulator(arch: int | None = None, checked: bool = False) -> Emulator:
    """The process's emulator, posing as a GPU of this compute capability if one is given."""
    return _emulator(arch, checked)


_emulator = cache(Emulator)
