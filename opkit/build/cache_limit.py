"""Keeps the cache within its size limit, by dropping the entries that have gone unused for longest.

A built file's modification time is that of its last use. Nothing that was used within the last hour is dropped, so
a process has that long to load what it has found.
"""

import fcntl
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from opkit.errors import UsageError

_DEFAULT_LIMIT = "2G"
_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
_SAFE_SECONDS = 3600
_REPEAT_SECONDS = 60  # marking a file and measuring the cache are each done at most this often
_FILL = 0.9  # of the limit, after a trim. With no room left, every build would need another.
_NAME = re.compile(r".+-[0-9a-f]{32}\.(entry|ptx|cubin|so|txt)")

Files = dict[Path, os.stat_result]


def size_limit() -> int | None:
    """OPKIT_CACHE_LIMIT in bytes, or None if there is no limit."""
    text = os.environ.get("OPKIT_CACHE_LIMIT", "").strip() or _DEFAULT_LIMIT
    if text.lower() == "none":
        return None
    found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([KMGT])(?:I?B)?", text.upper())
    if not found or not (limit := int(float(found[1]) * _UNITS[found[2]])):
        raise UsageError(
            f"OPKIT_CACHE_LIMIT is {text!r}. Set it to a size above 0 with its unit, such as 500M or 4G, or to none."
        )
    return limit


def size_of(root: Path) -> int:
    """The bytes in the cache's entries."""
    return sum(map(_bytes_in, _entries(_candidates(root))))


def mark_used(path: Path) -> None:
    """If the file is still there after this, it stays for an hour. A cache that is read-only cannot be marked."""
    with suppress(OSError):
        if time.time() - path.stat().st_mtime > _REPEAT_SECONDS:
            with _locked(path.parent, fcntl.LOCK_SH):
                os.utime(path)


def trim(root: Path, limit: int) -> None:
    marker = root / "size.checked"
    with suppress(OSError):
        if abs(time.time() - marker.stat().st_mtime) < _REPEAT_SECONDS:
            return
    with suppress(OSError):
        marker.touch()
    if _bytes_in(candidates := _candidates(root)) <= limit:  # the usual case, in which no record need be read
        return
    entries = sorted(_entries(candidates), key=_last_use)
    size = sum(map(_bytes_in, entries))
    for entry in entries if size > limit else ():
        if size <= _FILL * limit or _is_in_use(entry):
            break
        size -= _drop(root, entry)


def _drop(root: Path, entry: Files) -> int:
    """The bytes freed. The lock keeps another process from marking the entry between the look and the deletion."""
    with suppress(OSError), _locked(root, fcntl.LOCK_EX):
        present = {path: path.lstat() for path in entry if path.exists()}
        if not _is_in_use(present):
            for path in present:
                path.unlink()
            return _bytes_in(entry)
    return 0


def _candidates(root: Path) -> Files:
    """The plain files that are named as an entry's are."""
    files = {}
    with suppress(OSError), os.scandir(root) as listing:
        for file in listing:
            with suppress(OSError):
                if _NAME.fullmatch(file.name) and file.is_file(follow_symlinks=False):
                    files[root / file.name] = file.stat()
    return files


def _entries(candidates: Files) -> list[Files]:
    """Each built file, and then the records that point to it. A file that no record names is not opkit's."""
    records: dict[str, Files] = defaultdict(dict)
    built: dict[str, Files] = defaultdict(dict)
    for path, status in candidates.items():
        if path.suffix != ".entry":
            built[path.stem][path] = status
            continue
        with suppress(OSError), path.open("rb") as record:
            if found := re.fullmatch(rb"([0-9a-f]{32})\n\{", record.read(34)):
                records[f"{path.stem.rpartition('-')[0]}-{found[1].decode()}"][path] = status
    return [built[name] | pointing for name, pointing in records.items()]


def _bytes_in(files: Files) -> int:
    return sum(status.st_size for status in files.values())


def _last_use(entry: Files) -> float:
    return max((status.st_mtime for status in entry.values()), default=0)


def _is_in_use(entry: Files) -> bool:
    return time.time() - _last_use(entry) < _SAFE_SECONDS + _REPEAT_SECONDS


@contextmanager
def _locked(root: Path, mode: int) -> Iterator[None]:
    with ExitStack() as stack:
        with suppress(OSError):  # some file systems have no locks
            lock = stack.enter_context(open(root / "size.lock", "a+"))
            fcntl.flock(lock, mode)
            stack.callback(fcntl.flock, lock, fcntl.LOCK_UN)  # closing would leave it held by a child forked meanwhile
        yield
