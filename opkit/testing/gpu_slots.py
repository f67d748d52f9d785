"""Keeps checks that fill much of the GPU's memory from running at once, across processes."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager

from opkit.build.cache import Cache

SPARE_BYTES = 4 * 2**30  # that such a check leaves to the small ones in other processes


@contextmanager
def gpu_slot() -> Iterator[None]:
    """Wait for the one slot: two checks would each count the same memory as free. A process that dies frees it."""
    cache = Cache()
    with cache.writing():
        file = (cache.root / "gpu-0.lock").open("w")
    with file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
