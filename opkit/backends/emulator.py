"""The backend that runs op.cu on the CPU."""

import ctypes
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from struct import Struct
from typing import Literal

from opkit.backends.device import Device, Dim3, Launcher, Limits, launch_counts
from opkit.backends.emulator_checked import checked_environment, in_checked_process, sanitizer_summary
from opkit.backends.emulator_library import Launch, Library, load_library, load_runtime
from opkit.build import Target, Unit, build
from opkit.errors import LaunchError, UsageError

__all__ = ["Emulator", "checked_environment", "emulator", "sanitizer_summary"]

# The scheduler and a kernel's shared memory are statics, so a process runs one launch at a time.
_launching = threading.Lock()


class Emulator(Device):
    """Runs kernels on host pointers. A launch returns when the kernel has ended."""

    emulated = True
    limits = Limits(arch=80, multiprocessors=2, shared_bytes=99 * 1024)

    def __init__(self) -> None:
        self.checked = in_checked_process()
        self._reversed = False
        self._seconds = 0.0
        # By identity: after an edit of op.cu, a new Unit is equal to the old one.
        self._libraries: dict[int, Library] = {}

    @contextmanager
    def thread_order(self, order: Literal["forward", "reversed"]) -> Iterator[None]:
        """Run the threads, warps and blocks of every launch in this order. A race makes the two disagree."""
        if order not in ("forward", "reversed"):
            raise UsageError(f"the thread order must be 'forward' or 'reversed', not {order!r}")
        previous, self._reversed = self._reversed, order == "reversed"
        try:
            yield
        finally:
            self._reversed = previous

    @contextmanager
    def time_limit(self, seconds: float) -> Iterator[None]:
        """End any one launch that takes longer than this with a LaunchError."""
        if not 0 < seconds < 1e9:
            raise UsageError(f"the time limit must be a positive number of seconds, not {seconds!r}")
        previous, self._seconds = self._seconds, seconds
        try:
            yield
        finally:
            self._seconds = previous

    def _launcher(self, unit: Unit, symbol: str, packer: Struct, grid: Dim3, block: Dim3, shared: int) -> Launcher:
        library = self._library(unit)
        kernel = library.kernel(symbol)
        if block[0] * block[1] * block[2] > kernel.max_threads:
            raise LaunchError(
                f"{unit.op}: cannot launch {symbol}: the block {block} has more than "
                f"the {kernel.max_threads} threads of its __launch_bounds__"
            )
        description = ctypes.byref(
            Launch(ctypes.pointer(kernel), library.static_shared, grid, block, shared, packer.size)
        )
        run, pack, counter = load_runtime(), packer.pack, ("emulator", unit.op)

        def launch(*values: object) -> None:
            arguments = pack(*values)
            with _launching:
                launch_counts[counter] += 1
                failure = run(description, arguments, self._reversed, self._seconds)
            if failure:
                raise LaunchError(f"{counter[1]}: {symbol} failed in {failure.decode(errors='replace')}")

        return launch

    def _library(self, unit: Unit) -> Library:
        if (library := self._libraries.get(id(unit))) is None:
            library = load_library(build([unit], Target("host", checked=self.checked))[0].path)
            library.check_entries(unit)
            self._libraries[id(unit)] = library
            weakref.finalize(unit, self._libraries.pop, id(unit), None)
        return library


@cache
def emulator() -> Emulator:
    """The process's emulator."""
    return Emulator()


def _unlock_in_child() -> None:
    global _launching
    _launching = threading.Lock()  # the thread that held it was not copied


os.register_at_fork(after_in_child=_unlock_in_child)
