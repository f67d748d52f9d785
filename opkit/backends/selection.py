"""Which code a call runs: the kernel, the formula or the emulator."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from opkit.backends.device import Device
from opkit.errors import InputError, UsageError


@dataclass(frozen=True, eq=False)
class Backend:
    """Says where op.cu runs. The `Device` that it gives states its limits."""

    name: str
    runs_kernels: bool = True
    emulates: bool = False  # CPU tensors run op.cu too

    def kernel_device(self, op: str, place: torch.device) -> Device | None:
        """For tensors on `place`, or None if cpu_kernel.py runs."""
        if not self.runs_kernels or (place.type == "cpu" and not self.emulates):
            return None
        if place.type == "cuda":
            from opkit.backends.cuda import gpu

            return gpu(place.index)
        if place.type == "cpu":
            from opkit.backends.emulator import emulator

            return emulator()
        raise InputError(
            f"{op}: there is no kernel for {place.type} tensors; "
            '`with opkit.backend("reference"):` runs the formula there'
        )


AUTO = Backend("auto")
REFERENCE = Backend("reference", runs_kernels=False)
EMULATOR = Backend("emulator", emulates=True)
BACKENDS = {each.name: each for each in (AUTO, REFERENCE, EMULATOR)}


def _known(name: str, origin: str) -> Backend:
    if not isinstance(name, str) or name.strip().lower() not in BACKENDS:
        raise UsageError(f"{origin} is {name!r}, which is none of {', '.join(map(repr, BACKENDS))}")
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
    "emulator": CPU tensors run op.cu, compiled for the host. The default is OPKIT_BACKEND, else "auto".
    """
    previous, chosen.backend = chosen.backend, _known(name, "the backend")
    try:
        yield
    finally:
        chosen.backend = previous
