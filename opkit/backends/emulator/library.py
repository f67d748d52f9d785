"""The C interface of runtime/runtime.cpp."""

import ctypes
import linecache
import os
import re
import threading
import weakref
from collections.abc import Callable, Sequence
from ctypes import POINTER, byref, c_char_p, c_double, c_uint8, c_uint32, c_uint64, c_void_p
from enum import IntEnum
from functools import cache, cached_property
from typing import Any, NamedTuple

from opkit.backends.device import Dim3
from opkit.build import Artifact, Target, build_host_runtime
from opkit.errors import BuildError, LaunchError, NotEmulatedError, ToolchainError

TAKEN, SKIPPED = 1, 2  # the bits of `Kernel.coverage`

_TURN_S = 0.02  # between two looks at Python's signals and the time limit
_FIRST_PLACE = re.compile(r"^  at (.*):(\d+)$", re.MULTILINE)


class _Status(IntEnum):
    DONE, RUNNING, FAILED, NOT_EMULATED, INVALID = range(5)


class _Facts(ctypes.Structure):
    _fields_ = (
        ("program", c_void_p),
        ("coverage", c_void_p),
        ("steps", c_void_p),
        *((name, c_uint32) for name in ("instructions", "static_shared", "parameter_bytes", "most_threads")),
        ("cluster", c_uint32 * 3),
        ("required_block", c_uint32 * 3),
    )


class Region(ctypes.Structure):
    """Memory that a launch may touch."""

    _fields_ = (
        ("name", c_char_p),
        ("start", c_uint64),
        ("size", c_uint64),
        ("item_size", c_uint32),
        ("writable", c_uint32),
    )


class _Launch(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint32 * 3),
        ("block", c_uint32 * 3),
        *((name, c_uint32) for name in ("shared", "multiprocessors", "checked", "reversed", "region_count")),
        ("regions", POINTER(Region)),
        ("parameters", c_char_p),
    )


class Setup(NamedTuple):
    """How a kernel is launched."""

    grid: Dim3
    block: Dim3
    shared: int
    multiprocessors: int
    checked: bool
    reversed: bool


class Instruction(NamedTuple):
    opcode: str
    form: int  # its row in `forms()`
    guarded: bool
    target: int  # the instruction that it jumps to, or -1
    lines: tuple[str, ...]  # each "path:line", from the innermost call outwards


class Form(NamedTuple):
    """A row of the instruction tables. runtime/forms.h explains the fields."""

    pattern: str
    operands: str
    arch: int
    effect: str


@cache
def _runtime() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(build_host_runtime(Target("host"))))
    except OSError as error:
        raise ToolchainError(
            f"the emulator cannot load {error}. If that file system forbids running programs, set OPKIT_CACHE_DIR."
        ) from None
    library.opkit_answer.restype, library.opkit_clusters_ended.restype = c_char_p, c_uint64
    return library


def _answer() -> str:
    return os.fsdecode(_runtime().opkit_answer())


def with_source(message: str) -> str:
    """Adds the text of the first line in each trace."""

    def quoted(place: re.Match[str]) -> str:
        linecache.checkcache(place[1])
        text = linecache.getline(place[1], int(place[2])).strip()
        return f"{place[0]}: {text[:120]}" if text else place[0]

    return _FIRST_PLACE.sub(quoted, message)


def _require_done(status: int, op: str, failure: str) -> None:
    if status == _Status.DONE:
        return
    what, newline, places = with_source(_answer()).partition("\n")
    if status == _Status.NOT_EMULATED:
        raise NotEmulatedError(f"{op} uses {what}, which the emulator cannot run{newline}{places}")
    if status == _Status.INVALID:
        raise BuildError(f"{op}: {what}{newline}{places}")
    raise LaunchError(f"{op}: {failure} {what}{newline}{places}")


def forms() -> list[Form]:
    """Every instruction that the emulator runs."""
    _runtime().opkit_forms()
    effects = ("pure", "other", "members", "aligned", "aligned access")
    rows = (line.split("\t") for line in _answer().splitlines())
    return [
        Form(pattern.strip(), operands, int(arch), effects[int(effect)]) for pattern, operands, arch, effect in rows
    ]


class Module:
    """One PTX file. Its kernels share its `__device__` variables."""

    def __init__(self, artifact: Artifact) -> None:
        self.op, self.variant, self.arch = artifact.unit.op, artifact.unit.variant, artifact.arch
        self.mangled = artifact.mangled
        self.handle, self._kernels, self._lock = c_void_p(), dict[str, Kernel](), threading.Lock()
        _require_done(
            _runtime().opkit_load(artifact.path.read_bytes(), byref(self.handle)), self.op, "loading failed in"
        )
        weakref.finalize(self, _runtime().opkit_unload, self.handle).atexit = False  # another thread may be running it

    def kernel(self, symbol: str) -> "Kernel":
        with self._lock:
            if symbol not in self._kernels:
                self._kernels[symbol] = Kernel(self, symbol)
            return self._kernels[symbol]

    def forget_coverage(self) -> None:
        with self._lock:
            for kernel in self._kernels.values():
                ctypes.memset(kernel.coverage, 0, len(kernel.coverage))
                kernel.steps.value = 0


class Kernel:
    def __init__(self, module: Module, symbol: str) -> None:
        self.module, self.symbol, facts = module, symbol, _Facts()
        name = module.mangled.get(symbol, symbol)
        _require_done(_runtime().opkit_link(module.handle, name.encode(), byref(facts)), module.op, "loading failed in")
        self._program = c_void_p(facts.program)
        self.static_shared: int = facts.static_shared
        self.most_threads: int = facts.most_threads
        self.cluster, self.required_block = tuple(facts.cluster), tuple(facts.required_block)
        # For each instruction, over all launches: TAKEN once a thread has run it, and SKIPPED once its guard, or the
        # predicate of a selection, has been false.
        self.coverage: Any = (c_uint8 * facts.instructions).from_address(facts.coverage)
        self.steps = c_uint64.from_address(facts.steps)  # the instructions that its warps have run

    @cached_property
    def instructions(self) -> list[Instruction]:
        _require_done(_runtime().opkit_list(self._program), self.module.op, "listing failed in")
        rows = (line.split("\t") for line in _answer().split("\n")[:-1])
        return [Instruction(row[0], int(row[1]), row[2] == "1", int(row[3]), tuple(row[4:])) for row in rows]

    def run(
        self, setup: Setup, parameters: bytes, regions: Sequence[Region], objection: Callable[[int], str | None]
    ) -> dict[int, str]:
        """Returns the regions that got values from unwritten memory, by index, each with its source lines.

        `objection` is asked now and then, with the number of clusters that have ended, and can stop the launch.
        """
        runtime, op, failure, running = _runtime(), self.module.op, f"{self.symbol} failed in", c_void_p()
        launch = _Launch(*setup, len(regions), (Region * len(regions))(*regions), parameters)
        _require_done(runtime.opkit_start(self._program, byref(launch), byref(running)), op, failure)
        try:
            while (status := runtime.opkit_advance(running, c_double(_TURN_S))) == _Status.RUNNING:
                if reason := objection(runtime.opkit_clusters_ended(running)):
                    runtime.opkit_whereabouts(running, reason.encode())
                    _require_done(_Status.FAILED, op, failure)
            _require_done(status, op, failure)
            records = (record.partition("\t") for record in _answer().split("\f")[:-1])
            return {int(index): lines for index, _, lines in records if int(index) < len(regions)}
        finally:
            runtime.opkit_end(running)
