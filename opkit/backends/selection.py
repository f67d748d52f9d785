"""Which code a call runs: the kernel, the formula or the emulator."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from opkit.backends.device import POSED_SHARED_BYTES, Device
from opkit.errors import InputError, UsageError


@dataclass(frozen=True, eq=False)
class Backend:
    """Says where op.cu runs. The `Device` that it gives states its limits."""

    name: str
    runs_kernels: bool = True
    emulates: bool = False  # CPU tensors run op.cu too
    checked: bool = False  # and the emulator looks for races and unwritten memory
    arch: int | None = None  # that it poses as

    def kernel_device(self, op: str, place: torch.device) -> Device | None:
        """For tensors on `place`, or None if cpu_kernel.py runs."""
        if not self.runs_kernels or (place.type == "cpu" and not self.emulates):
            return None
        if place.type == "cuda":
            from opkit.backends.cuda import gpu

            return gpu(place.index)
        if place.type == "cpu":
            from opkit.backends.emulator import emulator

            return emulator(self.arch, self.checked)
        raise InputError(
            f"{op}: there is no kernel for {place.type} tensors; "
            '`with opkit.backend("reference"):` runs the formula there'
        )


AUTO = Backend("auto")
REFERENCE = Backend("reference", runs_kernels=False)
EMULATOR = Backend("emulator", emulates=True)
SANITIZED = Backend("sanitized", emulates=True, checked=True)
_PLAIN = AUTO, REFERENCE, EMULATOR, SANITIZED
_POSED = [replace(each, name=f"{each.name}:{arch}", arch=arch) for each in _PLAIN[2:] for arch in POSED_SHARED_BYTES]
BACKENDS = {each.name: each for each in (*_PLAIN, *_POSED)}


def _known(name: str, origin: str) -> Backend:
    if not isinstance(name, str) or name.strip().lower() not in BACKENDS:
        names, archs = (
            ", ".join(repr(each.name) for each in _PLAIN),
            ", ".join(f":{arch}" for arch in POSED_SHARED_BYTES),
        )
        raise UsageError(f"{origin} is {name!r}, which is none of {names}. The last two may end in {archs}.")
    return BACKENDS[name.strip().lower()]


_DEFAULT = _known(os.environ.get("OPKIT_BACKEND") or "auto", "OPKIT_BACKEND")


class _Chosen(threading.local):
    """Thread-local, not a ContextVar: torch.compile can read this and guard on it."""

    def __init__(self) -> None:
        self.backend = _DEFAULT


chosen = _Chosen()


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Choose what the ops called by this thread run. Backward runs what its forward ran.

    "auto": CUDA tensors run op.cu, CPU tensors run cpu_kernel.py. "reference": cpu_kernel.py on any device.
    "emulator": CPU tensors run op.cu's PTX. "sanitized": the same with all checks on. Both can pose as a GPU, as in
    "emulator:90". The default is OPKIT_BACKEND, else "auto".
    """
    previous, chosen.backend = chosen.backend, _known(name, "the backend")
    try:
        yield
    finally:
        chosen.backend = previous
