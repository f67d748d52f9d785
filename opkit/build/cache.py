"""The store of built files, keyed by content.

An entry is a file named by its own hash, and a small record, named by the key, that points to it. Each is written
by rename and checked when read, so a race, a kill or damage costs at most a rebuild. cache_limit.py drops entries.
"""

import hashlib
import json
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from opkit.build.cache_limit import mark_used, size_limit, trim
from opkit.build.ptx import Kernels
from opkit.errors import BuildError

_ABANDONED_AFTER_SECONDS = 24 * 3600


def digest(*parts: str | bytes) -> str:
    hasher = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogateescape") if isinstance(part, str) else part
        hasher.update(b"%d:" % len(data))
        hasher.update(data)
    return hasher.hexdigest()


def write_atomically(path: Path, data: bytes) -> None:
    partial = path.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def cache_dir() -> Path:
    """OPKIT_CACHE_DIR, else the XDG cache folder, else a private temporary one."""
    if chosen := os.environ.get("OPKIT_CACHE_DIR"):
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    base = os.environ.get("XDG_CACHE_HOME", "")
    default = Path(base if os.path.isabs(base) else os.path.expanduser("~/.cache"), "opkit")
    if default.is_absolute():  # it is not for a user with no home
        with suppress(OSError):
            default.mkdir(parents=True, exist_ok=True)
            if os.access(default, os.W_OK | os.X_OK):
                return default
    return _private_dir(tempfile.gettempdir())


@cache
def _private_dir(parent: str) -> Path:
    # Code is loaded from the cache, so a folder that another user made or can write to will not do.
    folder = Path(parent, f"opkit-{os.getuid()}")
    with suppress(OSError):
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
        if status.st_uid == os.getuid() and status.st_mode == stat.S_IFDIR | 0o700:
            return folder
    return Path(tempfile.mkdtemp(prefix="opkit-", dir=parent))


class Cache:
    def __init__(self) -> None:
        self.root, self.limit = cache_dir(), size_limit()

    def find(self, stem: str, key: str, suffix: str) -> tuple[Path, Kernels] | None:
        """The file stored under `key` and the kernels in it, if both are intact."""
        try:
            stamp, kernels = self._record(stem, key).read_text().split("\n", 1)
            path = self.root / f"{stem}-{stamp}{suffix}"
            mark_used(path)  # first, so that what is read here cannot then be dropped
            return (path, json.loads(kernels)) if _stamp(path.read_bytes(), kernels) == stamp else None
        except (OSError, ValueError):
            return None

    def store(self, stem: str, key: str, suffix: str, code: bytes, kernels: Kernels) -> Path:
        listing = json.dumps(kernels)
        stamp = _stamp(code, listing)
        path = self.root / f"{stem}-{stamp}{suffix}"
        mark_used(path)  # another process may be about to drop an old file of this name
        with self.writing():
            # The record goes first: a file that a kill left without one would never be dropped.
            write_atomically(self._record(stem, key), f"{stamp}\n{listing}".encode())
            write_atomically(path, code)
        if self.limit is not None:
            trim(self.root, self.limit)
        return path

    @contextmanager
    def workspace(self) -> Iterator[Path]:
        """A folder for one build's own use."""
        with self.writing():
            parent = self.root / "work"
            parent.mkdir(exist_ok=True)
            folder = Path(tempfile.mkdtemp(prefix="opkit-", dir=parent))
        for other in parent.glob("opkit-*"):  # a killed build leaves its folder behind
            with suppress(OSError):
                if time.time() - other.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                    shutil.rmtree(other)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            yield
        except OSError as error:
            raise BuildError(
                f"cannot write to the cache {self.root}: {error.strerror}. Set OPKIT_CACHE_DIR to a writable folder."
            ) from None

    def _record(self, stem: str, key: str) -> Path:
        return self.root / f"{stem}-{key[:32]}.entry"


def _stamp(code: bytes, listing: str) -> str:
    return digest(code, listing)[:32]
